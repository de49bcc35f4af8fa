"""The libraries that AOTInductor builds. They are stored without the weights.

On a hit torch goes through all its steps, and writes the rest of the package as usual. Only the
runs of the compiler are left out: the last of them is answered with the stored library.
"""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Miss, Seams, Stage, provisional
from cachekit.provisional import describe
from cachekit_plugins.common import switches
from cachekit_plugins.fingerprints import builds
from cachekit_plugins.layers.cpp import aoti_weights
from cachekit_plugins.layers.cpp.aoti_weights import WeightsObject

_OBJECTS = 3  # These are the wrapper, the kernels and the weights. Any other is not in the key.
_LITERALS = ("_tensor_constant", "lifted_tensor")


@dataclass
class _Build:
    """One call of AOTInductor's compiler."""

    key: Key
    stored: Files | None
    check_patches: Callable[[], None] = lambda: None
    weights: WeightsObject | None = None
    started: float = field(default_factory=time.monotonic)


_building: ContextVar[_Build | None] = ContextVar("cachekit_aoti", default=None)


def _run(build: _Build, compile_library: Callable[[], Any]) -> Any:
    reset = _building.set(build)
    try:
        return compile_library()
    finally:
        _building.reset(reset)


def _attach_compiler(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def compile_(
        original: Any,
        cls: Any,
        graph: Any,
        wrapper_code: str,
        kernel_code: str,
        *args: Any,
        **kw: Any,
    ) -> Any:
        def identify() -> Iterator[str]:
            yield from (wrapper_code, kernel_code, kw["device_type"])
            yield str(bool(graph.constants.keys() & graph.mutated_buffers))  # They are writable.

        def compile_library() -> Any:
            files = {"additional_files": list(kw["additional_files"])}  # torch adds to this list.
            return original(cls, graph, wrapper_code, kernel_code, *args, **kw | files)

        source, is_off = wrapper_code + kernel_code, switches.caches_disabled()
        key = None if is_off else cache.key("aoti", "AOTInductor", identify, source)
        if key is None:
            return compile_library()
        with cache.leases.scope():
            with cache.lookup("aoti") as lookup:
                if lookup.find(key) is None and lookup.reason is Miss.ABSENT:
                    cache.leases.wait_or_acquire(
                        key, lambda: lookup.find(key), stage=Stage.COMPILING, holders=2
                    )
                try:
                    if lookup.entry:
                        return _run(_Build(key, lookup.entry.files), compile_library)
                except Exception as error:  # noqa: BLE001 - the library is built instead
                    lookup.reject(Miss.UNLOADABLE, describe(error))
            provisional.require_warm(cache, key)
            with builds.of_cpp().watching() as check:
                return _run(_Build(key, None, check), compile_library)

    def precompile_header(original: Any, *args: Any, **kwargs: Any) -> Any:
        build = _building.get()
        return None if build and build.stored else original(*args, **kwargs)

    seams.wrap(codecache.AotCodeCompiler, "compile", compile_)
    seams.wrap(codecache, "_precompile_header", precompile_header)


def _attach_builder(cache: Cache, cpp_builder: ModuleType, seams: Seams) -> None:
    def build_file(original: Any, self: Any) -> None:
        build = _building.get()
        if build is None or not self._aot_mode:
            original(self)
            return
        sources, target = self._sources_args, Path(self.get_target_file_path())
        weights = WeightsObject(Path(sources), target) if sources.endswith(".S") else None
        build.weights = weights or build.weights
        if build.stored is None:
            original(self)
            if weights:
                weights.note_the_gap()
            if self._do_link and (held := build.weights) and len(sources.split()) == _OBJECTS:
                seconds = time.monotonic() - build.started

                def snapshot() -> Files:
                    build.check_patches()
                    return aoti_weights.without_weights(target, held.weights())

                cache.save(build.key, snapshot, seconds)
        elif self._do_link and build.weights:
            target.parent.mkdir(parents=True, exist_ok=True)
            aoti_weights.write_with_weights(target, build.stored, build.weights.weights())
        elif weights:
            weights.fake()
        else:
            target.touch()

    seams.wrap(cpp_builder.CppBuilder, "build", build_file)


def _attach_lowering(cache: Cache, graph: ModuleType, seams: Seams) -> None:
    # torch would write a weight of up to eight values into the code, and so into the store.
    def get_attr(original: Any, self: Any, target: str, *args: Any, **kwargs: Any) -> Any:
        import torch

        value = self.aot_mode and graph.getattr_recursive(self.module, target)
        is_weight = isinstance(value, torch.Tensor) and not target.startswith(_LITERALS)
        if is_weight and (value.dim() == 0 or self.can_inline_constant(value)):
            return self.add_tensor_constant(value, target)
        return original(self, target, *args, **kwargs)

    seams.require(graph, "getattr_recursive")
    seams.wrap(graph.GraphLowering, "get_attr", get_attr)


LAYER = Layer(
    "aoti",
    {
        "torch._inductor.codecache": _attach_compiler,
        "torch._inductor.cpp_builder": _attach_builder,
        "torch._inductor.graph": _attach_lowering,
    },
)
