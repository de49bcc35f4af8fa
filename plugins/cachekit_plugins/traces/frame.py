"""One call that Dynamo has been asked to compile, and the key under which its traces are kept."""

import contextlib
import dataclasses
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType, MethodType
from typing import Any

import torch

from cachekit import Cache, Key, digest, digest_facts
from cachekit.provisional import KEY_PART
from cachekit_plugins.common import dynamo_frames
from cachekit_plugins.fingerprints import distributed, global_state, toolchain
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.inventory import Inventory, of_compile
from cachekit_plugins.fingerprints.libraries import has_user_code, is_library
from cachekit_plugins.layers.graphs import graph_checks
from cachekit_plugins.layers.safety import rank_sync
from cachekit_plugins.traces import configs, ddp_split
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace, place_of

# Raise it when a trace that was stored before would now be refused.
_REVISION = "4"
_SIZES = "sizes seen before"


class Frame:
    """One call of Dynamo's `_compile`."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        """Take the arguments of Dynamo's `_compile`, by name."""
        self.arguments = arguments
        self.code: CodeType = arguments["code"]
        self.globals: dict[str, Any] = arguments["globals"]
        self.locals: dict[str, Any] = dict(arguments["locals"])
        # These are the calls of functions that are assumed constant, with their results. Each is
        # made once, whether for a stored trace or for a new one.
        self.answers: list[tuple[Any, Any]] = []
        self._key_inputs: dict[str, str] = {}
        self.backend = dynamo_frames.backend_of(arguments["compiler_fn"])

    @property
    def name(self) -> str:
        own, model = dynamo_frames.name_of_code(self.code), self._model()
        if model is None or type(model).__name__ in own:
            return own
        is_a_wrapper = self.code.co_name in dynamo_frames.WRAPPERS
        return (
            f"{type(model).__name__}.forward" if is_a_wrapper else f"{type(model).__name__} ({own})"
        )

    @property
    def place(self) -> str:
        """Where the user would look for it. For torch's own code, that is the line of the call."""
        function = getattr(type(self._model()), "forward", None)
        if self.code.co_name in dynamo_frames.WRAPPERS and has_user_code(function):
            return place_of(getattr(inspect.unwrap(function), "__code__", self.code))  # type: ignore[arg-type]
        if is_library(str(self.globals.get("__name__"))):
            for caller, line in traceback.walk_stack(sys._getframe()):
                if not is_library(str(caller.f_globals.get("__name__"))):
                    return place_of(caller.f_code, line)
        return place_of(self.code)

    def _model(self) -> Any:
        """A decorator's wrapper holds the model in its closure, or passes it on in `args`."""
        passed_on = self.locals.get("args")
        first = passed_on[0] if type(passed_on) is tuple and passed_on else None
        held = self.locals.get("fn")
        held = held.__self__ if type(held) is MethodType else held
        candidates = (self.locals.get("self"), held, first)
        return next((it for it in candidates if issubclass(type(it), torch.nn.Module)), None)

    @contextlib.contextmanager
    def as_in_backend(self) -> Iterator[None]:
        """Apply the options of `torch.compile`, and leave inference mode if Dynamo would."""
        outside_inference_mode = torch._dynamo.utils.maybe_disable_inference_mode()
        with torch._inductor.config.patch(self.backend.config), outside_inference_mode:
            yield

    def inventory(self) -> Inventory:
        with self.as_in_backend():
            return of_compile("trace")

    def uses_cuda_graphs(self) -> bool:
        return bool(
            self.backend.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
        )

    def sizes_seen(self) -> Any:
        """Dynamo's record of this code's earlier inputs, from which it decides what is dynamic."""
        pgo = torch._dynamo.pgo
        takes_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters
        closure = [self.arguments["closure"]] if takes_closure else []
        return pgo.get_code_state()[pgo.CodeId.make(self.code, *closure)].automatic_dynamic

    def must_be_traced(self) -> bool:
        """Whether Dynamo has something to say or to raise about this recompile."""
        dynamo, size = torch._dynamo, self.arguments["cache_size"]
        if dynamo.cache_size.exceeds_recompile_limit(size, self.arguments["compile_id"])[0]:
            return True
        return dynamo.cache_size.is_recompilation(size) and bool(
            dynamo.config.error_on_recompile
            or self.arguments["hooks"].guard_fail_fn
            or dynamo.guards.is_recompiles_enabled()
            or dynamo.guards.is_recompiles_verbose_enabled()
        )

    def require_ordinary(self) -> None:
        """Refuse what can be told before tracing."""
        if type(self.backend) is not torch._TorchCompileInductorWrapper:
            raise UncacheableTrace(
                SkipReason.OTHER_BACKEND, "its backend is not torch.compile's Inductor"
            )
        with self.as_in_backend():
            inductor = torch._inductor.config
            if graph_checks.bypass_reason("aot") or not inductor.fx_graph_cache:
                raise UncacheableTrace(SkipReason.SWITCHED_OFF, "its graphs are not shared")
            if not rank_sync.may_wait():
                raise UncacheableTrace(
                    SkipReason.DISTRIBUTED, "ranks talk to each other while they compile"
                )
            override = getattr(torch._dynamo.output_graph, "_get_cudagraph_override", lambda: None)
            if override() or getattr(inductor, "cudagraph_policy", None):
                raise UncacheableTrace(
                    SkipReason.CUDA_GRAPHS, "it overrides the use of CUDA graphs"
                )
            modes = self._special_modes() | {"freezing": inductor.freezing}
        if active := [name for name, value in modes.items() if value]:
            raise UncacheableTrace(SkipReason.SPECIAL_MODE, f"it is compiled with {active[0]}")

    def key(self, cache: Cache) -> tuple[Key, dict[str, str]]:
        """Return the key and its named inputs. What depends on the trace is checked later."""
        dynamo = torch._dynamo
        code = code_digest(self.code)
        raises_at_breaks = self.arguments["one_graph"], dynamo.utils._get_error_on_graph_break()
        self._key_inputs = inputs = {
            "its code": code[:12],
            "model and inputs": digest(*dynamo_frames.summary_of(self.locals))[:12],
            _SIZES: self._digest_of_sizes(),
            "fullgraph": str(raises_at_breaks),
            "inference mode": str(torch.is_inference_mode_enabled()),
            "warnings that are errors": global_state.error_filters() or "none",
            "options": configs.as_text(self.backend.config),
            **configs.of_tracing(),
            **ddp_split.bucket_inputs(self.arguments["compiler_fn"]),
        }
        facts = {
            "trace revision": _REVISION,
            **toolchain.torch_facts(),
            "numpy": str(getattr(sys.modules.get("numpy"), "__version__", "")),
            **self.inventory().facts(),
            **cache.facts("trace", self.code),
        }
        return self._key_of(cache, facts, inputs)

    def key_after_tracing(self, cache: Cache, key: Key) -> tuple[Key, dict[str, str]] | None:
        """The key that a job makes for this call if it starts with this one's shape profile.

        It would trace the same, unless torch guards against the sizes that came before.
        """
        if (
            torch.compiler.config.job_id is None
            or self._digest_of_sizes() == self._key_inputs[_SIZES]
        ):
            return None
        if getattr(torch._dynamo.config, "automatic_dynamic_exclusion_guard", False):
            return None
        return self._key_of(cache, key.facts, self._key_inputs | {_SIZES: self._digest_of_sizes()})

    def _digest_of_sizes(self) -> str:
        seen = sorted(f"{name} {entry}" for name, entry in self.sizes_seen().items())
        return digest(*seen)[:12] if seen else "none"

    def _key_of(
        self, cache: Cache, facts: Mapping[str, str], inputs: dict[str, str]
    ) -> tuple[Key, dict[str, str]]:
        code = code_digest(self.code)
        key = cache.make_key("trace", self.name, [code, digest_facts({**facts, **inputs})], facts)
        shown = self._shown(inputs)
        # Many models pass through one wrapper's code, and are not worth comparing with each other.
        family = digest(code, self.name, shown.get("modules", ""))[:16]
        return dataclasses.replace(key, family=family), shown

    def _shown(self, inputs: dict[str, str]) -> dict[str, str]:
        """The inputs of the key, with values in the place of digests."""
        shown = dict(inputs)
        for name in ("model and inputs", _SIZES):
            shown[KEY_PART + name] = shown.pop(name)
        shown[KEY_PART + "rank"] = digest(distributed.placement())[:12]
        for name, entry in self.sizes_seen().items():
            shown[f"sizes of {name} seen before"] = str(entry.render())
        model = self._model()
        if model is not None and "_modules" in vars(model):
            classes = {type(module).__name__ for module in torch.nn.Module.modules(model)}
            shown["modules"] = " ".join(sorted(classes))
        for name, value in self.locals.items():
            if type(value) is torch.Tensor:
                with torch._C.DisableTorchFunction():
                    shown[f"argument {name}"] = f"{value.dim()}-d {value.dtype} {value.device.type}"
        return shown

    def _special_modes(self) -> dict[str, object]:
        dynamo, arguments = torch._dynamo, self.arguments
        autograd = torch._functorch._aot_autograd.utils
        overrides = [f"debug_{what}_override" for what in ("backend", "dynamo_config")]
        settings = ("repro_after", "verify_correctness", "debug_inductor_config_override")
        return {
            "export": arguments["export"],
            "a precompile package": arguments.get("package"),
            "a guard exporter": arguments["hooks"].guard_export_fn,
            "a bytecode hook": dynamo.convert_frame._bytecode_hooks,
            "a torch.func transform": torch._C._functorch.peek_interpreter_stack() is not None,
            "forward-mode AD": torch.autograd.forward_ad._current_level >= 0,
            "compiled autograd": dynamo.compiled_autograd.in_compiled_autograd_region,
            "an outer trace": torch._guards.TracingContext.try_get() is not None,
            "saved-tensor hooks": autograd.saved_tensors_hooks_are_inlineable(
                autograd.top_saved_tensors_hooks()
            ),
            **{
                name: getattr(dynamo.config, name, None)
                for name in (*settings, *overrides, "_dynamic_shapes_spec")
            },
        }
