"""Finds the namespaces, tables and functions of a module of torch or Triton, for its snapshot.

It runs inside imports, so it imports nothing and runs none of the code that it finds.
"""

import _thread
import contextlib
import contextvars
import functools
import gc
import itertools
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path as File
from typing import Any

from cachekit.patching.origins import foreign_module, is_library, is_mutable
from cachekit.patching.snapshot import CELL, KERNEL_SOURCE, Container, Path, Snapshot

PACKAGES = ("torch", "triton")
_ARITHMETIC = ("math", "operator")  # torch works out constants and sizes with these.
# No compile runs the code of these, or reads their tables. Where a program calls them, Dynamo
# traces them like the program's own code.
_UNSCANNED = re.compile(
    r"""
    torch\.(distributions|hub|multiprocessing|onnx|optim|package|profiler)\b
    | torch\.(serialization|_weights_only_unpickler)\b
    | torch\.(quantization|ao(?!\.quantization\.fx\._decomposed))\b
    | torch\.distributed\.(_shard|algorithms|checkpoint|elastic|launcher|optim|pipelining|rpc)\b
    | torch\.utils\.(benchmark|cpp_extension|data|hipify|model_zoo|tensorboard)\b
    | torch\._inductor\.runtime\.compile_tasks\.
    """,
    re.VERBOSE,
)
_WITHOUT_TABLES = (
    "torch._dynamo",  # Its tables hold the program's frames and backends.
    *("torch.jit", "torch._jit_internal", "torch.fx._symbolic_trace"),  # These are other tracers.
    *("torch.library", "torch._library.custom_ops"),  # `op_registrations` has what they list.
    "torch._subclasses.fake_tensor.FakeTensorMode",  # It memoises what operators return.
)
# The tables in these modules decide how Dynamo traces. Those that go by `id` are left out, and a
# trace looks up each of its callables in them instead.
DYNAMOS_RULES = ("torch._dynamo.trace_rules", "torch._dynamo.variables.")
_NO_RULES = re.compile(r"(?i).*(_ids|_lazy_module_init|cache|all_subclasses)")
# Instances of these classes are not scanned. Their fields are either settings, which are in the key
# by value, or memoised results.
_OPAQUE_CLASSES = frozenset(
    ("ConfigModule", "JITCallable", "TensorBase", "Module", "Library", "OpOverloadPacket")
)
DEPENDENCIES = ("filelock", "fsspec", "jinja2", "mpmath", "networkx", "setuptools", "tqdm")
_DEEPEST = 6
_MOST_RECORDS = 64  # In a longer table, an entry counts by its identity and not by its fields.
_BOOKKEEPING = ("_dir", "_dispatch_cache", "_member_", "_value2member_map_", "_unhashable_values")
_NATIVE_NAMESPACES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._VF"),
    *("torch.fft", "torch.linalg", "torch.special", "torch.Tensor"),
)
_NATIVE_FUNCTIONS: tuple[type, ...] = (types.BuiltinFunctionType, types.MethodDescriptorType)
_WRAPPERS = (types.MethodType, property, functools.partial, functools.partialmethod)
# Where Triton is not installed, torch's stand-in for `triton.jit` turns each kernel into this.
_KERNEL_WITHOUT_TRITON = ("torch._inductor.runtime.triton_compat", "_raise_error")
_SPELLING = re.compile(r"^(fft|linalg|special)_|(?<=^log)_(?=sigmoid)")

Visit = Callable[["Scanner", Any, Path], bool]


def is_scanned(module_name: str) -> bool:
    return module_name.partition(".")[0] in PACKAGES and not _UNSCANNED.match(module_name)


