"""Models of vLLM's Transformers backend, which serves Llama and many others from 0.35 on.

vLLM traces these at every start, since torch cannot pickle the decorators around their `forward`.
Here they are compiled ahead of time as vLLM's own models are, and a reader brings its own closure.
"""

import sys
from collections.abc import Callable
from typing import Any

from cachekit import Patches
from cachekit_plugins.common import switches

PATCHES = Patches()
_MARK = "_cachekit_stock_init"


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
