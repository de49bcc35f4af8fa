"""The commands that show what jobs have met: runs and report."""

from pathlib import Path
from typing import Annotated

import typer

from cachekit.admin import page, run_listing, summary
from cachekit.cli import options, output
from cachekit.errors import CachekitError, SettingsError
from cachekit.reporting.phases import PHASES
from cachekit.reporting.run_record import Record

_SHORT_ID = 8


def runs(
    run: Annotated[str | None, typer.Argument(help="One run's id, or its start.")] = None,
    label: options.Labels = None,
    since: options.Since = None,
    records: options.Records = None,
    limit: Annotated[int | None, typer.Option(min=0, help="Only the latest so many.")] = None,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
) -> None:
    """List the runs of jobs, or say where the time of one went."""
    chosen = options.of_runs(label, since)
    if run is not None and chosen.narrows:
        raise SettingsError("give a run, or --label and --since, not both")
    history = options.open_history(url, namespace, records)
    found = history.matching(chosen)[:limit] if run is None else [history.resolve(run)]
    if json:
        output.json_array(found)
    elif run is not None:
        _print_run(found[0])
    elif found:
        columns: tuple[str, ...] = (
            "run",
            "age",
            "host",
            "rank",
            "start-up",
            "hits",
            "misses",
            "labels",
        )
        columns += ("audit",) * any(it["audit_findings"] for it in found)
        output.table(columns, (_cells(it)[: len(columns)] for it in found), count=len(found))
    else:
        output.wrapped(f"No run{' that fits' * chosen.narrows} is on record in {history.location}.")


def _cells(run: Record) -> list[object]:
    return [
        run["id"][:_SHORT_ID],
        output.ago(run["time"]),
        run["host"],
        run["rank"] or "-",
        f"{run['seconds']['start_up']:.1f}s",
        run["hits"],
        run["misses"],
        run_listing.labels_of(run),
        f"{run['audit_findings']} wrong" if run["audit_findings"] else "-",
    ]


def _print_run(run: Record) -> None:
    seconds, rank = run["seconds"], f", rank {run['rank']}" if run["rank"] else ""
    output.wrapped(
        f"Run {run['id'][:_SHORT_ID]} of {run['program']} on {run['host']}{rank}, "
        f"started {output.ago(run['time'])} ago."
    )
    output.wrapped(f"Labels: {run_listing.labels_of(run) or 'none'}")
    output.wrapped(f"Versions: {', '.join(map(' '.join, run['versions'].items()))}")
    output.line()
    spent = sorted(PHASES, key=lambda phase: -seconds[phase])
    saved = round(seconds["saved"], 1)
    output.wrapped(
        f"Its start-up took {seconds['start_up']:.1f} s: "
        f"{', '.join(f'{seconds[phase]:.1f} s {phase}' for phase in spent)}. "
        f"The cache {'saved' if saved >= 0 else 'lost'} {abs(saved):.1f} s."
    )
    output.line()
    kinds = [
        (kind, counts["hits"], counts["misses"], _reasons(counts))
        for kind, counts in sorted(run["kinds"].items())
    ]
    output.table(("kind", "hits", "misses", "reasons"), kinds)
    if run["costliest_misses"]:
        output.line()
        output.line("Its costliest misses:")
    for miss in run["costliest_misses"]:
        output.wrapped(f"{miss['seconds']:.1f} s: {miss['name']} ({miss['kind']})", "  ")
        for cause in miss["causes"]:
            output.wrapped(cause, "    ")
    if run["findings"]:
        output.line()
        output.line("Findings of the audit:")
    for finding in run["findings"]:
        output.wrapped(finding, "  ")
    if run["not_cached"]:
        output.line()
        output.line("Work that is not cached:")
    for work in run["not_cached"]:
        why = ": ".join(filter(None, (work["reason"], work["detail"])))
        output.wrapped(f"{work['name'] or 'a graph'} ({work['kind']}): {why}", "  ")


def _reasons(counts: Record) -> str:
    reasons = counts["miss_reasons"] | counts["bypass_reasons"]
    return ", ".join(f"{count} {reason}" for reason, count in sorted(reasons.items()))


def report(
    file: Annotated[Path, typer.Argument(metavar="OUT.html", help="The file to write.")],
    label: options.Labels = None,
    since: options.Since = None,
    records: options.Records = None,
    url: options.Url = None,
    namespace: options.Namespace = None,
) -> None:
    """Write one page with start-up times, hit rates, costly misses and sizes."""
    chosen = options.of_runs(label, since)
    page.require_plotting()
    if page.would_destroy(file):
        raise CachekitError(f"{file} exists and is not a report, so it is left as it is")
    history = options.open_history(url, namespace, records)
    with output.progress("reading") as progress:
        stored = summary.summarise(history.target, progress, chosen, runs=())
    text = page.render(history.location, history.matching(chosen), stored)
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CachekitError(f"cannot write {file}: {error.strerror}") from None
    output.line(f"Wrote {file}.")
