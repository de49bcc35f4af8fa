"""The commands that look for trouble: verify and doctor."""

from dataclasses import asdict
from typing import Annotated

import typer

from cachekit.admin import verification
from cachekit.cli import options, output
from cachekit.cli.output import Exit


def verify(
    repair: Annotated[
        bool, typer.Option("--repair", help="Remove damaged entries and orphaned hints.")
    ] = False,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
) -> None:
    """Check the seal of every entry."""
    target = options.open_target(url, namespace, all_namespaces)
    with output.progress("checking") as progress:
        found = verification.verify(target, repair=repair, progress=progress)
    checked = sum(found.states.values())
    if json:
        output.as_json({"checked": checked, **vars(found), "repaired": repair})
    else:
        if found.damaged:
            output.table(("problem",), ([f"{key}: {why}"] for key, why in found.damaged.items()))
        states = ", ".join(f"{count} {state}" for state, count in found.states.most_common())
        output.line(f"Checked {checked} entries{': ' if states else ''}{states}.")
        if found.damaged or found.orphaned_hints:
            what = f"{len(found.damaged)} damaged entries and {found.orphaned_hints} orphaned hints"
            output.line(f"Removed {what}." if repair else f"--repair would remove {what}.")
    if found.damaged and not repair:
        raise typer.Exit(Exit.FINDING)


def doctor(
    json: options.Json = False, url: options.Url = None, namespace: options.Namespace = None
) -> None:
    """Check the settings, the store, the plugins and this torch."""
    from cachekit.admin.doctor import examine, setting_sources  # It loads all that a job does.

    url = options.invocation.url if url is None else url
    chosen, checks = examine(url, namespace)
    flags = {name for name, value in (("url", url), ("namespace", namespace)) if value}
    settings = list(setting_sources(chosen, flags)) if chosen else []
    if json:
        by_name = {name: {"value": value, "source": source} for name, value, source in settings}
        output.as_json({"settings": by_name, "checks": [asdict(check) for check in checks]})
    else:
        if settings:
            output.table(("setting", "value", "from"), settings)
            output.line()
        rows = [
            (c.name, c.status, f"{c.finding.rstrip('.')}. Fix: {c.fix}." if c.fix else c.finding)
            for c in checks
        ]
        output.table(("check", "status", "finding"), rows)
    if any(check.status == "problem" for check in checks):
        raise typer.Exit(Exit.FINDING)
