"""Names the places where the program has changed torch or Triton, and drops the harmless ones."""

import re
import types
from collections import defaultdict
from typing import Any, NamedTuple

from cachekit import digest
from cachekit.provisional import op_registrations, pristine
from cachekit_plugins.fingerprints import custom_ops, libraries
from cachekit_plugins.fingerprints.live_objects import ATOMS, NATIVE_CALLABLES, closure_of

# These keep records of what has happened in the process, and a compile's result does not depend on
# them. They change as torch is used, so only foreign code and rebound functions count in them.
_RECORDS = re.compile(
    r"""
    torch\.(_dynamo|_logging|_ops|ops|_library|_guards|_utils|_C\._distributed\w*|jit|random)\b
    | torch\.(accelerator|cuda|mps|mtia|xpu|storage|compiler\._cache|nn\.parallel)\b
    | torch\.distributed(?!\.tensor\.DTensor\b)
    | torch\.(autograd\.(profiler|graph)|_export|export|_subclasses\.(fake_\w+|meta_utils))\b
    | torch\.utils\.(hooks|_python_dispatch|_device|_traceback|checkpoint|flop_counter|_filelock)\b
    | torch\.fx\.(traceback|graph_module|_lazy_graph_module|_compatibility|_symbolic_trace)\b
    | torch\.(_higher_order_ops\.\w+\.\w*side_table|_functorch\._aot_autograd\.logging_utils)\b
    | torch\.(_custom_class_base|_decomp\.decompositions_for_rng|_functorch\.predispatch|nested)\b
    | torch\._tensor_str\.PRINT_OPTS
    | torch\.fx\.experimental\.proxy_tensor\._FAKE_TENSOR_ID | [\w.]*(?i:_cache|_counter|_shown)\b
    | torch\._inductor\.(
        async_compile | autotune_process | compile_worker | cudagraph_\w+ | debug | metrics
        | codecache\.(PyCodeCache|\w+\.cache) | triton_bundler | runtime\.autotune_cache
        | utils\._registered_caches | select_algorithm\.extern_kernels
        | codegen\.common\.(device_codegens|device_op_overrides_dict|custom_backend_\w+)
    )\b
    | triton\.(knobs|runtime\.(driver|jit\._triton_jit_function_registry)|backends\.\w+\.driver)\b
    """,
    re.VERBOSE,
)
# torch adds its patterns when it first needs them, which need not be in a compile.
_FILLED_LAZILY = re.compile(
    r"torch\._inductor\.(fx_passes|pattern_matcher)\.[^\[]*(\[\w+\]\.)?\w*patterns\w*\["
)
# Nothing that a compile gives depends on these, whatever they hold.
_HARMLESS = re.compile(
    r"""
    # What this lists is filed under its classes as well.
    torch\.utils\._pytree\.SERIALIZED_TYPE_TO_PYTHON_TYPE
    # These run before a compile or after it, and frameworks wrap them freely.
    | torch\.(compile|load|save|Tensor\.(backward|__repr__|__deepcopy__))$
    | torch\.cuda\.(_queued_calls|_lazy_seed_tracker|memory\.\w*allocator)
    | triton\.(runtime\._allocation|knobs\.\w+\.(launch_|kernel_(un)?load_)\w+_hook)
    # torch 2.11 remembers this at its first benchmark.
    | torch\._inductor\.runtime\.benchmarking\.benchmarker\.L2_cache_size$
    # Dynamo adds these to the modules and classes that it traces, and Python the rest.
    | [\w.]*\.(__\w*[^\W_]|\w*_\d+_c\d+|\w+_\d+_[0-9a-f_]{36})$
    | .*\.__(slotnames|warningregistry|annotations|annotations_cache|doc)__$
    """,
    re.VERBOSE,
)
_LONGEST_KEY = 80
_METHODS = (staticmethod, classmethod)
_CODE = (types.FunctionType, *NATIVE_CALLABLES)


class Places(NamedTuple):
    """What the program has changed."""

    values: dict[str, list[Any]]  # By the name of each place.
    # These places hold a copy of a patch, and exist only if their module has been imported.
    copies: frozenset[str]
    # An entry under a custom operator or a foreign class is no place. It matters only to a compile
    # that meets its key, and so counts as a part of that. These are by the id of the key.
    filed: dict[int, list[Any]]
    # This maps the id of each function that a patch has replaced to its place, since the patch
    # mostly calls it.
    replaced: dict[int, str]


def find(packages: tuple[str, ...] = pristine.PACKAGES, *, for_dynamo: bool = False) -> Places:
    """Dynamo's own tables count only `for_dynamo`, since a graph shows what they have done."""
    return _places_of(pristine.changes(packages), for_dynamo=for_dynamo)


