"""Tables for a terminal, tab-separated lines for a pipe, and JSON. Stored text stays text."""

import contextlib
import enum
import json
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cachekit.admin.listing import Row
from cachekit.admin.target import Progress, no_progress, short
from cachekit.format.key import Key
from cachekit.util.messages import as_text, format_duration, format_size

_MOST_ROWS_IN_A_TABLE = 2000  # Laying out more takes rich seconds, and much memory.
_SHOW_PROGRESS_AFTER_SECONDS = 0.5
_NUMBERS = (
    "size",
    "age",
    "used",
    "compile",
    "entries",
    "hits",
    "misses",
    "count",
    "start-up",
    "seconds",
)
_SHRINKS = ("name", "labels", "label", "host", "program")
_WRAPS = ("value", "finding", "problem", "reasons")


class Exit(enum.IntEnum):
    """The exit codes."""

    OK = 0
    FINDING = 1
    USAGE = 2
    STORE = 3
    INTERRUPTED = 130


def line(text: str = "") -> None:
    _print_encodable(as_text(text))


def wrapped(text: str, indent: str = "") -> None:
    """Print prose within 80 columns."""
    hanging = f"{indent}  " if indent else ""
    rows = textwrap.wrap(
        as_text(text), 80, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    )
    _print_encodable("\n".join(rows))


def _print_encodable(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def as_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def json_array(values: Iterable[object]) -> None:
    separator = "[\n"
    for value in values:
        print(separator, json.dumps(value), end="")
        separator = ",\n"
    print("[]" if separator == "[\n" else "\n]")


def table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, count: int = 0, titles: bool = True
) -> None:
    if not sys.stdout.isatty() or count > _MOST_ROWS_IN_A_TABLE:
        if titles:
            print("\t".join(columns).upper())
        for row in rows:
            _print_encodable("\t".join(as_text(str(cell)) for cell in row))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[Text(as_text(str(cell))) for cell in row] for row in rows]
    console = Console(highlight=False)
    widths = _fit(columns, cells, titles, console.width)
    layout = Table(box=None, show_header=titles, pad_edge=False, padding=(0, 0, 0, 1))
    for column, width in zip(columns, widths, strict=True):
        layout.add_column(
            column.upper(),
            justify="right" if column in _NUMBERS else "left",
            width=width,
            no_wrap=column not in _WRAPS,
            overflow="fold" if column in _WRAPS else "ellipsis",
        )
    for row in cells:
        layout.add_row(*row)
    console.print(layout)


def _fit(columns: Sequence[str], cells: list[list[Any]], titles: bool, room: int) -> list[int]:
    """Only free text gives way, the widest first: a cut key or number would be of no use."""
    widths = [
        max([len(column) if titles else 1, *(row[index].cell_len for row in cells)])
        for index, column in enumerate(columns)
    ]
    flexible = [index for index, column in enumerate(columns) if column in _SHRINKS + _WRAPS]
    widths = [min(width, room) for width in widths]
    while flexible and sum(widths) + len(widths) - 1 > room:
        widest = max(flexible, key=widths.__getitem__)
        if widths[widest] <= 6:
            break
        widths[widest] -= 1
    return widths


def entries(rows: Sequence[Row]) -> None:
    now = time.time()
    abbreviate = sys.stdout.isatty()

    def cells(row: Row) -> list[str]:
        key = Key.parse(row.key) if abbreviate else None
        return [
            short(key) if key else row.key.partition("::")[2][:12] if abbreviate else row.key,
            row.kind,
            row.name,
            format_size(row.size),
            *(ago(when, now) for when in (row.created, row.last_used)),
            "-" if row.compile_seconds is None else f"{row.compile_seconds:.1f}s",
            ",".join("=".join(label) for label in row.labels),
        ]

    columns = ("key", "kind", "name", "size", "age", "used", "compile", "labels")
    table(columns, map(cells, rows), count=len(rows))


def ago(when: float | None, now: float | None = None) -> str:
    return "-" if when is None else format_duration(int(max(0, (now or time.time()) - when)), True)


def amount(count: int, size: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}, {format_size(size)}"


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Progress]:
    """A count on stderr, once the work has taken a while, and only for a person to see."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    started, done, shown = time.monotonic(), 0, ""

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - started > _SHOW_PROGRESS_AFTER_SECONDS:
            shown = f"{doing}: {done:,} keys"
            print(shown, end="\r", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print(" " * len(shown), end="\r", file=sys.stderr, flush=True)
