"""Keeps passwords out of entries and logs."""

import os
from typing import Any

from cachekit import Layer
from cachekit.provisional import messages

LAYER = Layer("privacy")
BLANKED_FIELD = "runnable_graph_str"


@LAYER.wrap("torch._dynamo.debug_utils:generate_env_vars_string")
def _generate_env_vars_string(original: Any, *args: Any, **kwargs: Any) -> str:
    """Hides the Redis password in the script that torch writes to TORCH_TRACE's log."""
    script: str = original(*args, **kwargs)
    url = os.environ.get("TORCHINDUCTOR_REDIS_URL", "")
    # torch swaps these characters on the way, depending on its version.
    for written in {url, url.replace("'", '"'), url.replace("\\", "/")} - {""}:
        script = script.replace(written, messages.redact_url(url))
    return script


@LAYER.wrap("torch._inductor.output_code:CompiledFxGraph.prepare_for_serialization")
def _prepare_for_serialization(original: Any, self: Any) -> None:
    """Leaves that script out of the copy of a graph that is pickled. It holds variables."""
    original(self)
    setattr(self, BLANKED_FIELD, "")
    self.inductor_provenance_stack_traces_str = None  # It quotes the model's source, as JSON.