class Scanner:
    """Adds modules to snapshots. A container goes under the first module that is seen with it."""

    def __init__(self) -> None:
        self.snapshots = {package: Snapshot() for package in PACKAGES}
        self.thread_locals: list[tuple[Path, Any]] = []
        self.foreign: set[int] = set()  # These are the ids of values that are known as patches.
        self.memoised: set[int] = set()  # These are the ids of the code under an `lru_cache`.
        self._modules: set[str] = set()
        self._seen = _tables_of_python()
        # These are about the module that is being added.
        self._snapshot = self.snapshots[PACKAGES[0]]
        self._globals: dict[str, Any] = {}
        self._functions: list[Any] = []
        self._wrappers: list[Any] = []
        self._module, self._is_late = "", False

    def add_new_modules(self, *, is_late: bool) -> None:
        """A module `is_late` if the program may have changed it since its import."""
        self._is_late = is_late
        new = list(itertools.filterfalse(self._modules.__contains__, sys.modules))
        self._modules.update(new)
        for name in (it for it in new if is_scanned(it) or it in _ARITHMETIC):
            if issubclass(type(module := sys.modules.get(name)), types.ModuleType):
                self._add_module(name, module)

    def _add_module(self, name: str, module: Any) -> None:
        if _is_opaque(type(module)):
            return
        self._module, self._globals, self._functions = name, vars(module), []
        self._snapshot = self.snapshots["torch" if name in _ARITHMETIC else name.partition(".")[0]]
        self._walk(Container(self._globals, (name,)))
        self._add_enclosed()
        self._snapshot.add_functions(self._functions)

    def _add_enclosed(self) -> None:
        """Most of torch's rules are reached only through the closure of a decorator."""
        cells, seen = [], self._seen
        for function in (wrappers := self._wrappers):
            for cell in function.__closure__:
                for held in gc.get_referents(cell):
                    if type(held) is types.FunctionType and id(cell) not in seen:
                        seen.add(id(cell))
                        cells.append(cell)
                        if held.__globals__.get("__name__", "").startswith(PACKAGES):
                            self._functions.append(held)
                            wrappers += [held] if held.__closure__ else []
        self._snapshot.add_functions(cells, (CELL,))
        wrappers.clear()

    def _walk(self, container: Container) -> bool:
        contents, path, _ = container
        seen, own_globals, functions = self._seen, self._globals, self._functions
        seen.add(id(contents))
        is_dict = isinstance(contents, dict)
        is_long = len(path) > 1 and len(contents) > _MOST_RECORDS
        suspects = []
        for key, value in list(dict.items(contents) if is_dict else enumerate(contents)):
            visit = _visits[type(value)]
            if visit is None or id(value) in seen or (is_long and visit is Scanner._instance):
                continue
            if visit is Scanner._function and value.__closure__:
                self._wrappers.append(value)
            if visit is Scanner._function and value.__globals__ is own_globals:
                functions.append(value)
                if not self._is_late:
                    continue
            if visit(self, value, (*path, key)):
                suspects.append((key if is_dict else value, id(value) in self.foreign))
        if isinstance(contents, tuple):
            return bool(suspects)
        if suspects:
            self._snapshot.add_suspect(container, suspects)
        else:
            self._snapshot.add(container)
        return False

    def _table(self, table: Any, path: Path, *, is_of_an_instance: bool = False) -> bool:
        is_left_out = (
            len(path) > _DEEPEST
            or (path[0].startswith(_WITHOUT_TABLES) and not _is_a_rule(path))
            or (type(path[-1]) is str and path[-1].startswith(("__", *_BOOKKEEPING)))
            or (type(table) is dict and "__spec__" in table)  # It is some module's.
        )
        return not is_left_out and self._walk(Container(table, path, is_of_an_instance))

    def _function(self, function: Any, path: Path) -> bool:
        if self._is_late or not is_library(function.__globals__.get("__name__") or ""):
            return self._other(function, path) or self._is_under_another_name(function, path)
        return False

    def _method(self, method: Any, path: Path) -> bool:
        if type(inner := method.__func__) is not types.FunctionType:
            return self._other(inner, path)
        if inner.__globals__ is self._globals:
            self._functions.append(inner)
        return self._function(inner, path)

    def _memoising(self, wrapper: Any, path: Path) -> bool:
        if type(inner := wrapper.__wrapped__) is types.FunctionType:
            self.memoised.add(id(inner.__code__))
            self._functions += [inner] if inner.__globals__ is self._globals else []
        return self._other(wrapper, path)

    def _kernel(self, kernel: Any, path: Path) -> bool:
        self._seen.add(id(kernel))
        if KERNEL_SOURCE in vars(kernel):
            self._snapshot.add_functions([kernel], (KERNEL_SOURCE,))
        return False

    def _native(self, function: Any, path: Path) -> bool:
        return self._is_late and (self._other(function, path) or _is_misplaced(function, path))

    def _class(self, cls: Any, path: Path) -> bool:
        module = str(vars(cls).get("__module__", "builtins"))
        if not is_library(module):
            return self._other(cls, path)
        self._seen.add(id(cls))
        if is_mutable(cls) and is_scanned(module):
            (members,) = gc.get_referents(vars(cls))  # This is the dict behind the proxy.
            self._walk(Container(members, (f"{module}.{cls.__qualname__}",)))
        return False

    def _instance(self, obj: Any, path: Path) -> bool:
        fields = object.__getattribute__(obj, "__dict__")
        return id(fields) not in self._seen and self._table(fields, path, is_of_an_instance=True)

    def _operator(self, op: Any, path: Path) -> bool:
        self._seen.add(id(op))
        return self._table(op.py_kernels, (f"torch.ops.{op}", "py_kernels"))

    def _operators(self, namespace: Any, path: Path) -> bool:
        self._seen.add(id(namespace))
        return self._walk(Container(vars(namespace), (namespace.__name__,)))

    def _thread_local(self, local: Any, path: Path) -> bool:
        self._seen.add(id(local))
        if not path[0].startswith(_WITHOUT_TABLES):
            self.thread_locals.append((path, local))
        return False

    def _other(self, value: Any, path: Path) -> bool:
        """Whether it is foreign, and not something that torch has imported."""
        # pytest, for one, loads those of torch's modules that are named like tests.
        module = None if path[1:] == ("__loader__",) else foreign_module(value)
        if module is None or (package := module.partition(".")[0]) in DEPENDENCIES:
            return False
        imported = rf"(?m)^\s*(from|import) {re.escape(package)}\b"
        return id(value) in self.foreign or not re.search(imported, _source_of(self._module))

    def _is_under_another_name(self, function: Any, path: Path) -> bool:
        """Whether one of torch's functions stands where the source does not put it."""
        name, home = path[-1], function.__globals__.get("__name__", "")
        if len(path) != 2 or type(name) is not str or "<" in function.__qualname__:
            return False
        if name in (function.__name__, function.__code__.co_name) or not is_scanned(home):
            return False
        if (home, function.__name__) == _KERNEL_WITHOUT_TRITON:
            return False
        source = _source_of(self._module)
        is_named = any(text in source for text in (f"def {name}(", f"import {name}\n"))
        is_bound = any(text in source for text in (f"{name} = ", f"{name}: ", f'"{name}"'))
        return (is_named and not is_bound) or _is_misplaced(function, path)


