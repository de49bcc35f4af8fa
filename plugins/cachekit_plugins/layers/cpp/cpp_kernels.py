"""Built C++ kernels.

The answer comes before torch's `load_async`, which probes the CPU, asks the compiler for its
version and builds a precompiled header before it so much as looks for the binary.
"""

import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Seams, digest_facts, provisional
from cachekit_plugins.common import folders, switches
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.layers.cpp import build_times, vector_isa
from cachekit_plugins.layers.cpp.build_queue import BuildQueue

_BINARY, _HEADER_TIME = "kernel.so", "header.seconds"
_LOADERS = ("CppCodeCache", "CppPythonBindingsCodeCache", "CppWrapperCodeCache")


def _load_binary(cache: Cache, loader: Any, key: Key, files: Files) -> Any:
    from torch._inductor.codecache import get_path

    name = f"c{key.digest}"
    path = get_path(name, "so")[2]
    folders.write_file(path, files[_BINARY])
    library = loader._load_library(path, name)
    provisional.credit_once(cache, "precompiled header", float(files.get(_HEADER_TIME, 0)))
    return library


def _store(cache: Cache, key: Key, library: Any, side_by_side: int) -> None:
    path = str(library.__file__ if isinstance(library, ModuleType) else library._name)
    header = {_HEADER_TIME: b"%.2f" % cache.state(build_times.HeaderTime).seconds}
    # Builds that ran at once have each cost the job only a share of their time.
    seconds = build_times.of(path) / side_by_side
    cache.save(key, lambda: folders.read_files({_BINARY: path}) | header, seconds)


def _build(
    cache: Cache,
    key: Key,
    start: Callable[[Any], Callable[[], Any]],
    submit_fn: Any,
    key_still_holds: Callable[[], bool],
) -> Callable[[], Any]:
    """Let torch build the kernel, and store it when it is first loaded."""
    queue = cache.state(BuildQueue)

    @functools.cache
    def begin() -> tuple[Any, int]:
        return start(submit_fn), queue.side_by_side if submit_fn else 1

    queue.add(lambda: key_still_holds() and begin())

    @functools.cache
    def load_and_store() -> Any:
        queue.start_all()
        load, side_by_side = begin()
        _store(cache, key, library := load(), side_by_side)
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
        key = cache.key("cpp", name, identify, main_code)
        if key is None:
            vector_isa.check_before_building()
            return start(submit_fn)

        slot = (codecache.cache_dir(), key.digest)
        if slot not in known:
            library = cache.load(key, functools.partial(_load_binary, cache, cls, key))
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
                    lambda: cache.key("cpp", name, identify, main_code) == key,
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
