"""Models of vLLM's Transformers backend, which serves Llama and many others from 0.35 on.

vLLM traces these at every start, since torch cannot pickle the decorators around their `forward`.
Here they are compiled ahead of time as vLLM's own models are, and a reader brings its own closure.
"""

import contextlib
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from cachekit import Patches
from cachekit_plugins.common import switches
from cachekit_plugins.common.context import setting

PATCHES, IN_TORCH = Patches(), Patches()
_MARK = "_cachekit_stock_init"
_COMPILED = "torch._dynamo.aot_compile:AOTCompiledFunction"
_closure: ContextVar[dict[str, Any] | None] = ContextVar("cachekit_vllm_closure", default=None)


@PATCHES.wrap("vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper.__init__")
def _init(original: Any, self: Any, compile_prefix: str = "", is_encoder: bool = False) -> None:
    """Has a decoder of the Transformers backend compiled ahead of time."""
    modeling = sys.modules.get("transformers.modeling_utils")
    is_a_decoder = modeling and isinstance(self, modeling.PreTrainedModel) and not is_encoder
    can_be_saved = not (
        sys.modules["vllm.envs"].VLLM_DISABLE_COMPILE_CACHE or switches.caches_disabled()
    )
    if is_a_decoder and can_be_saved and not self._allow_aot_compile:
        self._allow_aot_compile, vars(self)[_MARK] = True, original
    original(self, compile_prefix, is_encoder)


def is_ours(model: Any) -> bool:
    """Whether it is compiled ahead of time only for the cache's sake."""
    return _MARK in vars(model)


def compile_as_stock(model: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
    """Compile it as vLLM would have, by a run on the dummy inputs that it is profiled with."""
    model._allow_aot_compile = False
    with sys.modules["vllm.config"].set_current_vllm_config(model.vllm_config):
        vars(model).pop(_MARK)(model, model._compile_prefix, False)
    wrapper = sys.modules["vllm.compilation.wrapper"].TorchCompileWithNoGuardsWrapper
    wrapper.__call__(model, *args, **kwargs)
    return wrapper.__call__  # type: ignore[no-any-return]


def without_its_closure(model: Any) -> contextlib.AbstractContextManager[Any]:
    """In this block, a file only names the functions that the model's `forward` closes over."""
    forward = model.forward.__func__ if is_ours(model) else None
    cells = enumerate((forward and forward.__closure__) or ())
    held = {f"cell {number}": cell.cell_contents for number, cell in cells}
    return setting(_closure, {k: v for k, v in held.items() if type(v) is types.FunctionType})


@IN_TORCH.wrap(f"{_COMPILED}.serialize")
def _serialize(original: Any, cls: Any, fn: Any, external_data: Any = None) -> Any:
    """Leaves those functions out."""
    return original(cls, fn, external_data or _closure.get())


@IN_TORCH.wrap(f"{_COMPILED}.deserialize")
def _deserialize(
    original: Any, cls: Any, data: bytes, f_globals: Any = None, external_closure_data: Any = None
) -> Any:
    """Puts the reader's own in their place."""
    return original(cls, data, f_globals, external_closure_data or _closure.get())
