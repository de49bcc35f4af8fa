"""Whatever a user can name is documented."""

import dataclasses
import inspect
import re

import pytest
import typer

import cachekit
from cachekit import hookspecs, plugin_manager, provisional
from cachekit.admin.listing import Row
from cachekit.cli import app
from cachekit.cli.output import Exit
from cachekit.config import settings
from cachekit.util.reasons import Miss, Skip
from cachekit_plugins.traces.bypass import BypassReason
from scripts.machines import PROJECT

HOOKS = [name for name in vars(hookspecs) if name.startswith("cachekit_")]
INTERFACES = (cachekit.Store, cachekit.Cache, cachekit.Lookup, cachekit.Leases, cachekit.Seams)
COMMANDS = typer.main.get_command(app).commands
DOCUMENTED_IN = {
    "settings.md": [
        *map(settings.variable, [*settings.PARSERS, "disable"]),
        *cachekit.stats(),
        *(reason.value for reason in (*Miss, *Skip)),
    ],
    "plugins.md": [
        *HOOKS,
        *cachekit.__all__,
        *provisional.__all__,
        *(name for cls in INTERFACES for name in vars(cls) if not name.startswith("_")),
        *(field.name for field in dataclasses.fields(cachekit.Event)),
    ],
    "cli.md": [
        *COMMANDS,
        *(
            flag
            for command in COMMANDS.values()
            for parameter in command.params
            for flag in parameter.opts
            if "--" in flag
        ),
        *Row._fields,
        *(str(code.value) for code in Exit),
    ],
    "traces.md": [why.value for why in BypassReason],
    "architecture.md": [layer.name for layer in plugin_manager.installed().layers()],
}


@pytest.mark.parametrize("page", DOCUMENTED_IN)
def test_every_name_stands_in_its_page(page):
    text = re.sub(r"```.*?```", "", (PROJECT / "docs" / page).read_text(), flags=re.DOTALL)
    in_code = {
        word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", span)
    }
    assert sorted(set(DOCUMENTED_IN[page]) - in_code) == []


def test_enable_takes_every_setting():
    assert set(inspect.signature(cachekit.enable).parameters) == set(settings.PARSERS)


def test_every_link_between_pages_leads_somewhere():
    pages = [PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []
