"""Whether the installed vLLM keys, saves and loads its files as the layer expects.

No signature tells that, and a version number would turn off a release that has changed none of it.
So the source of each function that the layer relies on must be one that has been reviewed.
"""

import functools
import inspect
import re
import sys
from pathlib import Path

from cachekit import SeamMismatch, digest

RELEASES = "0.33 to 0.36"
_REVIEWED = {
    "compilation/decorators.py:_support_torch_compile": "17d7efbe 14e7873b e2268cd9 9294ce8d",
    "compilation/decorators.py:_try_load_aot_compiled_fn": "8f461b44 16a72c66",
    "compilation/decorators.py:_model_hash_key": "92a57338",
    "compilation/wrapper.py:aot_compile": "0705b295",
    "compilation/caching.py:aot_compile_hash_factors": "c0244c7c 770c949c",
    "compilation/backends.py:load": "f0d0c38e",
    "model_executor/models/registry.py:inspect_model_cls": "d48156bd",
    "model_executor/models/registry.py:_load_modelinfo_from_cache": "76a180a4",
    "model_executor/models/registry.py:_save_modelinfo_to_cache": "fd6e23f8 219d5b8f",
}


def version() -> str:
    return str(sys.modules["vllm"].__version__)


def digest_of(package: Path, function: str) -> str:
    file, _, name = function.partition(":")
    source = (package / file).read_text(encoding="utf-8") if (package / file).exists() else ""
    found = re.search(rf"^ *def {name}\(", source, re.MULTILINE)
    lines = source[found.start() :].splitlines(keepends=True) if found else []
    return digest(*inspect.getblock(lines))[:8]


@functools.cache
def require_known() -> None:
    package = Path(sys.modules["vllm"].__path__[0])
    for function, reviewed in _REVIEWED.items():
        if digest_of(package, function) not in reviewed.split():
            raise SeamMismatch(
                f"the layer knows vLLM {RELEASES}, and {version()} has changed {function}"
            )
