"""What Inductor learns by benchmarking: GEMM and template timings, padding, and fusions.

A measurement that failed is never taken from another machine.
"""

import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit.entry import Files
from cachekit.key import Key
from cachekit.lease import Stage
from cachekit.seams import Seams
from cachekit_plugins import switches
from cachekit_plugins.fingerprints.ambient import precision_facts
from cachekit_plugins.layers import first_device, leases, out_of_memory, rank_reads

_FILE = "value.json"
_deciding: ContextVar[bool] = ContextVar("cachekit_deciding", default=False)


def encode(value: object) -> Files:
    return {_FILE: json.dumps(value).encode()}


def decode(files: Files) -> Any:
    return json.loads(files[_FILE])


def _decode_times(files: Files) -> list[float]:
    return [float(one) if math.isfinite(one) else math.inf for one in decode(files)]


def _is_measured(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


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
        with leases.measuring(self._cache, to_share, _decode_times, Stage.CHOOSING) as theirs:
            times = list(times or theirs or [math.inf] * count)
            lacking = [number for number, one in enumerate(times) if one == math.inf]
            started, reads, failures = time.monotonic(), rank_reads.mark(), out_of_memory.count()
            fresh = measure(lacking) if lacking else []
            for number, one in zip(lacking, fresh, strict=True):
                times[number] = one
            if out_of_memory.count() != failures:
                return times, False
            # A rank that found the timings of a collective would leave the others waiting in it.
            if any(map(math.isfinite, fresh)) and rank_reads.COLLECTIVE not in rank_reads.since(
                reads
            ):
                self._cache.save(key, lambda: encode(times), time.monotonic() - started)
        self._settled[slot] = times
        return times, True


def _attach_choices(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    table = _Choices(cache)
    on_first_device: dict[str, str] = {}  # The keys of templates that were written for another.

    def load(original: Any, cls: Any, source_code: str, *args: Any, **kwargs: Any) -> Any:
        module = original(cls, source_code, *args, **kwargs)
        extra = args[0] if args else kwargs.get("extra")
        if extra and (moved := first_device.kernel(source_code)) != source_code:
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
        known = original(self, choices, op, inputs, None, *args, **kwargs)
        if len(known) == len(choices):
            cache.keep(key)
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

    def decision_key(local: Any, names: tuple[str, ...]) -> Key | None:
        if switches.tuning_switched_off():
            return None
        return cache.key("decision", str(names[0]), lambda: (local.system["hash"], repr(names)))

    def lookup_decision(original: Any, self: Any, *keys: str) -> Any:
        value = original(self, *keys)
        if value is None and keys and (key := decision_key(self, keys)):
            value = cache.load(key, decode)
            if value is None and _deciding.get():
                value = leases.take_turn(cache, key, decode, Stage.CHOOSING)
            return value if _is_measured(value) else None
        return value

    def set_decision(original: Any, self: Any, *keys: str, **kwargs: Any) -> None:
        original(self, *keys, **kwargs)
        if _is_measured(kwargs["value"]) and (key := decision_key(self, keys)):
            cache.save(key, lambda: encode(kwargs["value"]), 0.0)

    seams.require(codecache, "cache_dir", "config", "get_hash")
    seams.wrap(codecache.PyCodeCache, "load", load)
    seams.wrap(codecache.PersistentCache, "lookup", lookup)
    seams.wrap(codecache.LocalCache, "lookup", lookup_decision)
    seams.wrap(codecache.LocalCache, "set_value", set_decision)


def _attach_padding(cache: Cache, pad_mm: ModuleType, seams: Seams) -> None:
    def should_pad(original: Any, *args: Any, **kwargs: Any) -> Any:
        reset = _deciding.set(True)
        try:
            with cache.leases.scope():
                return original(*args, **kwargs)
        finally:
            _deciding.reset(reset)

    seams.wrap(pad_mm, "_should_pad", should_pad)


def _attach_fusions(cache: Cache, codegen: ModuleType, seams: Seams) -> None:
    def benchmark_codegened_module(
        original: Any, self: Any, mod: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def identify() -> Iterator[str]:
            yield first_device.benchmark_module(Path(mod.__file__).read_text())
            yield str(args[0] if args else kwargs.get("n_spills_threshold"))

        def restore(files: Files) -> tuple[float, str]:
            return float(decode(files)), mod.__file__

        # Such a caller wants the kernel's winner too, which only a real run leaves behind.
        must_run = kwargs.get("skip_perf_cache") or args[2:] or switches.tuning_switched_off()
        key = None if must_run else cache.key("timing", "fusion", identify)
        if key is None or os.path.exists(Path(mod.__file__).with_suffix(".kernel_perf")):
            return original(self, mod, *args, **kwargs)
        if stored := cache.load(key, restore):
            return stored
        with leases.measuring(cache, key, restore, Stage.CHOOSING) as theirs:
            if theirs:
                return theirs
            started, failures = time.monotonic(), out_of_memory.count()
            milliseconds, path = original(self, mod, *args, **kwargs)
            if out_of_memory.count() != failures:
                Path(path).with_suffix(".kernel_perf").unlink(missing_ok=True)
            elif math.isfinite(milliseconds):
                cache.save(key, lambda: encode(milliseconds), time.monotonic() - started)
        return milliseconds, path

    seams.wrap(codegen.TritonScheduling, "benchmark_codegened_module", benchmark_codegened_module)


LAYER = Layer(
    "timings",
    {
        "torch._inductor.codecache": _attach_choices,
        "torch._inductor.fx_passes.pad_mm": _attach_padding,
        "torch._inductor.codegen.triton": _attach_fusions,
    },
)
