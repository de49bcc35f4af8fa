"""Results of `id()`, which Dynamo takes for constants. They hold in one process only."""

from collections.abc import Collection

from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace


def require_absent(addresses: Collection[int], value: object, where: str) -> None:
    if type(value) is int:
        found = value in addresses
    else:
        found = type(value) is str and any(
            str(address) in value or f"{address:x}" in value for address in addresses
        )
    if found:
        raise UncacheableTrace(BypassReason.CONSTANT_RESULT, f"a result of id() is in {where}")