def _is_a_rule(path: Path) -> bool:
    return path[0].startswith(DYNAMOS_RULES) and not _NO_RULES.fullmatch(str(path[1]))


def _is_misplaced(function: Any, path: Path) -> bool:
    """In the namespaces of torch's operators, each public function stands under its own name."""
    if len(path) != 2 or path[0] not in _NATIVE_NAMESPACES:
        return False
    name, own_name = path[1], function.__name__
    return name not in (own_name, _SPELLING.sub("", own_name)) and "_" not in (name[0], own_name[0])


@functools.cache
def home_of(module_name: str, name: str) -> str:
    """The name of a global in the module that defines it. Others may have imported it before."""
    members = getattr(sys.modules.get(module_name), "__dict__", {})
    if name in members:
        value = members[name]
        holders = (
            (other, alias)
            for other, module in list(sys.modules.items())
            if other.startswith(PACKAGES) and type(module) is types.ModuleType
            for alias, held in list(vars(module).items())
            if held is value
        )
        for other, alias in itertools.chain([(module_name, name)], holders):
            if re.search(rf"(?m)^{alias}(:| = (?![\w.]+$))", _source_of(other)):
                return f"{other}.{alias}"
    return f"{module_name}.{name}"


def _tables_of_python() -> set[int]:
    """torch holds a few of these, such as `sys.modules`, which change with all that is imported."""
    modules = (sys.modules.get(name) for name in sys.stdlib_module_names)
    values = (value for module in modules for value in getattr(module, "__dict__", {}).values())
    return {id(value) for value in values if issubclass(type(value), dict | list | set)}


@functools.lru_cache(maxsize=1)
def _source_of(module_name: str) -> str:
    with contextlib.suppress(OSError, KeyError, TypeError):
        if (file := File(vars(sys.modules[module_name])["__file__"])).suffix == ".py":
            return file.read_text(encoding="utf-8")
    return ""


def _is_opaque(kind: type) -> bool:
    return any(base.__name__ in _OPAQUE_CLASSES for base in kind.__mro__)


class _Visits(dict[type, Visit | None]):
    """How to look at a value of each type. A visit returns whether the value is a patch."""

    def __missing__(self, kind: type) -> Visit | None:
        visit = self._choose(kind)
        if is_library(str(kind.__module__)):  # A foreign class is not kept alive.
            self[kind] = visit
        return visit

    @staticmethod
    def _choose(kind: type) -> Visit | None:
        names = {base.__name__ for base in kind.__mro__}
        module = str(kind.__module__)
        if issubclass(kind, type):
            return Scanner._class
        if not is_library(module):
            return Scanner._other
        if issubclass(kind, _thread._local | contextvars.ContextVar):
            return Scanner._thread_local
        if issubclass(kind, dict | list | set | tuple):
            return Scanner._table
        if "JITCallable" in names:
            return Scanner._kernel
        if "OpOverload" in names or "_OpNamespace" in names:
            return Scanner._operator if "OpOverload" in names else Scanner._operators
        is_open = is_scanned(module) and kind.__dictoffset__ and not _is_opaque(kind)
        return Scanner._instance if is_open and not issubclass(kind, types.ModuleType) else None


_visits = _Visits({types.FunctionType: Scanner._function})
_visits.update(dict.fromkeys((staticmethod, classmethod), Scanner._method))
_visits.update(dict.fromkeys(_NATIVE_FUNCTIONS, Scanner._native))
_visits.update(dict.fromkeys(_WRAPPERS, Scanner._other))
_visits[functools._lru_cache_wrapper] = Scanner._memoising