def edits(*, is_whole: bool = False) -> set[tuple[str, int]]:
    """Each place with the id of its value, to tell later whether another has been patched.

    If it `is_whole`, it also has the functions that the compile under way has rebound.
    """
    found = _places_of(pristine.edits(with_unsettled=is_whole))
    names = found.values.keys() - found.copies
    return {(name, id(value)) for name in names for value in found.values[name]}


def _places_of(changes: list[pristine.Change], *, for_dynamo: bool = False) -> Places:
    values: dict[str, list[Any]] = defaultdict(list)
    filed: dict[int, list[Any]] = defaultdict(list)
    replaced: dict[int, str] = {}
    originals = set()
    for change in changes:
        is_a_rule = _is_dynamos_rule(change)
        if is_a_rule and not for_dynamo:
            continue
        if not is_a_rule and (owner := _owner_of(change)) is not None:
            filed[id(owner)].append((_name_of(change.path), change.value))
        elif not custom_ops.is_about_a_custom_operator(change.path) and _counts(
            name := _name_of(change.path), change
        ):
            values[name].append("removed" if change.value is pristine.ABSENT else change.value)
            was = change.was.__func__ if type(change.was) in _METHODS else change.was
            if type(was) in _CODE:
                replaced[id(was)] = min(name, replaced.get(id(was), name))
            originals.update([] if change.is_copy else [name])
    for entries in filed.values():
        entries.sort(key=lambda entry: entry[0])
    for name, held in values.items():
        if name.endswith("[in the set]"):
            held.sort(key=lambda item: (label_of(item), str(getattr(item, "__module__", ""))))
    copied = {id(value) for name in originals for value in values[name]}
    copies = (name for name in values.keys() - originals if id(values[name][0]) in copied)
    return Places(dict(values), frozenset(copies), dict(filed), replaced)


def label_of(key: Any) -> str:
    kind = type(key)
    if kind in ATOMS or custom_ops.is_operator(key) or kind.__module__.startswith("torch._C"):
        text = str(key)
        return text if len(text) <= _LONGEST_KEY else f"{text[:_LONGEST_KEY]} {digest(text)[:8]}"
    if kind is pristine.Item:
        return "in the set" if key.position is None else f"added at {key.position}"
    if issubclass(kind, tuple):
        return ", ".join(map(label_of, key))
    if kind.__module__ == "torch" and not issubclass(kind, type):
        return str(key) if kind.__name__ in ("dtype", "device", "DispatchKey") else kind.__name__
    is_named = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
    return str((key if is_named else kind).__qualname__)


def _name_of(path: tuple[Any, ...]) -> str:
    owner, name, *keys = path
    is_a_table = keys and not owner.startswith("torch.ops")
    start = pristine.home_of(owner, name) if is_a_table else f"{owner}.{label_of(name)}"
    is_a_word = (type(key) is str and key.isidentifier() for key in keys)
    return start + "".join(
        f".{key}" if is_word else f"[{label_of(key)}]"
        for key, is_word in zip(keys, is_a_word, strict=True)
    )


def _owner_of(change: pristine.Change) -> Any:
    """The custom operator or the foreign class that it is filed under, if there is one."""
    steps = change.path[2:]
    keys = [key for step in steps for key in (step if type(step) is tuple else [step])]
    if steps and type(steps[-1]) is pristine.Item and steps[-1].position is None:
        keys.append(change.value)  # The members of a set are its keys.
    return next(filter(_is_foreign_key, keys), None)


def _is_foreign_key(key: Any) -> bool:
    is_a_foreign_class = issubclass(type(key), type) and not libraries.is_library(
        str(key.__module__)
    )
    return is_a_foreign_class or custom_ops.is_custom_operator(key)


def _counts(name: str, change: pristine.Change) -> bool:
    value, was = change.value, change.was
    if _HARMLESS.match(name):
        return False
    if libraries.has_user_code(value):
        return True
    if _is_dynamos_wrapper(value, was) or (was is pristine.ABSENT and _FILLED_LAZILY.match(name)):
        return False
    if change.path[1] == "py_kernels":  # A rule that came through `py_impl` is judged there.
        return id(value) not in custom_ops.registered_rules(op_registrations.version())
    is_rebound = len(change.path) == 2 and (callable(was) or type(was) in _METHODS)
    return is_rebound or _is_dynamos_rule(change) or not _RECORDS.match(name)


def _is_dynamos_rule(change: pristine.Change) -> bool:
    return len(change.path) > 2 and change.path[0].startswith(pristine.DYNAMOS_RULES)


def _is_dynamos_wrapper(value: Any, was: Any) -> bool:
    """The first call of `torch.compile` puts these around a few of torch's functions."""
    if type(value) is not types.FunctionType:
        return False
    is_dynamos = libraries.module_of(value).startswith("torch._dynamo.")
    return is_dynamos and any(held is was for held in closure_of(value).values())
