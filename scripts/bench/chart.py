"""The benchmark's chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from scripts.bench.tables import cases_of

_BARS = {
    "cold": ("cold", "#c8c8c8"),
    "stock warm disk": ("PyTorch's own warm disk", "#525252"),
    "cachekit, empty": ("empty machine, cachekit", "#4c9be0"),
    "traces, empty": ("empty machine, cachekit with traces", "#0b4f9c"),
    "eager": ("eager", "#e0a34c"),
}


def draw(results: Mapping[str, Any], path: Path) -> None:
    cases = [case for case in cases_of(results) if _BARS.keys() <= case.samples.keys()]
    figure = Figure(figsize=(8, 1 + 0.95 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for place, (row, (label, colour)) in enumerate(_BARS.items()):
        heights = [number + (place - 2) * 0.17 for number in range(len(cases))]
        bars = axes.barh(heights, [case.median(row) for case in cases], 0.17, color=colour)
        bars.set_label(label)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), [case.title for case in cases])
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.set_xlabel("seconds to the first step")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cachekit"}):
        figure.savefig(path, metadata={"Date": None})
