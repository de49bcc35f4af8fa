"""The leases on graphs. Each ends with the compile that took it, and never spans a step."""

from typing import Any

from cachekit import Cache, Layer
from cachekit_plugins.common.torch_names import COMPILE_ENTRIES

LAYER = Layer("leases")


@LAYER.wrap(*COMPILE_ENTRIES)
def _scoped(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Bounds the leases of one compile."""
    with cache.leases.scope():
        return original(*args, **kwargs)
