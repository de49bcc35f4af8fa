"""The report as one HTML page, which has no script and loads nothing."""

import html
import importlib.util
import os
import statistics
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from cachekit.admin.run_listing import labels_of
from cachekit.errors import SettingsError
from cachekit.reporting.run_record import Record
from cachekit.util.messages import as_text, format_size

_MOST_GROUPS, _MOST_ROWS = 8, 12
_LEGEND_WIDTH, _LONGEST_LEGEND = 40, 100
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>cachekit report</title>
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 62em; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin: 1.6em 0 .4em } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; margin-bottom: 1em } meter { width: 12em }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0; border-bottom: 1px solid #ddd }
td { overflow-wrap: anywhere } .number { text-align: right; white-space: nowrap }
</style>
"""  # noqa: E501


def require_plotting() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise SettingsError("the report needs matplotlib: install cachekit with the extra [report]")


def would_destroy(file: Path) -> bool:
    """Whether it holds anything but an earlier report."""
    if not file.is_file():
        return False
    with file.open("rb") as existing:
        start = existing.read(len(_HEAD))
    return bool(start) and b"<title>cachekit report</title>" not in start


def render(location: str, runs: Sequence[Record], stored: Mapping[str, Any]) -> str:
    now = datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
    parts = [
        "<h1>cachekit report</h1>",
        f"<p>{_text(location)}, namespace {_text(stored['namespace'])}, at {now}. "
        f"It has {stored['entries']} entries of {format_size(stored['size'])}, "
        f"and {len(runs)} runs on record.</p>",
        *(
            _about_runs(runs)
            if runs
            else ["<p>No run is on record. A read-only job needs CACHEKIT_REPORT.</p>"]
        ),
        *(_about_space(stored) if stored["entries"] else ["<p>Nothing is stored.</p>"]),
    ]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _text(value: object) -> str:
    return html.escape(as_text(str(value)))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> str:
    """The cells are HTML already. The columns in `numbers` are set to the right."""

    def line(tag: str, cells: Sequence[str]) -> str:
        styles = (' class="number"' * (place in numbers) for place in range(len(cells)))
        return "".join(f"<{tag}{s}>{cell}</{tag}>" for s, cell in zip(styles, cells, strict=True))

    lines = [line("th", columns), *(line("td", row) for row in rows)]
    return f"<table>{''.join(f'<tr>{text}</tr>' for text in lines)}</table>"


def _hit_rate(*runs: Record) -> float:
    hits, misses = (sum(run[count] for run in runs) for count in ("hits", "misses"))
    return float(100 * hits / (hits + misses)) if hits + misses else 0.0


def _start_up(run: Record) -> float:
    return float(run["seconds"]["start_up"])


def _by_labels(runs: Sequence[Record]) -> dict[str, list[Record]]:
    """The labels that ran last keep a group of their own."""
    groups: dict[str, list[Record]] = {}
    for run in runs:
        name = as_text(labels_of(run)) or "(no label)"
        has_room = name in groups or len(groups) < _MOST_GROUPS
        groups.setdefault(name if has_room else "(all others)", []).append(run)
    return groups


def _legends(names: Sequence[str]) -> Iterator[str]:
    """A long name keeps the part in which it first differs from the name that is most like it."""
    for number, name in enumerate(names, 1):
        others = set(names) - {name}
        shared = (len(os.path.commonprefix([name, other])) for other in others)  # noqa: RUF071
        differs_at = max(shared, default=0)
        start = max(0, min(differs_at - _LEGEND_WIDTH, len(name) - _LONGEST_LEGEND))
        end = start + _LONGEST_LEGEND
        shown = f"{'…' * bool(start)}{name[start:end]}{'…' * bool(name[end:])}"
        yield textwrap.fill(f"{number}. {shown}", _LEGEND_WIDTH + len("1. "))


def _about_runs(runs: Sequence[Record]) -> Iterator[str]:
    from cachekit.admin import charts

    findings = [
        [_text(finding), _text(run["id"]), _text(run["host"])]
        for run in runs
        for finding in run["findings"]
    ]
    if findings:
        yield "<h2>Findings of the audit</h2>"
        yield _table(("finding", "run", "host"), findings[:_MOST_ROWS], range(0))
    groups = _by_labels(runs)
    legend = dict(zip(_legends(list(groups)), groups.values(), strict=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, in its own fonts.
        yield "<h2>Start-up time</h2>" + charts.over_time(legend, _start_up, "seconds")
        yield "<h2>Hit rate</h2>" + charts.over_time(legend, _hit_rate, "%")
    rows = [
        [
            f"{number}. {_text(name)}",
            str(len(members)),
            f"{statistics.median(map(_start_up, members)):.1f} s",
            f"{max(map(_start_up, members)):.1f} s",
            f"{_hit_rate(*members):.0f}%",
            f"{round(sum(run['seconds']['saved'] for run in members))} s",
        ]
        for number, (name, members) in enumerate(groups.items(), 1)
    ]
    columns = ("labels", "runs", "median start-up", "slowest", "hit rate", "saved")
    yield _table(columns, rows, range(1, 6))
    yield "<h2>Costliest misses</h2>" + _misses(runs)


def _misses(runs: Sequence[Record]) -> str:
    """Like misses of many runs make one row, which names the latest of those runs."""
    alike: dict[tuple[str, ...], list[tuple[float, Record]]] = {}
    for run in runs:
        for miss in run["costliest_misses"]:
            what = (f"{miss['name']} ({miss['kind']})", *miss["causes"])
            alike.setdefault(what, []).append((miss["seconds"], run))
    totals = {what: sum(seconds for seconds, _ in met) for what, met in alike.items()}
    rows = [
        [
            f"{totals[what]:.1f} s",
            str(len(alike[what])),
            _text(what[0]),
            "<br>".join(map(_text, what[1:])),
            "<br>".join(_text(alike[what][0][1][field]) for field in ("id", "host")),
        ]
        for what in sorted(totals, key=lambda what: -totals[what])[:_MOST_ROWS]
    ]
    columns = ("cost", "times", "what missed", "why", "latest run")
    return _table(columns, rows, range(2)) if rows else "<p>No run has missed.</p>"


def _about_space(stored: Mapping[str, Any]) -> Iterator[str]:
    yield "<h2>What takes the space</h2>"
    for title, groups in (("kind", stored["kinds"]), ("label", stored["labels"])):
        rows = [
            [
                _text(name),
                str(held["entries"]),
                format_size(held["size"]),
                f'<meter max="{stored["size"]}" value="{held["size"]}"></meter>',
            ]
            for name, held in sorted(groups.items(), key=lambda item: -item[1]["size"])[:_MOST_ROWS]
        ]
        yield _table((title, "entries", "size", "share"), rows, range(1, 3)) if rows else ""
