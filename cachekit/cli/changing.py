"""The commands that change a store: evict and copy."""

import sys
import time
from typing import Annotated

import typer

from cachekit.admin import eviction, listing, transfer
from cachekit.cli import options, output
from cachekit.cli.output import Exit
from cachekit.config import parsing
from cachekit.errors import CachekitError, SettingsError
from cachekit.format.key import Key
from cachekit.util.messages import as_text, say


def evict(
    keys: Annotated[list[str] | None, typer.Argument(help="As `ls` prints them.")] = None,
    kind: options.Kinds = None,
    name: options.Name = None,
    label: options.Labels = None,
    older_than: options.OlderThan = None,
    unused_for: options.UnusedFor = None,
    torch: options.Torch = None,
    device: options.Device = None,
    pytorch: options.Pytorch = False,
    to_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep the most valuable that fit, as 2GB.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="With no filter: all of it.")] = False,
    include_never: Annotated[
        bool, typer.Option("--include-never", help="With --unused-for: also what never expires.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    json: options.Json = False,
    url: options.Url = None,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
) -> None:
    """Remove entries. Unless it goes by age or size, machines drop their own copies too."""
    chosen = options.selection(kind, label, older_than, unused_for, torch, device, pytorch, name)
    down_to = None if to_size is None else options.parsed("--to-size", _size, to_size)
    if not (keys or chosen.narrows or down_to is not None or everything):
        raise SettingsError("name keys, a filter or --to-size; to evict everything, say --all")
    if keys and pytorch:
        raise SettingsError("PyTorch's entries are evicted by --kind, --to-size or --all")
    target = options.open_target(url, namespace, all_namespaces)
    if not dry_run:
        target.require_writable()

    whole = {key for text in keys or () if (key := Key.parse(text.strip()))}
    with output.progress("reading") as progress:
        if keys:
            starts = [text for text in keys if not Key.parse(text.strip())]
            named = list(
                listing.rows_of(target, sorted({*whole, *target.resolve(starts)}, key=str))
            )
            whole -= {Key.parse(row.key) for row in named}
            rows = iter([row for row in named if chosen.fits(row, time.time())])
        else:
            needs_headers = dry_run or down_to is not None
            rows = (listing.rows if needs_headers else listing.sketches)(target, chosen, progress)
        spared: list[listing.Row] = []
        if unused_for is not None and not include_never:
            rows = eviction.sparing_never(target, rows, spared)
        plan = eviction.plan(rows, chosen.labels, down_to)
    plan.revokes = (older_than, unused_for, to_size) == (None, None, None) and not pytorch
    plan.is_all = plan.revokes and not (keys or chosen.narrows)
    plan.absent = list(whole) if plan.revokes else []
    what = output.amount(len(plan.evict), plan.size)
    if plan.unlabel:
        what += f"; {len(plan.unlabel)} that others use too only lose the label"
    if plan.absent:
        what += f"; {len(plan.absent)} that the store no longer has are revoked on disks"
    if spared:
        what += f"; {len(spared)} that never expire are spared, unless you say --include-never"

    if (plan.evict or plan.unlabel or plan.absent or plan.is_all) and not dry_run:
        if (
            (plan.evict or plan.unlabel)
            and not yes
            and not _confirm(f"Evict from {target.location}: {what}?")
        ):
            raise CachekitError("nothing was evicted; to evict without being asked, say --yes")
        with output.progress("evicting") as progress:
            eviction.carry_out(target, plan, progress)
            if not (keys or pytorch):
                eviction.drop_empty_manifests(target)
    if json:
        evicted, unlabelled = [row.key for row in plan.evict], [row.key for row, _ in plan.unlabel]
        output.as_json(
            {"dry_run": dry_run, "size": plan.size, "evicted": evicted, "unlabelled": unlabelled}
        )
        return
    if dry_run and plan.evict:
        output.entries(plan.evict)
    output.line(f"{'Would evict' if dry_run else 'Evicted'} {what}.")


def _size(text: str) -> int:
    return 0 if text.strip() == "0" else parsing.size(text)


def _confirm(question: str) -> bool:
    print(f"{as_text(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    return answer.strip().lower() in ("y", "yes")


def copy(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A URL or a folder.")],
    destination: Annotated[str, typer.Argument(metavar="DST", help="A URL or a folder.")],
    kind: options.Kinds = None,
    name: options.Name = None,
    label: options.Labels = None,
    older_than: options.OlderThan = None,
    unused_for: options.UnusedFor = None,
    torch: options.Torch = None,
    device: options.Device = None,
    include_revoked: Annotated[
        bool, typer.Option("--include-revoked", help="Also what the destination has revoked.")
    ] = False,
    json: options.Json = False,
    namespace: options.Namespace = None,
    all_namespaces: options.AllNamespaces = False,
) -> None:
    """Copy entries to another store, with their seals, labels and lifetimes."""
    chosen = options.selection(kind, label, older_than, unused_for, torch, device, name=name)
    origin = options.open_target(source, namespace, all_namespaces)
    target = options.open_target(destination, namespace)
    options.invocation.location = f"{origin.location} or {target.location}"
    if next(origin.keys(), None) is None:  # A folder or a prefix that is mistyped looks empty.
        raise CachekitError(f"{origin.location} does not exist, or has no entry in this namespace")
    with output.progress("copying") as progress:
        copied = transfer.copy(
            origin,
            target,
            listing.sketches(origin, chosen),
            progress,
            include_revoked=include_revoked,
        )
    if json:
        output.as_json(vars(copied))
    else:
        output.line(f"Copied {output.amount(copied.entries, copied.size)}, to {target.location}.")
        for key, problem in copied.left_out.items():
            say(f"left out {key}: {problem}")
    if copied.left_out:
        raise typer.Exit(Exit.FINDING)
