"""Gets the hashes of torch and Triton sooner. Both stay what they are, bit for bit."""

import hashlib
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Patch, Patches, SeamMismatch, Seams
from cachekit_plugins.common.dynamo_frames import is_inductor
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.layers.speedups import triton_hash

PATCHES = Patches()
# These are in the order in which `import` prefers them.
_SUFFIXES = (
    *importlib.machinery.EXTENSION_SUFFIXES,
    *importlib.machinery.SOURCE_SUFFIXES,
    *importlib.machinery.BYTECODE_SUFFIXES,
)


def _module_file(stem: str, files: Sequence[str] | set[str]) -> str | None:
    return next((stem + suffix for suffix in _SUFFIXES if stem + suffix in files), None)


def hash_modules(folder: str, prefix: str, hasher: Any) -> None:
    """Each module's name and bytes. torch does the same through `pkgutil`, at thrice the cost."""
    with os.scandir(folder) as listing:
        is_folder = {item.name: item.is_dir() for item in listing}
    files = {name for name in is_folder if not is_folder[name]}
    for stem in sorted({name.partition(".")[0] for name in is_folder} - {"", "__init__"}):
        package = os.path.join(folder, stem)
        init = _module_file("__init__", os.listdir(package)) if is_folder.get(stem) else None
        if name := os.path.join(stem, init) if init else _module_file(stem, files):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                hasher.update((prefix + stem).encode())
                hasher.update(file.readall())
        if init:
            hash_modules(package, f"{prefix}{stem}.", hasher)


@PATCHES.wrap("torch._inductor.codecache:build_code_hash")
def _build_code_hash(original: Any, roots: Any, prefix: str, hasher: Any) -> None:
    """Hashes torch's source without `pkgutil`."""
    if roots is None or len(roots) != 1 or not os.path.isdir(roots[0]):
        return original(roots, prefix, hasher)  # type: ignore[no-any-return]
    return hash_modules(roots[0], prefix, hasher)


@PATCHES.wrap("torch._inductor.codecache:FxGraphHashDetails.__init__")
def _init_details(
    cache: Cache, codecache: ModuleType, original: Any, *args: Any, **kwargs: Any
) -> None:
    """Finishes Triton's key, unless torch is not going to ask for it."""
    codecache.torch_key()  # The thread goes on meanwhile.
    if not cache.state(GraphActivity).leaves_triton_out:
        triton_hash.finish()
    original(*args, **kwargs)


def _check_hash(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    sample = os.path.join(sys.modules["torch"].__path__[0], "backends")
    theirs, ours = hashlib.sha256(), hashlib.sha256()
    codecache.build_code_hash([sample], "", theirs)
    hash_modules(sample, "", ours)
    if theirs.digest() != ours.digest():
        raise SeamMismatch("torch hashes its source in another way")


@PATCHES.wrap("torch._dynamo.eval_frame:get_compiler_fn")
def _get_compiler_fn(original: Any, compiler_fn: Any) -> Any:
    """Starts to hash Triton as soon as a compile is announced."""
    if is_inductor(compiler_fn):
        triton_hash.start()
    return original(compiler_fn)


def _attach(cache: Cache, _: ModuleType, seams: Seams) -> None:
    seams.set(cache.state(GraphActivity), "on_compile_expected", triton_hash.start)


PATCHES += [Patch("triton.runtime.cache:open", "Hands Triton the hash of its library.")]
_SET_UP = {"torch._inductor.codecache": _check_hash, "torch._dynamo.eval_frame": _attach}
LAYER = Layer("hashing", _SET_UP, patches=PATCHES)
