"""Triton's own cache folders, one entry for all stages of a compile: any kernel, any backend."""

import copy
import functools
import os
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Key, Layer, Miss, Seams, digest_facts, provisional
from cachekit.provisional import local_folder
from cachekit_plugins.common import folders, scopes, switches
from cachekit_plugins.fingerprints import builds, kernels
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

# This is False outside our wrapper of Triton's `compile`, where no scope would end a lease.
_compiling: ContextVar[bool] = ContextVar("cachekit_triton_compile", default=False)


@dataclass
class _Compile:
    """One call of Triton's `compile`."""

    check_patches: Callable[[], None]
    unaccounted: str = ""  # This says what the kernel reaches that cannot be accounted for.


_current: ContextVar[_Compile | None] = ContextVar("cachekit_triton_kernel", default=None)


def serves(manager: Any) -> bool:
    """Whether this is Triton's ordinary cache, and the user has not redirected or disabled it."""
    cache_root = sys.modules["triton.knobs"].cache.dir
    ordinary = manager.cache_dir == os.path.join(cache_root, manager.key)
    return ordinary and not switches.triton_redirected() and not switches.caches_disabled()


def _attach(cache: Cache, triton_cache: ModuleType, seams: Seams) -> None:
    # If a setting that this reads is gone, the layer fails here, once.
    switches.triton_redirected()
    last_one_missed = False

    def key_for(manager: Any, filename: str) -> Key | None:
        name = filename.removesuffix(".json")
        return cache.key("triton", name, lambda: (manager.key, filename), manager.key)

    def init(original: Any, self: Any, key: str, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, key, *args, **kwargs)
        except OSError:
            if "TRITON_CACHE_DIR" in os.environ:
                raise
            # The home cannot be written. Inductor moves Triton here too, but only when it compiles.
            inductor = os.path.dirname(local_folder())
            os.environ["TRITON_CACHE_DIR"] = os.path.join(inductor, "triton", "0")
            original(self, key, *args, **kwargs)

    def get_group(original: Any, self: Any, filename: str) -> Any:
        nonlocal last_one_missed
        group = original(self, filename)
        if (current := _current.get()) and current.unaccounted:
            if not group:
                name, reason = filename.removesuffix(".json"), Miss.UNACCOUNTED_CODE.value
                cache.emit(Event("miss", "triton", "", name, reason, current.unaccounted))
            return group
        key = key_for(self, filename) if serves(self) else None
        if key is None:
            return group
        if group and filename in group:
            cache.touch(key)
            return group
        restore = functools.partial(folders.write_kernel_group, self.cache_dir, cache.signer)
        if _compiling.get():
            fetched = provisional.load_binary(cache, key, restore, expect_miss=last_one_missed)
            if not fetched:
                provisional.require_warm(cache, key)
        else:
            fetched = cache.load(key, restore)
        last_one_missed = not fetched
        self.cachekit_miss = None if fetched else (key, time.monotonic())
        return fetched or group

    def put_group(original: Any, self: Any, filename: str, group: dict[str, str]) -> Any:
        miss = vars(self).pop("cachekit_miss", None)
        try:
            if current := _current.get():
                current.check_patches()
        except Unaccounted as error:
            # With no list of its files, the next process builds it too, and sees that code run.
            name, reason = filename.removesuffix(".json"), Miss.UNACCOUNTED_CODE.value
            cache.emit(Event("skip", "triton", "", name, reason, str(error)))
            return None
        result = original(self, filename, group)
        if miss:
            key, started = miss
            cache.save(key, lambda: folders.read_files(group), time.monotonic() - started)
        return result

    # With these in Triton's own key, its folders on this disk obey them too.
    def get_cache_key(original: Any, src: Any, *args: Any, **kwargs: Any) -> str:
        facts = dict(builds.of_triton().facts)
        try:
            if reached := kernels.reached_by(src):
                facts["reached"] = reached
        except Unaccounted as error:
            if current := _current.get():
                current.unaccounted = str(error)
        key = str(original(src, *args, **kwargs))
        return f"{key}-{digest_facts(facts)}" if facts else key

    seams.wrap(triton_cache, "get_cache_key", get_cache_key)
    seams.wrap(triton_cache.FileCacheManager, "__init__", init)
    seams.wrap(triton_cache.FileCacheManager, "get_group", get_group)
    seams.wrap(triton_cache.FileCacheManager, "put_group", put_group)


def _attach_compiler(cache: Cache, compiler: ModuleType, seams: Seams) -> None:
    def compile_(original: Any, *args: Any, **kwargs: Any) -> Any:
        with builds.remembered(), builds.of_triton().watching() as check:
            reset = _current.set(_Compile(check))
            try:
                with scopes.flagged(cache, _compiling):
                    return original(*args, **kwargs)
            finally:
                _current.reset(reset)

    seams.wrap(compiler, "compile", compile_)


def _attach_amd(cache: Cache, compiler: ModuleType, seams: Seams) -> None:
    if hasattr(compiler, "file_hash"):  # From Triton 3.9 on, it hashes the contents itself.
        return

    def options_hash(original: Any, self: Any) -> Any:
        # Triton hashes the libraries' paths, which differ between virtual environments.
        by_content = copy.copy(self)
        libraries = tuple(
            (name, file_digest(path) if os.path.isfile(path) else path)
            for name, path in self.extern_libs
        )
        object.__setattr__(by_content, "extern_libs", libraries)
        return original(by_content)

    seams.wrap(compiler.HIPOptions, "hash", options_hash)


LAYER = Layer(
    "triton_files",
    {
        "triton.runtime.cache": _attach,
        "triton.compiler.compiler": _attach_compiler,
        "triton.backends.amd.compiler": _attach_amd,
    },
    needs=("workers", "folder_trust"),
)
