"""Names the running program, so that all that it used last time is fetched before it asks.

It has two names. Its command line is known as soon as `torch.compile` is called, while Inductor
is still to be imported. Its first frame is known later, and is the same under other arguments.
"""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from cachekit import Cache, Layer, collector
from cachekit.key import digest, digest_facts
from cachekit.seams import Seams
from cachekit_plugins import switches


def is_inductor(backend: object) -> bool:
    return "inductor" in (backend, getattr(backend, "compiler_name", None))


def backend_of(compiler_fn: Any) -> Any:
    """What the user chose, inside Dynamo's wrapper for debugging or DDP's for splitting graphs."""
    splitter = getattr(compiler_fn, "__self__", None)
    compiler_fn = getattr(splitter, "backend_compile_fn", compiler_fn)
    return getattr(compiler_fn, "_torchdynamo_orig_backend", compiler_fn)


def outline(arguments: Mapping[str, Any], *, sizes: bool) -> Iterator[str]:
    """What tells apart the models and inputs that pass through one decorator's wrapper."""
    import torch

    def of_tensor(tensor: Any, with_size: bool) -> str:
        size = tuple(tensor.shape) if with_size and not tensor.is_nested else tensor.dim()
        return f"{size} {tensor.dtype} {tensor.device.type}"

    yield f"grad {torch.is_grad_enabled()}"
    with torch._C.DisableTorchFunction():
        for name, argument in sorted(arguments.items()):
            values = argument.values() if type(argument) is dict else argument
            for value in values if type(argument) in (dict, list, tuple) else [argument]:
                if issubclass(type(value), torch.nn.Module) and "_modules" in vars(value):
                    for module in torch.nn.Module.modules(value):
                        weights = (one for one in module._parameters.values() if one is not None)
                        yield f"{name} {type(module).__qualname__}"
                        yield from (of_tensor(weight, True) for weight in weights)
                elif type(value) is torch.Tensor:
                    yield f"{name} {of_tensor(value, sizes)}"


def _command_line() -> Iterator[str]:
    yield from (os.path.basename(sys.argv[0]), *sys.argv[1:]) if sys.argv else ()


def begin_first_frame(cache: Cache, code: CodeType, arguments: Mapping[str, Any]) -> None:
    identity: Iterable[Any] = itertools.chain(
        [code.co_name, code.co_code], outline(arguments, sizes=True)
    )
    _begin(cache, "first frame", identity)


def _begin(cache: Cache, naming: str, identity: Iterable[str | bytes]) -> None:
    if naming in cache.needs.programs or switches.caches_disabled():
        return
    try:
        machine = digest_facts(cache.plugins.fingerprint("host", None))
        # Ranks on different GPUs use different entries.
        variant = (cache.settings.traces, os.environ.get("LOCAL_RANK", ""))
        name = digest(cache.signer, machine, sys.modules["torch"].__version__, *variant, *identity)
    except Exception:  # noqa: BLE001 - an odd argument; each graph still has its own list
        return
    with cache.contained("", "start a prefetch"):
        cache.prefetch.start_program(naming, name)


def _attach_compile(cache: Cache, eval_frame: ModuleType, seams: Seams) -> None:
    def get_compiler_fn(original: Any, compiler_fn: Any) -> Any:
        if is_inductor(compiler_fn):
            _begin(cache, "command line", _command_line())
        return original(compiler_fn)

    seams.wrap(eval_frame, "get_compiler_fn", get_compiler_fn)


def _attach_frames(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    def compile_frame(
        original: Any,
        code: CodeType,
        globals: Any,
        locals: Any,
        builtins: Any,
        closure: Any,
        compiler_fn: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not is_inductor(backend_of(compiler_fn)):
            return original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)
        begin_first_frame(cache, code, locals)
        with collector.sparing():
            return original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)

    seams.wrap(convert_frame, "_compile", compile_frame)


LAYER = Layer(
    "programs",
    {"torch._dynamo.eval_frame": _attach_compile, "torch._dynamo.convert_frame": _attach_frames},
)
