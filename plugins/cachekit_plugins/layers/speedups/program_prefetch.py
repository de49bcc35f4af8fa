"""Names the running program, so that all that it used last time is fetched before it asks.

It has two names. Its command line is known as soon as Dynamo is imported, which is mostly before
the weights are loaded. Its first frame is known later, and is the same under other arguments.
"""

import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams, digest, digest_facts, provisional
from cachekit_plugins.common import switches
from cachekit_plugins.common.dynamo_frames import backend_of, is_inductor, outline
from cachekit_plugins.common.graph_activity import GraphActivity


class _Started(set[str]):
    """The names under which a prefetch has been started."""


def _command_line() -> Iterator[str]:
    yield from (os.path.basename(sys.argv[0]), *sys.argv[1:]) if sys.argv else ()


def _prefetch(cache: Cache, naming: str, identity: Iterable[str | bytes]) -> None:
    started = cache.state(_Started)
    if (key := f"{naming} {os.getpid()}") in started or switches.caches_disabled():
        return
    try:
        machine = digest_facts(cache.facts("host"))
        # Ranks on different GPUs use different entries.
        variant = (cache.settings.traces, os.environ.get("LOCAL_RANK", ""))
        name = digest(cache.signer, machine, sys.modules["torch"].__version__, *variant, *identity)
    except Exception:  # noqa: BLE001 - an argument is odd, and each graph has its own manifest
        return
    started.add(key)
    with cache.suppress_errors("", "start a prefetch"):
        activity = cache.state(GraphActivity)
        provisional.prefetch_program(cache, name, lambda: activity.on_compile_expected())


def _is_a_worker() -> bool:
    """A data loader's worker has its parent's command line, and mostly compiles nothing."""
    process = multiprocessing.current_process()
    is_a_child = getattr(process, "_inheriting", False) or multiprocessing.parent_process()
    return bool(is_a_child) or any("compile_worker" in path for path in sys.argv[:1])


def _attach_compile(cache: Cache, eval_frame: ModuleType, seams: Seams) -> None:
    def get_compiler_fn(original: Any, compiler_fn: Any) -> Any:
        if is_inductor(compiler_fn):
            _prefetch(cache, "command line", _command_line())
        return original(compiler_fn)

    seams.wrap(eval_frame, "get_compiler_fn", get_compiler_fn)
    if not _is_a_worker():
        _prefetch(cache, "command line", _command_line())


def _attach_frames(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    def compile_frame(
        original: Any,
        code: CodeType,
        globals: Any,
        locals: Any,
        builtins: Any,
        closure: Any,
        compiler_fn: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if is_inductor(backend_of(compiler_fn)):
            identity = itertools.chain([code.co_name, code.co_code], outline(locals, sizes=True))
            _prefetch(cache, "first frame", identity)  # type: ignore[arg-type]
        return original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)

    seams.wrap(convert_frame, "_compile", compile_frame)


LAYER = Layer(
    "programs",
    {"torch._dynamo.eval_frame": _attach_compile, "torch._dynamo.convert_frame": _attach_frames},
)
