"""Reads the arguments with which Dynamo compiles a frame."""

import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

# These are the names that decorators give their functions, which say nothing to a user.
WRAPPERS = ("inner", "wrapper", "wrapped", "decorate_context", "_call_impl", "_wrapped_call_impl")


def name_of_code(code: CodeType) -> str:
    """A function's name as its author knows it, also where Dynamo resumes it after a break."""
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return re.sub(r"torch_dynamo_resume_in_(\w+)_at_(\d+)$", r"\1:\2", name)


def name_of_graph(is_backward: bool) -> str:
    import torch

    codes = getattr(torch._guards.TracingContext.try_get(), "traced_code", None) or ()
    # The compiled function itself; or, if that is a decorator's wrapper, the model that it calls.
    named = [code for code in codes[:1] if code.co_name not in WRAPPERS]
    # The outermost comes last.
    named += [code for code in reversed(codes) if code.co_name == "forward"]
    named += [code for code in codes if code.co_name not in WRAPPERS]
    code = named[0] if named else None
    name = name_of_code(code) if code else "graph"
    return f"{name} (backward)" if is_backward else name


def is_inductor(backend: object) -> bool:
    return "inductor" in (backend, getattr(backend, "compiler_name", None))


def backend_of(compiler_fn: Any) -> Any:
    """What the user chose, inside Dynamo's wrapper for debugging or DDP's for splitting graphs."""
    splitter = getattr(compiler_fn, "__self__", None)
    compiler_fn = getattr(splitter, "backend_compile_fn", compiler_fn)
    return getattr(compiler_fn, "_torchdynamo_orig_backend", compiler_fn)


def summary_of(arguments: Mapping[str, Any]) -> Iterator[str]:
    """What tells apart the models and inputs that pass through one decorator's wrapper."""
    import torch

    def of_tensor(tensor: Any, with_size: bool) -> str:
        if torch.nn.parameter.is_lazy(tensor):
            return "not initialised"
        size = tuple(tensor.shape) if with_size and not tensor.is_nested else tensor.dim()
        return f"{size} {tensor.dtype} {tensor.device.type}"

    yield f"grad {torch.is_grad_enabled()}"
    with torch._C.DisableTorchFunction():
        for name, argument in sorted(arguments.items()):
            values = argument.values() if type(argument) is dict else argument
            for value in values if type(argument) in (dict, list, tuple) else [argument]:
                if issubclass(type(value), torch.nn.Module) and "_modules" in vars(value):
                    for module in torch.nn.Module.modules(value):
                        weights = (
                            weight for weight in module._parameters.values() if weight is not None
                        )
                        yield f"{name} {type(module).__qualname__}"
                        yield from (of_tensor(weight, True) for weight in weights)
                elif type(value) is torch.Tensor:
                    yield f"{name} {of_tensor(value, False)}"
