"""Results of `id()` and `hash()`. Dynamo takes them for constants, but they hold in one process."""

from collections.abc import Collection

from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace


def require_absent(addresses: Collection[int], value: object, where: str) -> None:
    if type(value) is int:
        found = value in addresses
    else:
        found = type(value) is str and any(
            str(address) in value or f"{address:x}" in value for address in addresses
        )
    if found:
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT, f"a result of id() or hash() is in {where}"
        )
