"""The charts of the report, as SVG. This is the one module that needs matplotlib."""

import io
from collections.abc import Callable, Mapping, Sequence

import matplotlib
from matplotlib import dates
from matplotlib.figure import Figure

from cachekit.reporting.run_record import Record

# Text stays text, so that a dollar sign in a label starts no formula and the browser picks fonts.
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
_DAY_SECONDS = 86400
_LINE_INCHES = 0.16
_MARKERS = "os^Dv<>Ph"


def over_time(
    groups: Mapping[str, Sequence[Record]], figure_of: Callable[[Record], float], unit: str
) -> str:
    """One mark for each run, in the colour of its group."""
    with matplotlib.rc_context(_STYLE):
        height = max(2.6, _LINE_INCHES * sum(name.count("\n") + 1.5 for name in groups))
        figure = Figure(figsize=(9, height), layout="constrained")
        axes = figure.add_subplot()
        lines = [
            axes.plot(
                [run["time"] / _DAY_SECONDS for run in runs],  # Its dates are days since 1970.
                list(map(figure_of, runs)),
                marker,
                alpha=0.75,
                clip_on=False,
            )[0]
            for runs, marker in zip(groups.values(), _MARKERS, strict=False)
        ]
        times = [run["time"] for runs in groups.values() for run in runs]
        margin = max(60, (max(times) - min(times)) / 30)
        axes.set_xlim((min(times) - margin) / _DAY_SECONDS, (max(times) + margin) / _DAY_SECONDS)
        axes.xaxis_date("UTC")
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
        axes.set(
            ylabel=unit, xlabel="start of the run (UTC)", ylim=(0, 100 if unit == "%" else None)
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        legend = figure.legend(lines, ["x"] * len(lines), loc="outside right upper", frameon=False)
        # Set afterwards, since matplotlib hides an entry whose name starts with an underscore.
        for text, name in zip(legend.get_texts(), groups, strict=False):
            text.set_text(name)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
