"""The patches that a binary's build may run. A binary has no variants, so all are in its key."""

import contextlib
import re
from collections.abc import Iterator

from cachekit_plugins.fingerprints import inventory
from cachekit_plugins.fingerprints.observation import Observation

# These choose among binaries, or keep and time them, and have no part in making one.
_NOT_OF_A_TRITON_BUILD = re.compile(
    r"patched triton\.(testing|profiler|knobs\.autotuning|runtime\.(autotuner|cache|driver))\b"
    r"|patched triton\.(autotune|heuristics|Config|runtime\.jit\.JITFunction\.(run|warmup))$"
)
_OF_A_KERNEL = re.compile(r"patched torch\._inductor\.(runtime|async_compile|codecache)\b")
_OF_A_CPP_BUILD = re.compile(r"patched torch\._inductor\.(cpp_builder|cpu_vec_isa|codecache)\b")


class Patches:
    """What has been changed in the code that makes one kind of binary."""

    def __init__(self, found: inventory.Inventory) -> None:
        self.facts = found.in_full()
        self._opaque = found.only(lambda name: self.facts.get(name) == inventory.OPAQUE)

    @contextlib.contextmanager
    def watching(self) -> Iterator[Observation]:
        """If `what_ran` is not empty afterwards, the key does not settle what was built."""
        observation = Observation(self._opaque)
        observation.start()
        try:
            yield observation
        finally:
            observation.stop()


def of_triton() -> Patches:
    found = inventory.of_process(("triton",))
    return Patches(found.only(lambda name: not _NOT_OF_A_TRITON_BUILD.match(name)))


def of_inductor_kernels() -> Patches:
    return Patches(inventory.of_process(("torch",)).only(_OF_A_KERNEL.match))


def of_cpp() -> Patches:
    return Patches(inventory.of_process(("torch",)).only(_OF_A_CPP_BUILD.match))
