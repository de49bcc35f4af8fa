"""The commands that only look: ls, show, stats and explain."""

import enum
import heapq
import re
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from cachekit.admin import inspection, listing, metrics, run_listing, summary
from cachekit.admin.listing import Row
from cachekit.admin.target import short
from cachekit.cli import options, output
from cachekit.errors import CachekitError, EntryError, SettingsError
from cachekit.format.key import Key
from cachekit.reporting.explanation import Explanation
from cachekit.util.messages import format_duration, format_size

_ABOUT_A_SHAPE = re.compile(r"input \d+ shape|the shape of|sizes of .* seen before")
_MOST_CAUSES = 20
_SEALS = {
    "unsigned": "checksum holds; not signed",
    "signed": "checksum and signature hold",
    "other signer": "checksum holds; signed with a secret that is not set here",
}


class Order(str, enum.Enum):
    """The columns by which `ls` can sort."""

    used = "used"
    age = "age"
    size = "size"
    compile = "compile"
    name = "name"
    kind = "kind"


def _sort_key(order: Order) -> Any:
    """Numbers with the largest or latest first, and words by the alphabet."""
    if order.value in ("name", "kind"):
        return lambda row: (getattr(row, order.value), row.key)
    fields = {"used": "last_used", "age": "created", "size": "size", "compile": "compile_seconds"}
    return lambda row: -(getattr(row, fields[order.value]) or 0)


