"""The libraries that AOTInductor builds. They are stored without the weights.

On a hit torch goes through all its steps, and writes the rest of the package as usual. Only the
runs of the compiler are left out: the last of them is answered with the stored library.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Claim, Files, Kind, Layer, Stage
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import builds
from cachekit_plugins.layers.cpp import aoti_weights
from cachekit_plugins.layers.cpp.aoti_weights import WeightsObject

AOTI = Kind(
    "aoti", ("cpu", "torch", "aoti_build", "torch_headers"), Stage.COMPILING, is_explained=False
)
LAYER = Layer("aoti", kinds=[AOTI])
_OBJECTS = 3  # These are the wrapper, the kernels and the weights. Any other is not in the key.
_LITERALS = ("_tensor_constant", "lifted_tensor")


@dataclass
class _Build:
    """One call of AOTInductor's compiler."""

    claim: Claim
    stored: Files | None
    check_patches: Callable[[], None] = lambda: None
    weights: WeightsObject | None = None


_building: ContextVar[_Build | None] = ContextVar("cachekit_aoti", default=None)


@LAYER.wrap("torch._inductor.codecache:AotCodeCompiler.compile")
def _compile(
    cache: Cache,
    original: Any,
    cls: Any,
    graph: Any,
    wrapper_code: str,
    kernel_code: str,
    *args: Any,
    **kw: Any,
) -> Any:
    """Serves the library, or has it built and stored."""

    def identify() -> Iterator[str]:
        yield from (wrapper_code, kernel_code, kw["device_type"])
        yield str(bool(graph.constants.keys() & graph.mutated_buffers))  # They are writable.

    def compile_library() -> Any:
        files = {"additional_files": list(kw["additional_files"])}  # torch adds to this list.
        return original(cls, graph, wrapper_code, kernel_code, *args, **kw | files)

    def restore(files: Files) -> Any:
        with setting(_building, _Build(claim, files)):
            return compile_library()

    claim = cache.claim(AOTI, "AOTInductor", identify, restore, subject=wrapper_code + kernel_code)
    with claim:
        if claim.hit:
            return claim.value
        with (
            builds.of_cpp().watching() as check,
            setting(_building, _Build(claim, None, check) if claim.key else None),
        ):
            return compile_library()


@LAYER.wrap("torch._inductor.codecache:_precompile_header")
def _precompile_header(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Builds no header for a library that is served."""
    build = _building.get()
    return None if build and build.stored else original(*args, **kwargs)


@LAYER.wrap("torch._inductor.cpp_builder:CppBuilder.build")
def _build_file(original: Any, self: Any) -> None:
    """Answers each run of the compiler from the entry, or stores what the linker made."""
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

            def snapshot() -> Files:
                build.check_patches()
                return aoti_weights.without_weights(target, held.weights())

            build.claim.store(snapshot)
    elif self._do_link and build.weights:
        target.parent.mkdir(parents=True, exist_ok=True)
        aoti_weights.write_with_weights(target, build.stored, build.weights.weights())
    elif weights:
        weights.fake()
    else:
        target.touch()


@LAYER.wrap("torch._inductor.graph:GraphLowering.get_attr", requires="getattr_recursive")
def _get_attr(
    graph: ModuleType, original: Any, self: Any, target: str, *args: Any, **kwargs: Any
) -> Any:
    """Keeps weights of up to eight values out of the code, and so out of the store."""
    import torch

    value = self.aot_mode and graph.getattr_recursive(self.module, target)
    is_weight = isinstance(value, torch.Tensor) and not target.startswith(_LITERALS)
    if is_weight and (value.dim() == 0 or self.can_inline_constant(value)):
        return self.add_tensor_constant(value, target)
    return original(self, target, *args, **kwargs)
