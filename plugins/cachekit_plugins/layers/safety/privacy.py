"""Keeps passwords out of entries and logs."""

import os
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams
from cachekit.provisional import redact_url

BLANKED_FIELD = "runnable_graph_str"


def _attach_repro_scripts(cache: Cache, debug_utils: ModuleType, seams: Seams) -> None:
    # torch copies its environment variables into a script that goes to TORCH_TRACE's log.
    def generate_env_vars_string(original: Any, *args: Any, **kwargs: Any) -> str:
        script: str = original(*args, **kwargs)
        url = os.environ.get("TORCHINDUCTOR_REDIS_URL", "")
        # torch swaps these characters on the way, depending on its version.
        for written in {url, url.replace("'", '"'), url.replace("\\", "/")} - {""}:
            script = script.replace(written, redact_url(url))
        return script

    seams.wrap(debug_utils, "generate_env_vars_string", generate_env_vars_string)


def _attach_graphs(cache: Cache, output_code: ModuleType, seams: Seams) -> None:
    # The same script is kept in every graph. It is only ever logged, and may hold any variable
    # with TORCH or TRITON in its name. torch calls this on the copy that it is about to pickle.
    def prepare_for_serialization(original: Any, self: Any) -> None:
        original(self)
        setattr(self, BLANKED_FIELD, "")

    seams.wrap(output_code.CompiledFxGraph, "prepare_for_serialization", prepare_for_serialization)


LAYER = Layer(
    "privacy",
    {
        "torch._dynamo.debug_utils": _attach_repro_scripts,
        "torch._inductor.output_code": _attach_graphs,
    },
)