def ls(
    kind: options.Kinds = None,
    name: options.Name = None,
    label: options.Labels = None,
    older_than: options.OlderThan = None,
    unused_for: options.UnusedFor = None,
    torch: options.Torch = None,
    device: options.Device = None,
    pytorch: options.Pytorch = False,
    sort: Annotated[Order, typer.Option(help="Latest or largest first.")] = Order.used,
    reverse: Annotated[bool, typer.Option("--reverse", help="In the opposite order.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, help="Only the first so many.")] = None,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
) -> None:
    """List entries."""
    chosen = options.selection(kind, label, older_than, unused_for, torch, device, pytorch, name)
    target = options.open_target(url, namespace, all_namespaces)
    with output.progress("reading") as progress:
        is_in_sketch = sort in (Order.used, Order.size, Order.kind)
        found = (listing.sketches if is_in_sketch else listing.rows)(target, chosen, progress)
        if limit is None:
            rows: list[Row] = sorted(found, key=_sort_key(sort), reverse=reverse)
        else:
            rows = (heapq.nlargest if reverse else heapq.nsmallest)(limit, found, _sort_key(sort))
        rows = list(listing.completed(target, rows, progress))
    if json:
        output.json_array(row.as_json() for row in rows)
    elif rows or not sys.stdout.isatty():
        output.entries(rows)
    if not json and sys.stdout.isatty():
        nothing = "No entry fits." if chosen.narrows else f"No entries in {target.location}."
        output.line(output.amount(len(rows), sum(row.size for row in rows)) if rows else nothing)


def show(
    key: Annotated[str, typer.Argument(help="As `ls` prints it, or any unique start of it.")],
    extract: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write out its source and binaries.")
    ] = None,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
) -> None:
    """Show one entry in full. Nothing in it is unpickled or run."""
    target = options.open_target(url, namespace)
    (found,) = target.resolve([key])
    try:
        opened = inspection.open_entry(target, found)
    except EntryError as error:
        raise CachekitError(f"cannot show {found}: {error}. See `cachekit verify`.") from None
    shown = inspection.details_of(target, found, opened)
    shown["extracted"] = inspection.extract(opened.entry, extract) if extract else []
    if json:
        output.as_json(shown)
        return
    fields = [
        *((name, shown[name]) for name in ("key", "kind", "name")),
        ("size", format_size(shown["size"])),
        ("stored", f"{output.ago(shown['created'])} ago, by {shown['producer']}"),
        ("last used", f"{output.ago(shown['last_used'])} ago"),
        ("compile time", f"{shown['compile_seconds'] or 0:.1f} s"),
        ("labels", ", ".join(shown["labels"]) or "none"),
        ("versions", ", ".join(" ".join(pair) for pair in shown["versions"].items())),
        ("seal", _SEALS[shown["seal"]]),
        (
            "stripped",
            ", ".join(f"{n} {rule}" for rule, n in shown["stripped"].items()) or "nothing",
        ),
        *(("file", f"{name} ({format_size(size)})") for name, size in shown["files"].items()),
        *(("fact", f"{name}: {value}") for name, value in sorted(shown["facts"].items())),
        *(("extracted", path) for path in shown["extracted"]),
    ]
    output.table(("field", "value"), fields, titles=False)


def stats(
    prometheus: Annotated[bool, typer.Option("--prometheus", help="In its text format.")] = False,
    label: options.Labels = None,
    since: options.Since = None,
    records: options.Records = None,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
) -> None:
    """Show sizes, and the fleet's hits, misses and time saved."""
    if prometheus and json:
        raise SettingsError("choose --prometheus or --json, not both")
    chosen = options.of_runs(label, since)
    history = options.open_history(url, namespace, records)
    with output.progress("reading") as progress:
        found = summary.summarise(history.target, progress, chosen, history.unless_counted(chosen))
    if json:
        output.as_json(found)
    elif prometheus:
        sys.stdout.write(metrics.as_prometheus(found))
    else:
        _print_stats(history.location, found)


def _print_stats(location: str, found: dict[str, Any]) -> None:
    saved = round(found["seconds_saved"])
    output.line(f"{location}: {output.amount(found['entries'], found['size'])}")
    output.line(
        f"Jobs have had {found['hits']} hits and {found['misses']} misses, and "
        f"{'saved' if saved >= 0 else 'lost'} {format_duration(abs(saved), True)}."
    )
    if found["audit_findings"]:
        output.line(f"Findings of the audit: {found['audit_findings']}. See `cachekit runs`.")
    nothing = {"entries": 0, "size": 0}
    kinds = [
        (
            kind,
            found["kinds"].get(kind, nothing)["entries"],
            format_size(found["kinds"].get(kind, nothing)["size"]),
            found["hits_by_kind"].get(kind, 0),
            sum(found["misses_by_kind"].get(kind, {}).values()),
        )
        for kind in sorted({*found["kinds"], *found["hits_by_kind"], *found["misses_by_kind"]})
    ]
    labels = [(name, n["entries"], format_size(n["size"])) for name, n in found["labels"].items()]
    for columns, rows in (
        (("kind", "entries", "size", "hits", "misses"), kinds),
        (("label", "entries", "size"), labels),
        (("miss reason", "count"), list(found["miss_reasons"].items())),
        (("fault", "count"), list(found["fault_reasons"].items())),
    ):
        if rows:
            output.line()
            output.table(columns, rows, count=len(rows))


def explain(
    keys: Annotated[
        list[str] | None,
        typer.Argument(metavar="[A [B]]", help="An entry to account for, or two to compare."),
    ] = None,
    last: Annotated[int, typer.Option(min=1, help="How many recent misses.")] = 1,
    label: options.Labels = None,
    since: options.Since = None,
    records: options.Records = None,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
) -> None:
    """Say why the latest miss missed."""
    if keys and len(keys) > 2:
        raise SettingsError("explain takes at most two keys")
    chosen = options.of_runs(label, since)
    if keys and (chosen.narrows or records):
        raise SettingsError("give keys, or --label, --since and --records, not both")
    history = options.open_history(url, namespace, records)
    target = history.target
    found = target.resolve(keys) if keys and target else []
    if target and len(found) == 2:
        differences = inspection.compare(target, *found)
        if json:
            output.as_json([asdict(difference) for difference in differences])
            return
        for text in map(str, differences) if differences else ["Nothing that is recorded differs."]:
            output.wrapped(text)
        return
    if target and found:
        explanations = [inspection.explain_entry(target, found[0])]
    elif target and not (chosen.narrows or records):
        explanations = inspection.recent_misses(target, last)
    else:
        explanations = run_listing.explanations(history.matching(chosen))[:last]
    if json:
        output.as_json([_as_json(explanation) for explanation in explanations])
    elif not explanations:
        output.wrapped(
            f"No miss{' that fits' if chosen.narrows else ''} is on record in {history.location}."
        )
    for explanation in explanations if not json else ():
        _print_explanation(explanation)


def _as_json(explanation: Explanation) -> dict[str, Any]:
    return {
        **{
            name: getattr(explanation.miss, name)
            for name in ("key", "name", "reason", "detail", "time")
        },
        "nearest": explanation.nearest,
        "differences": [asdict(difference) for difference in explanation.differences],
        "causes": explanation.causes(),
    }


def _print_explanation(explanation: Explanation) -> None:
    miss, nearest = explanation.miss, Key.parse(explanation.nearest or "")
    key = Key.parse(miss.key)
    what = f"{key.kind} {short(key)}" if key else "?"
    output.wrapped(f"{miss.name} ({what}) missed {output.ago(miss.time)} ago.")
    if explanation.differences and nearest:
        output.line(f"From the nearest entry, {short(nearest)}, it differs in:")
    causes = explanation.causes()
    for cause in causes[:_MOST_CAUSES]:
        output.wrapped(cause, "  ")
    if causes[_MOST_CAUSES:]:
        output.line(f"  and {len(causes) - _MOST_CAUSES} more; --json has them all")
    if any(map(_ABOUT_A_SHAPE.match, causes)):
        output.wrapped(
            'One entry can serve every size. See "Variable shapes" in docs/deployment.md.'
        )
