"""What Dynamo's tables say about a callable. Only those that a trace has met count."""

import sys
import types
from typing import Any

_BY_ID = (
    *("_allowed_callable_ids", "_disallowed_callable_ids", "_polyfilled_function_ids"),
    *("_nonstrict_trace_callable_ids", "_leaf_function_ids"),
)
_HASHED_BY_IDENTITY = (types.FunctionType, types.BuiltinFunctionType, type)


def marks_of(obj: Any) -> list[Any]:
    """The tables that list it, its rule, and the function that is traced in its place."""
    torch = sys.modules["torch"]
    rules = torch._dynamo.trace_rules
    if type(obj) in _HASHED_BY_IDENTITY:
        rules._maybe_init_lazy_module(obj)  # Some packages get their entries only now.
    marks: list[Any] = [name for name in _BY_ID if id(obj) in getattr(rules, name, ())]
    if type(obj) in _HASHED_BY_IDENTITY and (rule := rules.get_torch_obj_rule_map().get(obj)):
        marks.append(rule.__name__)
    if "_polyfilled_function_ids" in marks:
        handlers = torch._dynamo.variables.PolyfilledFunctionVariable._get_polyfill_handlers()
        marks.append(getattr(handlers.get(obj), "__torch_dynamo_polyfill__", None))
    return marks
