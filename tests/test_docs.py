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
from cachekit_plugins.traces.skips import SkipReason
from scripts.machines import PROJECT

HOOKS = [name for name in vars(hookspecs) if name.startswith("cachekit_")]
INTERFACES = (cachekit.Store, cachekit.Cache, cachekit.Lookup, cachekit.Leases, cachekit.Seams)
INTERFACES += (cachekit.Claim, cachekit.Gate, cachekit.Kind, cachekit.Patches)
COMMANDS = typer.main.get_command(app).commands


def lacks_a_docstring(cls, name):
    member = vars(cls)[name]
    is_code = inspect.isfunction(member) or isinstance(member, property)
    return not name.startswith("_") and not (is_code and member.__doc__)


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
        *(name for cls in INTERFACES for name in vars(cls) if lacks_a_docstring(cls, name)),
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
    "traces.md": [why.value for why in SkipReason],
    "architecture.md": [layer.name for layer in plugin_manager.installed().layers],
}


@pytest.mark.parametrize("page", DOCUMENTED_IN)
def test_every_name_stands_in_its_page(page):
    text = re.sub(r"```.*?```", "", (PROJECT / "docs" / page).read_text(), flags=re.DOTALL)
    in_code = {
        word for span in re.findall(r"`([^`]+)`", text) for word in re.findall(r"[\w-]+", span)
    }
    assert sorted(set(DOCUMENTED_IN[page]) - in_code) == []


def table_of(heading):
    """The cells of each row in the table of settings.md whose first column has this heading."""
    text = (PROJECT / "docs" / "settings.md").read_text()
    rows = text.partition(f"\n| {heading} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [row.strip("| ").split(" | ") for row in rows]


def test_the_manual_tells_misses_from_bypasses_as_the_code_does():
    for heading, is_bypass in (("miss", False), ("bypass", True)):
        listed = {name for row in table_of(heading) for name in re.findall(r"`(\w+)`", row[0])}
        assert listed == {reason.value for reason in Miss if reason.is_bypass is is_bypass}


def test_the_manuals_defaults_are_the_real_ones():
    rows = [(name, default) for name, default, _ in table_of("variable") if default[-1] == "`"]
    typed = {name.strip("`"): default.strip("`") for name, default in rows}
    assert len(typed) > 10
    # Only a wait that is left unset is longer for the builds of other JITs.
    found = dataclasses.replace(settings.load(typed, {}), wait_for_long_builds=4 * 3600)
    assert found == settings.load({}, {})


def test_the_output_of_each_command_is_generated():
    text = "".join(page.read_text() for page in (PROJECT / "docs").glob("*.md"))
    assert "\n$ cachekit" in text
    assert "\n$ " not in re.sub(r"(?s)<!-- make .*?<!-- end -->", "", text)


def test_the_manuals_layer_is_the_one_that_the_tests_run():
    layer = (PROJECT / "examples" / "plugin" / "tinyjit_layer.py").read_text()
    assert f"```python\n{layer}```" in (PROJECT / "docs" / "plugins.md").read_text()


def test_enable_takes_every_setting():
    assert set(inspect.signature(cachekit.enable).parameters) == set(settings.PARSERS)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {"", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)}


def test_every_link_between_pages_leads_somewhere():
    pages = [*PROJECT.glob("*.md"), *(PROJECT / "docs").glob("*.md")]
    links = [
        (page.parent / file if file else page, anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links and [file for file, _ in links if not file.exists()] == []
    assert [(f.name, anchor) for f, anchor in links if anchor and anchor not in anchors_of(f)] == []


def test_every_source_file_that_a_page_names_exists():
    roots = (PROJECT, PROJECT / "cachekit", PROJECT / "plugins" / "cachekit_plugins")
    text = "".join(page.read_text() for page in (PROJECT / "docs").glob("*.md"))
    named = re.findall(r"`((?:\w+/)+(?:\w+\.\w+)?)`", text)
    named = [name for name in named if not name.startswith(("build/", "roles/"))]
    assert named and [name for name in named if not any((r / name).exists() for r in roots)] == []
