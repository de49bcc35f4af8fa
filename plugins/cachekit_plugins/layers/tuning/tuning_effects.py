"""Tuning acts on a kernel's arguments: it zeroes some, and calls hooks. A hit does the same."""

import weakref
from types import ModuleType
from typing import Any

from cachekit import Seams


def repeat_tritons(tuner: Any, configs: list[Any], best: Any, keywords: dict[str, Any]) -> None:
    """Do to the arguments what `@triton.autotune` would have, apart from timing each config."""

    def arguments(config: Any) -> dict[str, Any]:
        return {**tuner.nargs, **keywords, **config.all_kwargs()}

    for config in configs:
        if config.pre_hook:
            config.pre_hook(arguments(config))
    if tuner.user_defined_pre_hook or tuner.user_defined_post_hook:
        # The hooks may count on a run of the kernel between them.
        if best.pre_hook:
            best.pre_hook(arguments(best))
        tuner.pre_hook(arguments(best))
        tuner.fn.run(*tuner.nargs.values(), **keywords, **best.all_kwargs())
        tuner.post_hook(arguments(best), exception=None)
    tuner.pre_hook(arguments(best), reset_only=True)


def attach_inductors(heuristics: ModuleType, seams: Seams) -> None:
    """Zero the arguments at the first launch of a kernel whose winner was known beforehand."""
    tuner = heuristics.CachingAutotuner
    waiting: weakref.WeakSet[Any] = weakref.WeakSet()
    # Launches are wrapped only while a kernel waits, so that a step pays nothing.
    launches: list[Seams] = []

    def unwrap() -> None:
        while launches:
            launches.pop().undo()

    def run(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in waiting:
            waiting.discard(self)
            self.reset_to_zero_args(*args)
        if not waiting:
            unwrap()
        return original(self, *args, **kwargs)

    def make_launchers(original: Any, self: Any) -> None:
        from torch._inductor import config

        original(self)
        is_known = (self.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
        # These tune on made-up tensors, and leave the job's own alone.
        is_tuned_apart = config.triton.autotune_at_compile_time or config.cpp_wrapper
        if self.reset_to_zero_arg_names and is_known and not is_tuned_apart:
            waiting.add(self)
            if not launches:
                launches.append(Seams())
                launches[0].wrap(tuner, "run", run)

    seams.require(tuner, "reset_to_zero_args", "run")
    seams.wrap(tuner, "_make_launchers", make_launchers)
    seams.on_undo(unwrap)
