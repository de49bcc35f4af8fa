"""Triton's own cache folders, one entry for all stages of a compile: any kernel, any backend."""

import copy
import functools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from cachekit import Cache, Claim, Event, Kind, Layer, Miss, digest_facts
from cachekit.provisional import local_folder
from cachekit_plugins.common import folders, switches
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import builds, kernels
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

TRITON = Kind("triton", ("triton_patches",), is_explained=False, is_for_gpu=True)
LAYER = Layer("triton_files", kinds=[TRITON], needs=("workers", "folder_trust"))
_GROUP = "__grp__"  # The file that lists the others of one compile has this before its name.


@dataclass
class _Compile:
    """One call of Triton's `compile`."""

    check_patches: Callable[[], None]
    unaccounted: str = ""  # This says what the kernel reaches that cannot be accounted for.


_current: ContextVar[_Compile | None] = ContextVar("cachekit_triton_kernel", default=None)


def _claim(cache: Cache, folder: str, filename: str) -> Claim:
    key, name = os.path.basename(folder), filename.removesuffix(".json")
    restore = functools.partial(folders.write_kernel_group, folder, cache.signer)
    return cache.claim(TRITON, name, lambda: (key, filename), restore, subject=key)


def serves(manager: Any) -> bool:
    """Whether this is Triton's ordinary cache, and the user has not redirected it."""
    cache_root = sys.modules["triton.knobs"].cache.dir
    ordinary = manager.cache_dir == os.path.join(cache_root, manager.key)
    return ordinary and not switches.triton_redirected()


@LAYER.wrap("triton.runtime.cache:FileCacheManager.__init__")
def _init(original: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> None:
    """Moves Triton's folder out of a home that cannot be written."""
    try:
        original(self, key, *args, **kwargs)
    except OSError:
        if "TRITON_CACHE_DIR" in os.environ:
            raise
        # The home cannot be written. Inductor moves Triton here too, but only when it compiles.
        inductor = os.path.dirname(local_folder())
        os.environ["TRITON_CACHE_DIR"] = os.path.join(inductor, "triton", "0")
        original(self, key, *args, **kwargs)


@LAYER.wrap("triton.runtime.cache:FileCacheManager.get_group")
def _get_group(cache: Cache, original: Any, self: Any, filename: str) -> Any:
    """Serves the files of a kernel that this disk lacks."""
    group, current = original(self, filename), _current.get()
    name = filename.removesuffix(".json")
    if current and current.unaccounted:
        if not group:
            reason = Miss.UNACCOUNTED_CODE.value
            cache.emit(Event("miss", "triton", "", name, reason, current.unaccounted))
        return group
    if not serves(self):
        return group
    claim = _claim(cache, self.cache_dir, filename)
    if group and filename in group and claim.touch():
        return group
    # Only inside `compile` is a miss followed by work.
    if claim.begin() if current else claim.load():
        return claim.value
    if current:
        self.cachekit_claim = claim
    return None


@LAYER.wrap(
    "torch._inductor.triton_bundler:TritonBundler.read_and_emit",
    requires="triton_cache_dir TritonBundler._REPLACE_BYTES",
)
def _read_and_emit(cache: Cache, bundler: ModuleType, original: Any, bundle: Any) -> Any:
    """Writes a graph's binaries over revoked ones, since torch keeps any folder that is there."""
    folder_of = {
        os.path.join(bundler.triton_cache_dir(kernel.device), kernel.kernel_hash): kernel
        for kernel in bundle.kernel_artifacts
    }
    kept = list(filter(os.path.isdir, folder_of))
    result = original(bundle)
    with builds.remembered(), cache.suppress_errors("triton", "replace a revoked binary"):
        for folder in kept:
            files = {file.filename: file.payload for file in folder_of[folder].artifacts}
            groups = [name.removeprefix(_GROUP) for name in files if name.startswith(_GROUP)]
            if any(_claim(cache, folder, name).revocation for name in groups):
                for name in groups:
                    files[_GROUP + name] = files[_GROUP + name].replace(
                        bundler.TritonBundler._REPLACE_BYTES, os.fsencode(folder)
                    )
                folders.write_kernel_files(folder, cache.signer, files)
    return result


@LAYER.wrap("triton.runtime.cache:FileCacheManager.put_group")
def _put_group(cache: Cache, original: Any, self: Any, filename: str, group: dict[str, str]) -> Any:
    """Stores the files of a kernel that has been compiled."""
    claim: Claim | None = vars(self).pop("cachekit_claim", None)
    try:
        if current := _current.get():
            current.check_patches()
    except Unaccounted as error:
        # With no list of its files, the next process builds it too, and sees that code run.
        name, reason = filename.removesuffix(".json"), Miss.UNACCOUNTED_CODE.value
        cache.emit(Event("skip", "triton", "", name, reason, str(error)))
        return None
    result = original(self, filename, group)
    if claim:
        claim.store(lambda: folders.read_files(group))
    return result


@LAYER.wrap("triton.runtime.cache:get_cache_key")
def _get_cache_key(original: Any, src: Any, *args: Any, **kwargs: Any) -> str:
    """Adds what a kernel reaches to Triton's own key, so that this disk obeys it too."""
    facts = dict(builds.of_triton().facts)
    try:
        if reached := kernels.reached_by(src):
            facts["reached"] = reached
    except Unaccounted as error:
        if current := _current.get():
            current.unaccounted = str(error)
    key = str(original(src, *args, **kwargs))
    return f"{key}-{digest_facts(facts)}" if facts else key


@LAYER.wrap("triton.compiler.compiler:compile")
def _compile(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Watches the foreign code that a compile runs, and bounds its lease."""
    with (
        builds.remembered(),
        builds.of_triton().watching() as check,
        setting(_current, _Compile(check)),
        cache.leases.scope(),
    ):
        return original(*args, **kwargs)


@LAYER.wrap(
    "triton.backends.amd.compiler:HIPOptions.hash",
    when=lambda _, compiler: not hasattr(compiler, "file_hash"),  # Triton 3.9 has the fix.
    upstream="https://github.com/triton-lang/triton/pull/11884",
)
def _options_hash(original: Any, self: Any) -> Any:
    """Hashes libraries by content, since their paths differ between environments."""
    by_content = copy.copy(self)
    libraries = tuple(
        (name, file_digest(path) if os.path.isfile(path) else path)
        for name, path in self.extern_libs
    )
    object.__setattr__(by_content, "extern_libs", libraries)
    return original(by_content)
