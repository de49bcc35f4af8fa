"""The benchmark's results as Markdown."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.bench_jobs import JOBS

FIRST, WHOLE = "first_step_seconds", "process_seconds"
_STOCK, _EMPTY, _TRACES = "stock warm disk", "cachekit, empty", "traces, empty"
_EDITED = "cachekit, edited"


class Case:
    """The results for one model."""

    def __init__(self, name: str, results: Mapping[str, Any]) -> None:
        self.title = JOBS[name].title
        self.samples, self.bytes = results["samples"], results["bytes"]

    def values(self, row: str, figure: str) -> list[float]:
        return [sample[figure] for sample in self.samples[row]]

    def median(self, row: str, figure: str = FIRST) -> float:
        return statistics.median(self.values(row, figure))

    def ratio(self, row: str, other: str, figure: str = FIRST) -> float:
        return self.median(row, figure) / self.median(other, figure)

    def claim(self, row: str) -> float:
        return self.median(row, "claimed_seconds") / (self.median("cold") - self.median(row))

    def extra_megabytes(self, row: str) -> float:
        return (self.median(row, "peak_bytes") - self.median(_STOCK, "peak_bytes")) / 1e6


class Figure(NamedTuple):
    """One row of ratios or counts."""

    of: Callable[[Case], float]
    digits: int = 2


# Each title has its row and its figure.
_SECONDS = {
    "eager": ("eager", FIRST),
    "stock torch, cold": ("cold", FIRST),
    "cachekit, cold": ("cachekit, cold", FIRST),
    "PyTorch's Redis": ("PyTorch's Redis", FIRST),
    "Mega-Cache": ("Mega-Cache", FIRST),
    "stock torch, warm disk": (_STOCK, FIRST),
    "cachekit": (_EMPTY, FIRST),
    "cachekit with traces": (_TRACES, FIRST),
    "whole process: eager": ("eager", WHOLE),
    "whole process: stock torch, warm disk": (_STOCK, WHOLE),
    "whole process: cachekit": (_EMPTY, WHOLE),
    "whole process: cachekit with traces": (_TRACES, WHOLE),
}
_FIGURES = {
    "empty / stock warm disk": Figure(lambda c: c.ratio(_EMPTY, _STOCK)),
    "traces / stock warm disk": Figure(lambda c: c.ratio(_TRACES, _STOCK)),
    "empty / eager, whole process": Figure(lambda c: c.ratio(_EMPTY, "eager", WHOLE)),
    "traces / eager, whole process": Figure(lambda c: c.ratio(_TRACES, "eager", WHOLE)),
    "cold, with / without": Figure(lambda c: c.ratio("cachekit, cold", "cold")),
    "time saved, claimed / measured": Figure(lambda c: c.claim(_EMPTY)),
    "time saved with traces, claimed / measured": Figure(lambda c: c.claim(_TRACES)),
    "round trips, connecting included": Figure(lambda c: c.median(_EMPTY, "reads"), 0),
    "round trips of an unknown program": Figure(lambda c: c.median("unknown program", "reads"), 0),
    "all entries, MB": Figure(lambda c: c.bytes / 1e6),
    "peak memory over stock, MB": Figure(lambda c: c.extra_megabytes(_EMPTY), 0),
    "peak memory over stock with traces, MB": Figure(lambda c: c.extra_megabytes(_TRACES), 0),
    "seconds in our code": Figure(lambda c: c.median("sampled", "own_seconds")),
    "seconds in our code with traces": Figure(lambda c: c.median("traces, sampled", "own_seconds")),
    "calls of our code in later steps": Figure(
        lambda c: sum(
            c.median(row, "own_calls_in_later_steps") for row in ("sampled", "traces, sampled")
        ),
        0,
    ),
}


def cases_of(results: Mapping[str, Any], having: str = _EMPTY) -> list[Case]:
    cases = (Case(name, results["cases"][name]) for name in JOBS if name in results["cases"])
    return [case for case in cases if having in case.samples]


def table(head: list[str], body: list[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(line)} |" for line in (head, *body))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _table(corner: str, cases: list[Case], rows: Iterable[tuple[str, list[str]]]) -> str:
    body = [[name, *cells] for name, cells in rows if any(cells)]
    return table([corner, *(case.title for case in cases)], body)


def seconds(case: Case, row: str, figure: str) -> str:
    if row not in case.samples:
        return ""
    values = case.values(row, figure)
    spread = f" ±{(max(values) - min(values)) / 2:.1f}" if len(values) > 1 else ""
    return f"{statistics.median(values):.1f}{spread}"


def _cell(case: Case, figure: Figure) -> str:
    try:
        value = figure.of(case)
    except KeyError:  # That row was not run for this case.
        return ""
    return f"{value:.{figure.digits}f}"


def _import_cost(imports: Mapping[str, list[list[float]]]) -> str:
    (whole, part), (stock_whole, stock_part) = (
        map(statistics.median, zip(*imports[name], strict=True))
        for name in ("configured", "not installed")
    )
    added = part - stock_part
    return (
        f"Configured, cachekit adds {added * 1000:.0f} ms to an `import torch` of "
        f"{stock_whole:.2f} s,\nwhich is a ratio of {1 + added / stock_whole:.3f}. "
        f"The medians of {len(imports['configured'])} whole imports,\nwith cachekit and where it "
        f"is not installed, give {whole / stock_whole:.3f}."
    )


def summary(results: Mapping[str, Any]) -> str:
    """The manual's main table."""
    cases = cases_of(results)
    rows = [(title, [seconds(case, *of) for case in cases]) for title, of in _SECONDS.items()]
    shown = _table("seconds to the first step", cases, rows)
    return f"Measured on {results['machine']}.\n\n{shown}\n"


def edits(results: Mapping[str, Any]) -> str:
    cases = cases_of(results, _EDITED)
    titles = {"cold": "stock torch, cold", _EDITED: "cachekit, one block edited"}
    rows = [(titles[row], [seconds(case, row, FIRST) for case in cases]) for row in titles]
    return _table("seconds, by what is compiled", cases, rows) + "\n" if cases else ""


def render(results: Mapping[str, Any]) -> str:
    """Every row and figure, for the terminal."""
    cases = cases_of(results)
    figures = [(name, [_cell(case, figure) for case in cases]) for name, figure in _FIGURES.items()]
    parts = [summary(results), _table("figure", cases, figures) + "\n", edits(results)]
    if imports := results.get("import"):
        parts.append(_import_cost(imports))
    return "\n".join(filter(None, parts))


def _section(target: str, page: Path) -> re.Match[str]:
    section = rf"(?s)(?<=<!-- make {target} -->\n).*?(?=<!-- end -->)"
    if (found := re.search(section, page.read_text())) is None:
        raise RuntimeError(f"{page} has no <!-- make {target} --> section")
    return found


def published(target: str, page: Path) -> str:
    return _section(target, page)[0]


def publish(target: str, text: str, page: Path) -> None:
    """Replace the section of the page that this target of `make` writes."""
    old = _section(target, page)
    page.write_text(old.string[: old.start()] + text + old.string[old.end() :])
