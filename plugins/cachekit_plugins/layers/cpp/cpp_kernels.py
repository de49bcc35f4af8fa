"""Built C++ kernels.

The answer comes before torch's `load_async`, which probes the CPU, asks the compiler for its
version and builds a precompiled header before it so much as looks for the binary.
"""

import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Claim, Files, Key, Kind, Layer, digest_facts, provisional
from cachekit_plugins.common import folders, switches
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.fingerprints import builds, compilers
from cachekit_plugins.fingerprints.topics import cpp_compiler
from cachekit_plugins.layers.cpp import build_times, vector_isa
from cachekit_plugins.layers.cpp.build_queue import BuildQueue

# The lease on its graph covers a kernel's build.
CPP = Kind("cpp", ("cpu", "torch", "cpp_build", "torch_headers"), None, is_explained=False)
LAYER = Layer("cpp", kinds=[CPP])
_BINARY, _HEADER_TIME = "kernel.so", "header.seconds"
Checks = list[Callable[[], None]]
_LOADERS = ("CppCodeCache", "CppPythonBindingsCodeCache", "CppWrapperCodeCache")


class _Known(dict[tuple[str, Key], Callable[[], Any]]):
    """The kernels that this process has asked for, by Inductor's folder and key."""


def _load_binary(cache: Cache, loader: Any, key: Key | None, files: Files) -> Any:
    from torch._inductor.codecache import get_path

    assert key
    name = f"c{key.digest}"
    path = get_path(name, "so")[2]
    folders.write_file(path, files[_BINARY])
    library = loader._load_library(path, name)
    provisional.reporter(cache).credit_once("precompiled header", float(files.get(_HEADER_TIME, 0)))
    return library


def _store(cache: Cache, claim: Claim, library: Any, side_by_side: int, checks: Checks) -> None:
    path = str(library.__file__ if isinstance(library, ModuleType) else library._name)
    header = {_HEADER_TIME: b"%.2f" % cache.state(build_times.HeaderTime).seconds}

    def snapshot() -> Files:
        for check in checks:
            check()
        return folders.read_files({_BINARY: path}) | header

    # Builds that ran at once have each cost the job only a share of their time.
    claim.store(snapshot, build_times.of(path) / side_by_side)


def _build(
    cache: Cache,
    claim: Claim,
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
        _store(cache, claim, library, side_by_side, [*checks, check])
        return library

    return load_and_store


@LAYER.wrap(
    "torch._inductor.codecache:CppCodeCache.load_async",
    requires="CppCodeCache._load_library CppCodeCache.cpp_compile_command_flags get_path",
)
def _load_async(
    cache: Cache,
    codecache: ModuleType,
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
    """Serves a kernel before torch asks the compiler anything, or has it built and stored."""

    def start(submit: Any, remark: str = "") -> Any:
        optimized = optimized_code and optimized_code + remark
        code = main_code + remark
        return original(cls, code, device_type, submit, extra_flags, optimized, *args, **kwargs)

    def identify() -> Iterator[str]:
        yield from (cls.__name__, main_code, optimized_code or "", device_type)
        yield repr([cls.cpp_compile_command_flags, list(extra_flags), args])
        yield repr(sorted(kwargs.items()))

    def claim_with(facts: dict[str, str]) -> Claim:
        def restore(files: Files) -> Any:
            return _load_binary(cache, cls, claim.key, files)

        source = main_code + (optimized_code or "")
        return (claim := cache.claim(CPP, name, identify, restore, subject=source, facts=facts))

    # A flag with a path in it brings in a file that the key cannot see.
    is_torchs = any(cls is getattr(codecache, loader) for loader in _LOADERS)
    if not is_torchs or any(os.sep in flag for flag in extra_flags) or switches.torch_is_freezing():
        return start(submit_fn)
    name, known = cache.state(GraphActivity).latest_name or cls.__name__, cache.state(_Known)
    claim = claim_with({})
    if (key := claim.key) is None:
        claim.begin()
        vector_isa.check_before_building()
        return start(submit_fn)

    if (local_key := (codecache.cache_dir(), key)) not in known:
        if not compilers.is_installed(cpp_compiler()) and not claim.load():
            # With no compiler installed, a binary from Clang serves as well as one from GCC.
            by_clang = claim_with({compilers.COMPILER: compilers.CLANG})
            claim = by_clang if by_clang.load() else claim
        if claim.begin():
            cache.state(BuildQueue).some_hit = True
            known[local_key] = lambda: claim.value
        else:
            vector_isa.check_before_building()
            # torch's key says `-march=native`. With this in the source, a folder that another
            # CPU filled (NFS, a baked image) is not taken for our own, and nor is a revoked build.
            remark = f"\n// built for host {digest_facts(key.facts)}{claim.revocation}\n"
            build = functools.partial(start, remark=remark)
            known[local_key] = _build(
                cache, claim, build, submit_fn, lambda: claim_with({}).key == key
            )
    return known[local_key]
