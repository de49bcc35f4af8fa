"""The releases of vLLM whose files we know how to carry."""

import sys

from cachekit import SeamMismatch

# No signature tells what a release leaves out of its keys, so another one is not trusted.
_KNOWN = ("0.33",)


def version() -> str:
    return str(sys.modules["vllm"].__version__)


def require_known() -> None:
    if ".".join(version().split(".")[:2]) not in _KNOWN:
        raise SeamMismatch(f"the layer knows vLLM {', '.join(_KNOWN)}, and this is {version()}")
