"""Names the running program, so that all that it used last time is fetched before it asks.

The name is its command line, which is known as soon as Dynamo is imported. That is mostly before
the weights are loaded.
"""

import multiprocessing
import os
import sys
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Patches, Seams, digest, digest_facts, provisional
from cachekit_plugins.common import switches
from cachekit_plugins.common.dynamo_frames import is_inductor
from cachekit_plugins.common.graph_activity import GraphActivity

PATCHES = Patches()


class _Started(set[int]):
    """The processes in which the prefetch has been started."""


def _prefetch(cache: Cache) -> None:
    started = cache.state(_Started)
    if os.getpid() in started or switches.caches_disabled():
        return
    try:
        command = [*map(os.path.basename, sys.argv[:1]), *sys.argv[1:]]
        machine = digest_facts(cache.facts("host"))
        # Ranks on different GPUs use different entries.
        variant = (cache.settings.traces, os.environ.get("LOCAL_RANK", ""))
        name = digest(cache.signer, machine, sys.modules["torch"].__version__, *variant, *command)
    except Exception:  # noqa: BLE001 - an argument is odd, and each graph has its own manifest
        return
    started.add(os.getpid())
    with cache.suppress_errors("", "start a prefetch"):
        activity = cache.state(GraphActivity)
        provisional.prefetch_program(cache, name, lambda: activity.on_compile_expected())


def _is_a_worker() -> bool:
    """A data loader's worker has its parent's command line, and mostly compiles nothing."""
    process = multiprocessing.current_process()
    is_a_child = getattr(process, "_inheriting", False) or multiprocessing.parent_process()
    return bool(is_a_child) or any("compile_worker" in path for path in sys.argv[:1])


@PATCHES.wrap("torch._dynamo.eval_frame:get_compiler_fn")
def _get_compiler_fn(cache: Cache, original: Any, compiler_fn: Any) -> Any:
    """Starts the prefetch in a child process that turns out to compile."""
    if is_inductor(compiler_fn):
        _prefetch(cache)
    return original(compiler_fn)


def _attach_compile(cache: Cache, eval_frame: ModuleType, seams: Seams) -> None:
    if not _is_a_worker():
        _prefetch(cache)


LAYER = Layer("programs", {"torch._dynamo.eval_frame": _attach_compile}, patches=PATCHES)
