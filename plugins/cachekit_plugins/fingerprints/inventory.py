"""All that sets this process's compiler apart from a pristine torch and Triton.

Each *root* has a name and a value, such as a patched function or a pass. A key has every name, with
what can be seen of the value from outside. The code behind it counts only if the compile runs it.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from cachekit import digest_facts
from cachekit.provisional import op_registrations, origins, pristine
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import custom_ops, libraries, packages, places, torch_settings
from cachekit_plugins.fingerprints.reading import Reading
from cachekit_plugins.fingerprints.unaccounted import RegisteredUnseen, Unaccounted

OP, LOWERING = "op ", "lowering of the op "
_MOST_NAMED = 200
OPAQUE = "not accounted for, if it runs"

_arguments: ContextVar[Mapping[str, Any] | None] = ContextVar("cachekit_arguments", default=None)
# The layer `inventory` sets these from the cache's settings.
vouched_for: set[str] = set()


class Inventory:
    """The roots that one kind of artifact may depend on."""

    def __init__(self, found: places.Places, roots: Mapping[str, Any]) -> None:
        patched = {f"patched {name}": values for name, values in found.values.items()}
        self.roots = {**patched, **roots}
        self._copies = {f"patched {name}" for name in found.copies}
        self._patched = patched.keys() - self._copies
        self._places = found
        self._in_the_key: frozenset[str] = frozenset()

    def facts(self) -> dict[str, str]:
        """An untouched torch has none, for a graph with only its own operators."""
        names = sorted(self.roots.keys() - self._copies)
        found = {name: self._reading(name).surface[:16] for name in names}
        # An entry's header has room for only so many.
        rest = {
            name: found.pop(name) for name in sorted(self._patched & found.keys())[_MOST_NAMED:]
        }
        return found | ({"other patches": digest_facts(rest)} if rest else {})

    def in_full(self) -> dict[str, str]:
        """Like `facts`, with all the code, for a key that has no room for conditions."""
        found = {}
        for name in self.roots.keys() - self._copies:
            reading = self._reading(name)
            reading.enter_all()
            try:
                found[name] = (
                    OPAQUE if reading.reads_variables or reading.leaves else reading.digest()[:16]
                )
            except RegisteredUnseen:
                raise
            except Unaccounted:
                found[name] = OPAQUE
        return found

    def has_unread_code(self) -> bool:
        """Whether a package may count by its files alone."""
        return bool(vouched_for) or any(
            any(_packages_with_a_uuid(it)) for it in self.roots.values()
        )

    def with_roots(self, roots: Mapping[str, Any]) -> "Inventory":
        self.roots.update(roots)
        return self

    def trusting(self, package: str) -> "Inventory":
        """Take a package's code for known, where the key has its source."""
        self._in_the_key = frozenset([package])
        return self

    def has_the_patches_of(self, other: "Inventory") -> bool:
        ours, theirs = (
            {name: list(map(id, held)) for name, held in it.roots.items() if name in it._patched}
            for it in (self, other)
        )
        return ours == theirs

    def only(self, is_wanted: Callable[[str], object]) -> "Inventory":
        part = copy.copy(self)
        part.roots = {name: value for name, value in self.roots.items() if is_wanted(name)}
        return part

    def readings_of(self, name: str) -> list[Reading]:
        """A pass of an installed package has a second one, in which its package is vouched for."""
        declared = set(_packages_with_a_uuid(self._value_of(name))) - vouched_for
        return [self._reading(name), *([self._reading(name, declared)] if declared else [])]

    def _reading(self, name: str, also_vouched: Collection[str] = ()) -> Reading:
        vouched = {*vouched_for, *also_vouched, *self._in_the_key}
        return Reading(self._value_of(name), vouched, self._places, self._in_the_key)

    def _value_of(self, name: str) -> Any:
        """An entry may name an operator that only its own backward has brought into a graph."""
        if name in self.roots or not name.startswith((OP, LOWERING)):
            return self.roots[name]
        op = sys.modules["torch"].ops
        try:
            for part in name.rpartition(" ")[2].split("."):
                op = getattr(op, part)
        except AttributeError:
            raise LookupError(name) from None
        return rules_of(name, custom_ops.overloads(op), self._places.filed)


def rules_of(name: str, ops: list[Any], filed: Mapping[int, Any]) -> Any:
    """After autograd, the graph shows what most rules did, and only those still to run count."""
    if name.startswith(OP):
        return ops
    rules = map(custom_ops.rules_of, ops)
    entries = [filed.get(id(key)) for op in ops for key in (op, op.overloadpacket)]
    return [[(it.signature, it.lowering, it.run_time) for it in rules], entries]


def of_process(packages: tuple[str, ...] = pristine.PACKAGES) -> Inventory:
    return Inventory(places.find(packages), {})


def of_compile(
    kind: str, ops: Mapping[str, list[Any]] | None = None, more: Mapping[str, Any] | None = None
) -> Inventory:
    """`ops` are the custom operators of a graph of this kind, and `more` its other roots."""
    found, prefix = places.find(for_dynamo=kind == "trace"), LOWERING if kind == "fx" else OP
    roots = {
        **dict(torch_settings.code(kind)),
        **dict(_kernels()),
        **dict(_modes()),
        **((_arguments.get() or {}) if kind != "fx" else {}),
        **{prefix + name: rules_of(prefix, it, found.filed) for name, it in (ops or {}).items()},
        **(more or {}),
    }
    return Inventory(found, roots)


@contextlib.contextmanager
def given(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Count these arguments of a compile among its roots."""
    with setting(_arguments, {f"argument {name}": value for name, value in arguments.items()}):
        yield


def _kernels() -> Iterator[tuple[str, Any]]:
    """Those that the program has given to torch's own operators."""
    for registration in custom_ops.overrides(op_registrations.version()):
        yield f"kernel {registration}", op_registrations.kernel(registration)


def _modes() -> Iterator[tuple[str, Any]]:
    torch = sys.modules["torch"]
    stacks = {
        "torch function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    }
    for name, stack in stacks.items():
        if foreign := list(filter(libraries.has_user_code, stack)):
            yield name, foreign


def _packages_with_a_uuid(value: Any) -> Iterator[str]:
    for item in value if type(value) in (list, tuple) else [value]:
        module = origins.foreign_module(item) if hasattr(type(item), "uuid") else None
        if module and packages.is_installed(package := module.partition(".")[0]):
            yield package
