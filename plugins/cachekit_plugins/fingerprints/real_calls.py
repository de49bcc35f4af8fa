"""Notices the program's code that Dynamo runs instead of tracing, such as a `__repr__`.

Nothing that such code reads has a guard. Before Python 3.12 this takes a trace function, under
which Dynamo needs about twice as long. The backend's compile is never watched here.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from cachekit.provisional import pristine
from cachekit_plugins.fingerprints import tripwires
from cachekit_plugins.fingerprints.libraries import is_library

# What runs under these has no part in the trace, or is asked again, or is checked by guards.
_ASIDE = ("importlib.", "logging.", "warnings.", "_py_warnings.", "torch._subclasses.meta_utils.")
# A hash only orders a set, and a trace that depends on that order is refused. Python 3.14 computes
# annotations at their first use, and their values are described as on older Pythons.
_UNWATCHED = ("__del__", "__hash__", "__annotate__")
_RUNS_A_NODE = ("run_node", "get_fake_value")
_TOOLS = (3, 4)  # Python assigns the other ids of `sys.monitoring` to debuggers and profilers.


class Call(NamedTuple):
    """A function of the program's that torch has called."""

    code: CodeType
    arguments: dict[int, Any]  # These are from all its calls, by their ids.
    is_in_a_node: bool  # It has only worked out the fake value of a node in the graph.


def _is_foreign(frame: FrameType) -> bool:
    module, code = frame.f_globals.get("__name__"), frame.f_code
    if module is None:  # torch and SymPy generate code in namespaces without a name.
        is_generated = code.co_filename.startswith("<") and code.co_filename != "<string>"
        caller = frame.f_back and frame.f_back.f_globals.get("__name__")
        is_generated |= str(caller).startswith("sympy.")
        return not is_generated and code.co_name != "<module>"
    return (
        not is_library(str(module)) and str(module).partition(".")[0] not in pristine.DEPENDENCIES
    )


class Watch:
    """The foreign code that has run on this thread while one frame was traced."""

    def __init__(self) -> None:
        self.calls: dict[tuple[int, bool], Call] = {}
        self.codes: dict[int, CodeType] = {}  # These include what those calls have called.
        self.count = 0
        self.modules: dict[int, str] = {}  # This has the module of each of those, by the same ids.
        self.is_blind = False  # A debugger and a profiler have taken the hooks that it needs.
        self._thread = threading.get_ident()
        self._libraries: dict[int, CodeType] = {}
        self._stop: Callable[[], None] | None = None

    def start(self) -> None:
        if self._stop is None:
            self._stop = self._monitor() if sys.version_info >= (3, 12) else self._trace()
        self.is_blind |= self._stop is None

    def stop(self) -> None:
        if self._stop:
            self._stop()
        self._stop = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_on = self._stop is not None
        self.stop()
        try:
            yield
        finally:
            if was_on:
                self.start()

    def _trace(self) -> Callable[[], None] | None:
        libraries = self._libraries

        def on_event(frame: FrameType, event: str, _: object) -> None:
            if id(frame.f_code) not in libraries and event == "call":
                self._see(frame)

        for get, put in ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)):
            if get() is None:
                put(on_event)
                return lambda get=get, put=put: put(None) if get() is on_event else None  # type: ignore[misc]
        return None

    def _monitor(self) -> Callable[[], None] | None:
        monitoring = getattr(sys, "monitoring")  # noqa: B009 - older stubs lack it
        tool = next((tool for tool in _TOOLS if monitoring.get_tool(tool) is None), None)
        if tool is None:
            return None

        def on_start(code: CodeType, _: int) -> object:
            if threading.get_ident() == self._thread:
                self._see(sys._getframe(1))
            return monitoring.DISABLE if id(code) in self._libraries else None

        def stop() -> None:
            monitoring.set_events(tool, 0)
            monitoring.register_callback(tool, monitoring.events.PY_START, None)
            monitoring.free_tool_id(tool)

        monitoring.use_tool_id(tool, "cachekit")
        monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
        monitoring.set_events(tool, monitoring.events.PY_START)
        return stop

    def _see(self, frame: FrameType) -> None:
        code = frame.f_code
        if not _is_foreign(frame):
            self._libraries[id(code)] = code
            return
        is_outermost, is_in_a_node = True, False
        caller: FrameType | None = frame
        while caller is not None:
            name, module = caller.f_code.co_name, str(caller.f_globals.get("__name__"))
            if name in _UNWATCHED or (f"{module}.".startswith(_ASIDE) and is_library(module)):
                return
            if caller is not frame and _is_foreign(caller):
                is_outermost = False
            elif caller is not frame and module == "torch._dynamo.convert_frame":
                break
            is_in_a_node |= name in _RUNS_A_NODE and module.startswith("torch.")
            if name == "step" and module == "torch._dynamo.symbolic_convert":
                break
            caller = caller.f_back
        self.codes[id(code)] = code
        self.modules[id(code)] = str(frame.f_globals.get("__name__", code.co_filename))
        self.count += code.co_name != "__getattribute__"  # Even `isinstance` calls that.
        if is_outermost and not tripwires.is_trampoline(code):
            call = self.calls.setdefault((id(code), is_in_a_node), Call(code, {}, is_in_a_node))
            values = [] if is_in_a_node else list(frame.f_locals.values())
            for rest in [it for it in values if type(it) in (tuple, dict)]:  # These may be `*args`.
                values += rest.values() if type(rest) is dict else rest
            call.arguments.update(zip(map(id, values), values, strict=True))
