"""Tuning acts on a kernel's arguments: it zeroes some, and calls hooks. A hit does the same."""

import weakref
from types import ModuleType
from typing import Any

from cachekit import Cache, Patch, Patches, Seams

PATCHES = Patches()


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


class _Waiting(weakref.WeakSet[Any]):
    """The kernels that have not been launched yet. Launches are wrapped while there are some."""

    launches: Seams | None = None

    def unwrap(self) -> None:
        launches, self.launches = self.launches, None
        if launches:
            launches.undo()

    def run(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (kernel := args[0]) in self:
            self.discard(kernel)
            kernel.reset_to_zero_args(*args[1:])
        if not self:
            self.unwrap()
        return original(*args, **kwargs)


_TUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
PATCHES.append(Patch(f"{_TUNER}.run", "Zeroes the arguments at a known winner's first launch."))


@PATCHES.wrap(f"{_TUNER}._make_launchers", requires="CachingAutotuner.reset_to_zero_args")
def _make_launchers(
    cache: Cache, seams: Seams, module: ModuleType, original: Any, self: Any
) -> None:
    """Notes a kernel whose tuning would have zeroed some of its arguments."""
    from torch._inductor import config

    original(self)
    is_known = (self.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
    # These tune on made-up tensors, and leave the job's own alone.
    is_tuned_apart = config.triton.autotune_at_compile_time or config.cpp_wrapper
    if self.reset_to_zero_arg_names and is_known and not is_tuned_apart:
        (waiting := cache.state(_Waiting)).add(self)
        if not waiting.launches:
            waiting.launches = Seams()
            waiting.launches.wrap(module.CachingAutotuner, "run", waiting.run)
            seams.on_undo(waiting.unwrap)
