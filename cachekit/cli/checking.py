"""The commands that look for trouble: verify, check and doctor."""

from dataclasses import asdict
from typing import Annotated

import typer

from cachekit.admin import gate_check, verification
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


def check(
    report: Annotated[list[str], typer.Argument(help="What CACHEKIT_REPORT was set to.")],
) -> None:
    """Check that a job ran with the gate on, and compiled, built and timed nothing."""
    problems = [problem for pattern in report for problem in gate_check.problems(pattern)]
    for line in problems or ["The job started warm."]:
        output.line(line)
    if problems:
        raise typer.Exit(Exit.FINDING)


def doctor(
    patches: Annotated[
        bool, typer.Option("--patches", help="List what the layers patch, and why, instead.")
    ] = False,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
) -> None:
    """Check the settings, the store, the plugins and this torch."""
    from cachekit.admin import doctor  # It loads all that a job does.

    if patches:
        found = doctor.patches()
        cells = ([it["layer"], it["target"], f"{it['reason']} {it['upstream']}"] for it in found)
        output.as_json(found) if json else output.table(("layer", "target", "reason"), cells)
        return
    url = options.invocation.url if url is None else url
    chosen, checks = doctor.examine(url, namespace)
    flags = {name for name, value in (("url", url), ("namespace", namespace)) if value}
    settings = list(doctor.setting_sources(chosen, flags)) if chosen else []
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
