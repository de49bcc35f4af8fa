"""The timings of GEMMs and templates, in one layer with those of padding and fusions.

A measurement that failed is never taken from another machine.
"""

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Claim, Files, Key, Layer, Patches
from cachekit_plugins.fingerprints.global_state import precision_facts
from cachekit_plugins.layers.safety import out_of_memory, rank_reads
from cachekit_plugins.layers.tuning import as_on_gpu_zero, fusion_timings, measurements, padding
from cachekit_plugins.layers.tuning.measurements import decode, encode

LAYER = Layer(
    "timings",
    patches=Patches(padding.PATCHES + fusion_timings.PATCHES),
    kinds=[measurements.TIMING, padding.DECISION],
    needs=("rank_reads",),
)


def _decode_times(files: Files) -> list[float]:
    return [float(timing) if math.isfinite(timing) else math.inf for timing in decode(files)]


class _State:
    """What this process knows of choices. Infinity stands for a choice that has no timing."""

    def __init__(self) -> None:
        # torch asks twice: first without `benchmark`, to learn whether it must compile the choices.
        self.claims: dict[tuple[str, Key], Claim] = {}
        self.settled: dict[tuple[str, Key], list[float]] = {}
        self.on_gpu_zero: dict[str, str] = {}  # A template's key, and its key on device 0.


def _settle(
    cache: Cache, claim: Claim, measure: Callable[[list[int]], list[float]], count: int
) -> tuple[list[float], bool]:
    """The timings, with those that are lacking measured here, and whether to keep them."""
    with claim:
        times = list(claim.value or [math.inf] * count)
        lacking = [number for number, timing in enumerate(times) if timing == math.inf]
        reads, failures = rank_reads.mark(cache), out_of_memory.count()
        fresh = measure(lacking) if lacking else []
        for number, timing in zip(lacking, fresh, strict=True):
            times[number] = timing
        if out_of_memory.count() != failures:
            return times, False
        # A rank that found the timings of a collective would leave the others waiting in it.
        ran_collective = rank_reads.COLLECTIVE in rank_reads.since(cache, reads)
        if any(map(math.isfinite, fresh)) and not ran_collective:
            claim.store(lambda: encode(times))
    return times, True


@LAYER.wrap("torch._inductor.codecache:PyCodeCache.load", requires="cache_dir config get_hash")
def _load(
    cache: Cache,
    codecache: ModuleType,
    original: Any,
    cls: Any,
    source_code: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Names a template as it would be on the first GPU, so that like GPUs share timings."""
    module = original(cls, source_code, *args, **kwargs)
    extra = args[0] if args else kwargs.get("extra", "")
    if (moved := as_on_gpu_zero.kernel(source_code)) != source_code:
        cache.state(_State).on_gpu_zero[module.key] = codecache.get_hash(moved.strip(), extra)
    return module


@LAYER.wrap("torch._inductor.codecache:PersistentCache.lookup")
def _lookup(
    cache: Cache,
    codecache: ModuleType,
    original: Any,
    self: Any,
    choices: list[Any],
    op: str,
    inputs: str,
    benchmark: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Serves the timings of an operator's choices, or has them measured and stored."""

    def identify() -> Iterator[str]:
        hints = [value for value in (*args, *kwargs.values()) if value is not None]
        yield from (op, inputs, repr(hints), self.system["hash"], repr(precision_facts()))
        for choice in choices:
            start, dash, module_key = str(choice.hash_key()).rpartition("-")
            yield start + dash + state.on_gpu_zero.get(module_key, module_key)

    def measure(numbers: list[int]) -> list[float]:
        chosen = [choices[number] for number in numbers]
        return list(map(benchmark(chosen).__getitem__, chosen))

    state, wanted = cache.state(_State), codecache.config.autotune_local_cache and choices
    claim = cache.claim(measurements.TIMING, op, identify, _decode_times) if wanted else None
    if claim is None or claim.key is None:
        return original(self, choices, op, inputs, benchmark, *args, **kwargs)
    known = original.__wrapped__(self, choices, op, inputs, None, *args, **kwargs)
    if len(known) == len(choices):
        if claim.touch():
            return known
        known = {}
    is_new = (local_key := (codecache.cache_dir(), claim.key)) not in state.claims
    claim = state.claims.setdefault(local_key, claim)
    if benchmark is None:  # Any choice that must be tried again is compiled then.
        is_stored = claim.load() if is_new else claim.hit
        return dict(zip(choices, claim.value, strict=True)) if is_stored else known
    if local_key not in state.settled:
        times, is_sound = _settle(cache, claim, measure, len(choices))
        if not is_sound:
            return dict(zip(choices, times, strict=True))
        state.settled[local_key] = times
    timings = dict(zip(choices, state.settled[local_key], strict=True))
    # torch's own file would hand a failure on to the next job on this disk, and so to a fleet.
    if not claim.hit:
        original(self, choices, op, inputs, lambda _: timings, *args, **kwargs)
    return timings
