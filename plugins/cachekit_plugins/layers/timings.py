"""What Inductor learns by benchmarking: GEMM and template timings, padding, `MultiKernel` picks."""

import json
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit.entry import Files
from cachekit.key import Key
from cachekit.seams import Seams
from cachekit_plugins import switches
from cachekit_plugins.fingerprints.ambient import precision_facts
from cachekit_plugins.layers import rank_reads

_FILE = "value.json"


def _encode(value: object) -> Files:
    return {_FILE: json.dumps(value).encode()}


def _decode(files: Files) -> Any:
    return json.loads(files[_FILE])


def _attach_timings(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    # torch asks twice: first without `benchmark`, to learn whether it must compile the choices.
    answers: dict[tuple[str, Key], list[float] | None] = {}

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
            yield from (choice.hash_key() for choice in choices)

        wanted = codecache.config.autotune_local_cache and not switches.tuning_switched_off()
        key = cache.key("timing", op, identify) if wanted and choices else None
        if key is None:
            return original(self, choices, op, inputs, benchmark, *args, **kwargs)
        known = original(self, choices, op, inputs, None, *args, **kwargs)
        if len(known) == len(choices):
            cache.keep(key)
            return known
        slot = (codecache.cache_dir(), key)
        if slot not in answers:
            answers[slot] = cache.load(key, lambda files: [float(t) for t in _decode(files)])
        if stored := answers[slot]:
            return dict(zip(choices, stored, strict=True))
        started, reads = time.monotonic(), rank_reads.mark()
        timings = original(self, choices, op, inputs, benchmark, *args, **kwargs)
        # A rank that found the timings of a collective would leave the others waiting in it.
        if benchmark is not None and rank_reads.COLLECTIVE not in rank_reads.since(reads):
            seconds = time.monotonic() - started
            cache.save(key, lambda: _encode([timings[choice] for choice in choices]), seconds)
        return timings

    def decision_key(table: Any, names: tuple[str, ...]) -> Key | None:
        if switches.tuning_switched_off():
            return None
        return cache.key("decision", str(names[0]), lambda: (table.system["hash"], repr(names)))

    def lookup_decision(original: Any, self: Any, *keys: str) -> Any:
        value = original(self, *keys)
        key = decision_key(self, keys) if value is None and keys else None
        return cache.load(key, _decode) if key else value

    def set_decision(original: Any, self: Any, *keys: str, **kwargs: Any) -> None:
        original(self, *keys, **kwargs)
        if key := decision_key(self, keys):
            cache.save(key, lambda: _encode(kwargs["value"]), 0.0)

    seams.require(codecache, "cache_dir", "config")
    seams.wrap(codecache.PersistentCache, "lookup", lookup)
    seams.wrap(codecache.LocalCache, "lookup", lookup_decision)
    seams.wrap(codecache.LocalCache, "set_value", set_decision)


def _attach_multi_kernel(cache: Cache, multi_kernel: ModuleType, seams: Seams) -> None:
    def key_for(call: Any) -> Key | None:
        if switches.tuning_switched_off():
            return None
        name = call.multi_kernel_name
        return cache.key("multi_kernel", name, lambda: [call.cache_file_path().name])

    def load_cache(original: Any, self: Any) -> None:
        original(self)
        # Kept for the first launch, which may be on a thread with other settings.
        key = self.cachekit_key = key_for(self)
        if key and self.picked_kernel is not None:
            cache.keep(key)
        elif key:
            choices = range(len(self.kernels))
            self.picked_kernel = cache.load(key, lambda files: choices.index(_decode(files)))

    def store_cache(original: Any, self: Any) -> None:
        original(self)
        if key := getattr(self, "cachekit_key", None):
            cache.save(key, lambda: _encode(self.picked_kernel), 0.0)

    seams.require(multi_kernel.MultiKernelCall, "cache_file_path", "kernels")
    seams.wrap(multi_kernel.MultiKernelCall, "load_cache", load_cache)
    seams.wrap(multi_kernel.MultiKernelCall, "store_cache", store_cache)


GEMM = Layer("timings", {"torch._inductor.codecache": _attach_timings})
MULTI_KERNEL = Layer("multi_kernel", {"torch._inductor.codegen.multi_kernel": _attach_multi_kernel})
