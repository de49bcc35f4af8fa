"""The fingerprint of the program's code that Dynamo has run instead of tracing it."""

from collections.abc import Collection
from types import FunctionType

from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.inventory import Inventory
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace, place_of


def digest_of(function: FunctionType, ran: Collection[str], inventory: Inventory) -> str:
    """All that the function can read, as far as the code with the digests `ran` has gone."""
    name = function.__qualname__
    reading = inventory.only(lambda _: False).with_roots({name: function}).readings_of(name)[0]
    while leaves := [
        number
        for number, leaf in reading.leaves.items()
        if (type(leaf) is FunctionType and code_digest(leaf.__code__) in ran)
        or number in reading.loaded_imports()
    ]:
        reading.enter(min(leaves))
    try:
        if reading.reads_variables:
            raise Unaccounted("it reads a variable whose name is computed")
        return reading.digest()
    except Unaccounted as error:
        refusal = UncacheableTrace(
            SkipReason.UNACCOUNTED_CODE, f"Dynamo runs {name} without tracing it, and {error}"
        )
        raise refusal.at(place_of(function.__code__)) from None
