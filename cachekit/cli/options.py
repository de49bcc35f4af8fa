"""The options that several commands share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, TypeVar

import typer

from cachekit.admin.listing import Selection
from cachekit.admin.run_listing import History
from cachekit.admin.target import Target
from cachekit.config import parsing, settings
from cachekit.errors import SettingsError
from cachekit.reporting import record_files
from cachekit.util.messages import redact_url

T = TypeVar("T")


def _filter(flag: str, metavar: str, meaning: str) -> object:
    return typer.Option(flag, metavar=metavar, help=meaning)


Url = Annotated[str | None, _filter("--url", "URL", "The store. Default: as for a job.")]
Namespace = Annotated[str | None, _filter("--namespace", "NAME", "Default: as for a job.")]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", help="Every namespace.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Kinds = Annotated[list[str] | None, _filter("--kind", "KIND", "Such as fx or cpp. Repeatable.")]
Labels = Annotated[list[str] | None, _filter("--label", "K=V", "With this label. Repeatable.")]
Name = Annotated[str | None, _filter("--name", "TEXT", "With this in its name.")]
OlderThan = Annotated[str | None, _filter("--older-than", "AGE", "Stored so long ago, as 7d.")]
UnusedFor = Annotated[str | None, _filter("--unused-for", "AGE", "Not used for so long.")]
Since = Annotated[str | None, _filter("--since", "AGE", "Within so long, as 2h.")]
Records = Annotated[
    list[str] | None, _filter("--records", "PLACE", "What CACHEKIT_REPORT named. Repeatable.")
]
Torch = Annotated[str | None, _filter("--torch", "VERSION", "Built by this torch, as 2.14.")]
Device = Annotated[str | None, _filter("--device", "DEVICE", "cpu, gpu, or a model, as H100.")]
Pytorch = Annotated[bool, typer.Option("--pytorch", help="PyTorch's own pt2:* entries instead.")]


@dataclass
class _Invocation:
    """What the current command line has said so far."""

    url: str | None = None  # This is the `--url` that came before the command's name.
    location: str = "the store"  # An error message names the store that is in use.


invocation = _Invocation()


def open_target(url: str | None, namespace: str | None, all_namespaces: bool = False) -> Target:
    target = Target.open(invocation.url if url is None else url, namespace, all_namespaces)
    invocation.location = target.location
    return target.check_reachable()


def open_history(url: str | None, namespace: str | None, records: Sequence[str] | None) -> History:
    """Records may be read where no store is set, and the default folder is then left out."""
    places = [parsed("--records", _place_of_records, text) for text in records or ()]
    if not all(places):
        raise SettingsError("--records is empty")
    others = [open_target(place, namespace) for place in places if "://" in place]
    has_store = url or invocation.url or settings.asks_for_cache(os.environ)
    has_store = has_store or settings.has_torch_address(os.environ)
    target = open_target(url, namespace) if has_store or not places else None
    return History(target, others, [place for place in places if "://" not in place])


def _place_of_records(text: str) -> str:
    """A folder is a store, as it is for `CACHEKIT_REPORT`, unless it holds files of records."""
    has_files = text and record_files.matching(text)
    return text if has_files else str(settings.PARSERS["report"](text))


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise SettingsError(f"{flag}: {error}") from None


def selection(
    kinds: Sequence[str] | None,
    labels: Sequence[str] | None,
    older_than: str | None,
    unused_for: str | None,
    torch: str | None,
    device: str | None,
    pytorch: bool = False,
    name: str | None = None,
) -> Selection:
    # An unset shell variable must not turn a filter into "everything".
    if any(
        text is not None and not text.strip(", ")
        for text in (*(kinds or ()), *(labels or ()), torch, device, name)
    ):
        raise SettingsError("a filter is empty")
    if pytorch and (labels or older_than or unused_for or torch or device or name):
        raise SettingsError("PyTorch's entries have no age, labels or versions; use --kind alone")
    return Selection(
        tuple(kind.strip().lower() for text in kinds or () for kind in text.split(",")),
        tuple(pair for text in labels or () for pair in parsed("--label", _labels, text)),
        None if older_than is None else parsed("--older-than", _age, older_than),
        None if unused_for is None else parsed("--unused-for", _age, unused_for),
        torch and torch.strip(),
        device and device.strip(),
        pytorch,
        name=name and name.strip(),
    )


def of_runs(labels: Sequence[str] | None, since: str | None) -> Selection:
    chosen = selection(None, labels, None, None, None, None)
    return replace(chosen, since=None if since is None else parsed("--since", _age, since))


def _labels(text: str) -> list[tuple[str, str]]:
    name, equals, value = text.partition("=")
    if equals and "," in value and "=" not in value:  # `enable(labels=...)` allows a comma.
        return [(name.strip(), value.strip())]
    return list(parsing.labels(text).items())


def _age(text: str) -> float:
    if (typed := parsing.clean(text)).rstrip("smhdw") == "0":
        return 0.0
    if typed.replace(".", "").isdecimal():  # Taken as seconds, it would evict nearly everything.
        raise ValueError(f"{typed!r} has no unit; write {typed}d, {typed}h or {typed}s")
    return parsing.seconds(text)


def without_credentials(message: str, arguments: Sequence[str]) -> str:
    """A usage error may repeat an argument, and the argument may be a URL in the wrong place."""
    for argument in arguments:
        for url in (argument, argument.partition("=")[2]):
            if "://" in url and not url.startswith("-"):
                message = message.replace(url, redact_url(url))
    return message
