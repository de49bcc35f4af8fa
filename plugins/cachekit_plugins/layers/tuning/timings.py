"""The timings of GEMMs and templates, in one layer with those of padding and fusions.

A measurement that failed is never taken from another machine.
"""

import math
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Seams, Stage
from cachekit_plugins.common import switches
from cachekit_plugins.fingerprints.ambient import precision_facts
from cachekit_plugins.layers.safety import out_of_memory, rank_reads
from cachekit_plugins.layers.tuning import benchmark_leases, first_device, fusion_timings, padding
from cachekit_plugins.layers.tuning.measurements import decode, encode


def _decode_times(files: Files) -> list[float]:
    return [float(timing) if math.isfinite(timing) else math.inf for timing in decode(files)]


class _Choices:
    """The timings of an operator's choices. Infinity stands for a choice that has none."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # torch asks twice: first without `benchmark`, to learn whether it must compile the choices.
        self._fetched: dict[tuple[str, Key], list[float] | None] = {}
        self._settled: dict[tuple[str, Key], list[float]] = {}

    def stored(self, slot: tuple[str, Key]) -> list[float] | None:
        if slot not in self._fetched:
            self._fetched[slot] = self._cache.load(slot[1], _decode_times)
        return self._fetched[slot]

    def settle(
        self, slot: tuple[str, Key], measure: Callable[[list[int]], list[float]], count: int
    ) -> tuple[list[float], bool]:
        """The timings, with those that are lacking measured here, and whether to keep them."""
        if slot in self._settled:
            return self._settled[slot], True
        times, key = self.stored(slot), slot[1]
        to_share = None if times else key
        with benchmark_leases.measuring(
            self._cache, to_share, _decode_times, Stage.CHOOSING
        ) as theirs:
            times = list(times or theirs or [math.inf] * count)
            lacking = [number for number, timing in enumerate(times) if timing == math.inf]
            started, reads, failures = (
                time.monotonic(),
                rank_reads.mark(self._cache),
                out_of_memory.count(),
            )
            fresh = measure(lacking) if lacking else []
            for number, timing in zip(lacking, fresh, strict=True):
                times[number] = timing
            if out_of_memory.count() != failures:
                return times, False
            # A rank that found the timings of a collective would leave the others waiting in it.
            ran_collective = rank_reads.COLLECTIVE in rank_reads.since(self._cache, reads)
            if any(map(math.isfinite, fresh)) and not ran_collective:
                self._cache.save(key, lambda: encode(times), time.monotonic() - started)
        self._settled[slot] = times
        return times, True


def _attach_choices(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    table = _Choices(cache)
    # This maps the key of a template for another device to its key on device 0.
    on_first_device: dict[str, str] = {}

    def load(original: Any, cls: Any, source_code: str, *args: Any, **kwargs: Any) -> Any:
        module = original(cls, source_code, *args, **kwargs)
        extra = args[0] if args else kwargs.get("extra", "")
        if (moved := first_device.kernel(source_code)) != source_code:
            on_first_device[module.key] = codecache.get_hash(moved.strip(), extra)
        return module

    def name_of(choice: Any) -> str:
        start, dash, module_key = str(choice.hash_key()).rpartition("-")
        return start + dash + on_first_device.get(module_key, module_key)

    def lookup(
        original: Any,
        self: Any,
        choices: list[Any],
        op: str,
        inputs: str,
        benchmark: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def identify() -> Iterator[str]:
            hints = [value for value in (*args, *kwargs.values()) if value is not None]
            yield from (op, inputs, repr(hints), self.system["hash"], repr(precision_facts()))
            yield from map(name_of, choices)

        def measure(numbers: list[int]) -> list[float]:
            chosen = [choices[number] for number in numbers]
            return list(map(benchmark(chosen).__getitem__, chosen))

        wanted = codecache.config.autotune_local_cache and not switches.tuning_switched_off()
        key = cache.key("timing", op, identify) if wanted and choices else None
        if key is None:
            return original(self, choices, op, inputs, benchmark, *args, **kwargs)
        known = original.__wrapped__(self, choices, op, inputs, None, *args, **kwargs)
        if len(known) == len(choices):
            cache.touch(key)
            return known
        slot = (codecache.cache_dir(), key)
        if benchmark is None:  # Any choice that must be tried again is compiled then.
            stored = table.stored(slot)
            return dict(zip(choices, stored, strict=True)) if stored else known
        times, is_sound = table.settle(slot, measure, len(choices))
        timings = dict(zip(choices, times, strict=True))
        # torch's own file would hand a failure on to the next job on this disk, and so to a fleet.
        if is_sound and not table.stored(slot):
            original(self, choices, op, inputs, lambda _: timings, *args, **kwargs)
        return timings

    seams.require(codecache, "cache_dir", "config", "get_hash")
    seams.wrap(codecache.PyCodeCache, "load", load)
    seams.wrap(codecache.PersistentCache, "lookup", lookup)
    padding.attach_table(cache, codecache, seams)


LAYER = Layer(
    "timings",
    {
        "torch._inductor.codecache": _attach_choices,
        "torch._inductor.fx_passes.pad_mm": padding.attach_pass,
        "torch._inductor.codegen.triton": fusion_timings.attach,
    },
    needs=("rank_reads",),
)
