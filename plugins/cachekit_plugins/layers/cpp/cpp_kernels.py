"""Built C++ kernels.

The answer comes before torch's `load_async`, which probes the CPU, asks the compiler for its
version and builds a precompiled header before it so much as looks for the binary.
"""

import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Miss, Seams, digest_facts, provisional
from cachekit_plugins.common import folders, switches
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.fingerprints import builds, compilers
from cachekit_plugins.fingerprints.by_kind import cpp_compiler
from cachekit_plugins.layers.cpp import build_times, vector_isa
from cachekit_plugins.layers.cpp.build_queue import BuildQueue

_BINARY, _HEADER_TIME = "kernel.so", "header.seconds"
Checks = list[Callable[[], None]]
_LOADERS = ("CppCodeCache", "CppPythonBindingsCodeCache", "CppWrapperCodeCache")


def _load_binary(cache: Cache, loader: Any, key: Key, files: Files) -> Any:
    from torch._inductor.codecache import get_path

    name = f"c{key.digest}"
    path = get_path(name, "so")[2]
    folders.write_file(path, files[_BINARY])
    library = loader._load_library(path, name)
    provisional.credit_once(cache, "precompiled header", float(files.get(_HEADER_TIME, 0)))
    return library


def _load(cache: Cache, loader: Any, keys: list[Key]) -> Any:
    with cache.lookup("cpp") as lookup:
        for key in keys:
            if found := lookup.find(key):
                try:
                    return _load_binary(cache, loader, key, found.files)
                except Exception as error:  # noqa: BLE001 - the kernel is built instead
                    lookup.reject(Miss.UNLOADABLE, provisional.describe(error))
    return None


def _store(cache: Cache, key: Key, library: Any, side_by_side: int, checks: Checks) -> None:
    path = str(library.__file__ if isinstance(library, ModuleType) else library._name)
    header = {_HEADER_TIME: b"%.2f" % cache.state(build_times.HeaderTime).seconds}

    def snapshot() -> Files:
        for check in checks:
            check()
        return folders.read_files({_BINARY: path}) | header

    # Builds that ran at once have each cost the job only a share of their time.
    cache.save(key, snapshot, build_times.of(path) / side_by_side)


def _build(
    cache: Cache,
    key: Key,
    start: Callable[[Any], Callable[[], Any]],
    submit_fn: Any,
    key_still_holds: Callable[[], bool],
) -> Callable[[], Any]:
    """Let torch build the kernel, and store it when it is first loaded."""
    queue, patches = cache.state(BuildQueue), builds.of_cpp()
    checks: Checks = []

    @functools.cache
    def begin() -> tuple[Any, int]:
        with patches.watching() as check:
            checks.append(check)
            return start(submit_fn), queue.side_by_side if submit_fn else 1

    queue.add(lambda: key_still_holds() and begin())

    @functools.cache
    def load_and_store() -> Any:
        with patches.watching() as check:
            queue.start_all()
            load, side_by_side = begin()
            library = load()
        _store(cache, key, library, side_by_side, [*checks, check])
        return library

    return load_and_store


def _attach(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    seams.require(codecache, *_LOADERS, "get_path", "cache_dir")
    seams.require(codecache.CppCodeCache, "_load_library", "cpp_compile_command_flags")
    loaders = [getattr(codecache, name) for name in _LOADERS]
    known: dict[tuple[str, str], Callable[[], Any]] = {}

    def load_async(
        original: Any,
        cls: Any,
        main_code: str,
        device_type: str = "cpu",
        submit_fn: Any = None,
        extra_flags: Any = (),
        optimized_code: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def start(submit: Any, remark: str = "") -> Any:
            optimized = optimized_code and optimized_code + remark
            code = main_code + remark
            return original(cls, code, device_type, submit, extra_flags, optimized, *args, **kwargs)

        def identify() -> Iterator[str]:
            yield from (cls.__name__, main_code, optimized_code or "", device_type)
            yield repr([cls.cpp_compile_command_flags, list(extra_flags), args])
            yield repr(sorted(kwargs.items()))

        # A flag with a path in it brings in a file that the key cannot see.
        foreign = cls not in loaders or any(os.sep in flag for flag in extra_flags)
        if foreign or switches.caches_disabled() or switches.torch_is_freezing():
            return start(submit_fn)
        name = cache.state(GraphActivity).latest_name or cls.__name__
        source = main_code + (optimized_code or "")
        key = cache.key("cpp", name, identify, source)
        if key is None:
            vector_isa.check_before_building()
            return start(submit_fn)

        slot = (codecache.cache_dir(), key.digest)
        if slot not in known:
            keys = [key]
            if not compilers.is_installed(cpp_compiler()):  # Either plain one's build will do.
                facts = {**key.facts, compilers.COMPILER: compilers.CLANG}
                keys.append(cache.make_key("cpp", name, [*identify(), digest_facts(facts)], facts))
            library = _load(cache, cls, keys)
            if library is None:
                provisional.require_warm(cache, key)
                vector_isa.check_before_building()
                # torch's key says `-march=native`. With this in the source, a folder that another
                # CPU filled (NFS, a baked image) is not taken for our own.
                remark = f"\n// built for host {digest_facts(key.facts)}\n"
                known[slot] = _build(
                    cache,
                    key,
                    lambda submit: start(submit, remark),
                    submit_fn,
                    lambda: cache.key("cpp", name, identify, source) == key,
                )
            else:
                cache.state(BuildQueue).some_hit = True
                known[slot] = lambda: library
        return known[slot]

    seams.wrap(codecache.CppCodeCache, "load_async", load_async)
    build_times.attach_header(cache, codecache, seams)


LAYER = Layer(
    "cpp",
    {
        "torch._inductor.codecache": _attach,
        "torch._inductor.cpp_builder": build_times.attach_builder,
    },
)
