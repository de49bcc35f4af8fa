"""The releases of vLLM whose files we know how to carry."""

import sys

from cachekit_plugins.common import releases

# No signature tells what a release leaves out of its keys, so another one is not trusted.
_KNOWN = ("0.33",)


def version() -> str:
    return str(sys.modules["vllm"].__version__)


def require_known() -> None:
    releases.require_known("vLLM", version(), _KNOWN)
