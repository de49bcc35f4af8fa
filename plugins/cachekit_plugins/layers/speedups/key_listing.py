"""Has torch list the parts of a graph's key only when a log will show them.

The listing hashes each of a thousand settings again, and is over half of a small graph's entry.
"""

import logging
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams

_DEBUG_LOGS = ("torch._inductor.codecache", "torch._functorch._aot_autograd.autograd_cache")


def _is_logged() -> bool:
    # Without TORCH_TRACE, torch still installs a handler, which has no folder to write to.
    tracers = logging.getLogger("torch.__trace").handlers
    return any(getattr(handler, "root_dir", True) for handler in tracers) or any(
        logging.getLogger(name).isEnabledFor(logging.DEBUG) for name in _DEBUG_LOGS
    )


def _attach(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def debug_lines(original: Any, self: Any, inp: Any) -> Any:
        return original(self, inp) if _is_logged() else []

    seams.wrap(codecache.FxGraphCachePickler, "debug_lines", debug_lines)


LAYER = Layer("key_listing", {"torch._inductor.codecache": _attach})
