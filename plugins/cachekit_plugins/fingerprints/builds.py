"""The patches that a binary's build may run. A binary has no variants, so all are in its key."""

import contextlib
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import inventory
from cachekit_plugins.fingerprints.observation import UNACCOUNTED, Observation
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

# Patches of the excluded modules cannot change a binary, since those only choose, store or time
# binaries.
_OF_TRITON = re.compile(
    r"""patched\ triton\.(?!
        (testing|profiler|knobs\.autotuning|runtime\.(autotuner|cache|driver))\b
        | (autotune|heuristics|Config|runtime\.jit\.JITFunction\.(run|warmup))$
    )""",
    re.VERBOSE,
)
_OF_A_KERNEL = re.compile(
    rf"{_OF_TRITON.pattern} | patched\ torch\._inductor\.(runtime|async_compile|codecache)\b",
    re.VERBOSE,
)
_OF_CPP = re.compile(r"patched torch\._inductor\.(cpp_builder|cpu_vec_isa|codecache)\b")

_known: ContextVar[dict[Any, "Patches"] | None] = ContextVar("cachekit_builds", default=None)


class Patches:
    """What has been changed in the code that makes one kind of binary."""

    def __init__(self, found: inventory.Inventory) -> None:
        self.facts = found.in_full()
        self._opaque = found.only(lambda name: self.facts.get(name) == inventory.OPAQUE)

    @contextlib.contextmanager
    def watching(self) -> Iterator[Callable[[], None]]:
        """Yields a check, which raises if code has run that the key does not settle."""
        observation = Observation(self._opaque)

        def check() -> None:
            for name in observation.what_ran:
                why = observation.conditions().get(UNACCOUNTED)
                raise Unaccounted(why or f"{name}: it may depend on more than has been seen")

        observation.start()
        try:
            yield check
        finally:
            observation.stop()


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Look only once in this block, in which torch alone is at work and asks for many binaries."""
    with setting(_known, {}):
        yield


def _patches(wanted: re.Pattern[str], packages: tuple[str, ...]) -> Patches:
    known = {} if (so_far := _known.get()) is None else so_far
    if wanted not in known:
        known[wanted] = Patches(inventory.of_process(packages).only(wanted.match))
    return known[wanted]


def of_triton() -> Patches:
    return _patches(_OF_TRITON, ("triton",))


def of_inductor_kernels() -> Patches:
    return _patches(_OF_A_KERNEL, ("torch", "triton"))


def of_cpp() -> Patches:
    return _patches(_OF_CPP, ("torch",))
