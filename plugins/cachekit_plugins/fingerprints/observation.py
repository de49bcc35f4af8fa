"""Watches which of the inventory's code a compile runs, and checks that on the reader's side."""

import collections
import contextlib
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from cachekit.provisional import messages, pristine
from cachekit_plugins.fingerprints import (
    custom_ops,
    local_imports,
    places,
    tripwires,
    untraced_calls,
    variables,
)
from cachekit_plugins.fingerprints.inventory import LOWERING, OP, Inventory
from cachekit_plugins.fingerprints.reading import Reading
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

# They consist of plain values, so that a torch without cachekit can load a graph that has them.
Conditions = dict[str, Any]
UNACCOUNTED = "unaccounted"

# This is foreign code that ran under a memoising function of torch's, so later compiles depend on
# it without running it.
_remembered_by_torch: dict[int, Any] = {}


class Observation:
    """What one entry's compile has run so far. It watches only between `start` and `stop`."""

    def __init__(self, inventory: Inventory, *, is_traced: bool = False) -> None:
        """A compile `is_traced` if Dynamo is at work during it, and may meet the same objects."""
        self.inventory, self._is_traced = inventory, is_traced
        # A pass gets a second fingerprint by its `uuid`, for when its code cannot be accounted for.
        self._readings = {name: inventory.readings_of(name) for name in inventory.roots}
        self._waiting: dict[int, list[tuple[Reading, int]]] = collections.defaultdict(list)
        self._triggers: dict[int, Any] = {}
        self._known: dict[Reading, set[int]] = collections.defaultdict(set)
        self._used = dict(_remembered_by_torch)
        self._stop_watching_imports: Callable[[], None] = lambda: None
        self._edits = (
            places.edits(is_whole=not is_traced) if is_traced or not self.is_empty else None
        )
        self._operators: set[str] | None = None
        self._queue: collections.deque[Any] = collections.deque()
        self._busy = threading.Lock()
        self.is_watching = self._sees_variables = False
        self._blind: set[Reading] = set()  # These may have read variables that were not seen.
        self._variables = variables.Reads()
        self._failure = ""

    @property
    def is_empty(self) -> bool:
        return not any(it.leaves or it.steps or it.is_unwatchable for it in self._each())

    @property
    def what_ran(self) -> list[str]:
        firsts = ((name, readings[0]) for name, readings in self._readings.items())
        return [name for name, reading in firsts if reading.steps or reading.is_unwatchable]

    def has_seen(self, code: types.CodeType) -> bool:
        """Whether it is the code of a function whose use is among the conditions."""
        functions = (it for it in self._used.values() if type(it) is types.FunctionType)
        return any(tripwires.real_code(function) is code for function in functions)

    def may_have_asked_for_the_gpu(self) -> bool:
        """Only rules and untraced calls get mere tensors. A pass sees the device in each node."""
        firsts = ((name, self._readings[name][0]) for name in self.what_ran)
        ran = {name: it for name, it in firsts if not it.has_run_only_known_code()}
        of_tensors = (OP, LOWERING, untraced_calls.ROOT)
        others = (it for name, it in ran.items() if not name.startswith(of_tensors))
        return any(it.codes for it in others) or any(it.may_know_the_gpu() for it in ran.values())

    def start(self) -> None:
        self.is_watching = True
        if not self.is_empty:
            self._stop_watching_imports = local_imports.watch()
            self._operators = None if self._is_traced else custom_ops.defined()
        with self._busy, self._keeping_errors():
            for trigger in list(self._triggers.values()):
                self._listen(trigger)
            for reading in self._each():
                self._watch_new_leaves(reading)
        self._work_off()
        if not self._is_traced:
            self.see_variables(True)

    def see_variables(self, is_wanted: bool) -> None:
        """Dynamo traces the methods of `os.environ`, so they are watched only outside of it."""
        variables.stop_listening(self._on_variable)
        self._sees_variables = is_wanted and not self.is_empty
        if self._sees_variables:
            variables.listen(self._on_variable)

    def stop(self) -> None:
        self.is_watching = False
        self._stop_watching_imports()
        tripwires.stop_listening(self._on_use)
        self.see_variables(False)

    def refuse(self, why: str) -> None:
        self._failure = self._failure or why

    def _refuse_if_patched(self) -> None:
        """A hit would not make a patch that the compile has made, and the key does not have it."""
        if self._edits is not None:
            new = places.edits(is_whole=not self._is_traced) - self._edits
            if new:
                self.refuse(f"{min(new)[0]} was patched after its compile had begun")
        if self._operators is not None and (added := custom_ops.defined() - self._operators):
            self.refuse(f"the op {min(added)} was defined after its compile had begun")

    def conditions(self) -> Conditions:
        """What a reader has to match. With `UNACCOUNTED` among them, no reader does."""
        with self._busy, self._keeping_errors(), variables.unseen():
            for reading in self._each():
                self._enter_late_imports(reading)
        self._refuse_if_patched()
        ran = {}
        try:
            with tripwires.lifted():  # Our own reads must not count as the compile's.
                ran = {name: self._condition(name, self._readings[name]) for name in self.what_ran}
        except Unaccounted as error:
            self.refuse(str(error))
        if self._failure:
            return {UNACCOUNTED: self._failure}
        return {"ran": ran, "variables": self._variables.digests()} if ran else {}

    def _enter_late_imports(self, reading: Reading) -> None:
        """A module that the compile has imported was not watched, so all that it offers counts."""
        if late := reading.loaded_imports():
            reading.may_import |= late
            reading.enter_all(but=reading.leaves.keys() - late)
            if reading.reads_variables:
                self._blind.add(reading)

    def _condition(self, name: str, readings: list[Reading]) -> dict[str, Any]:
        errors = []
        for choice, reading in enumerate(readings):
            try:
                if reading in self._blind:
                    raise Unaccounted("it reads a variable whose name is computed")
                if copied := self._variables.copied_by & reading.packages - reading.vouched:
                    raise Unaccounted(f"{min(copied)} goes through all of os.environ")
                digest = reading.digest()
                if not reading.packages & reading.vouched:
                    _require_no_memory(reading, self.inventory.readings_of(name)[choice])
                done = {"steps": list(reading.steps), "imports": sorted(reading.may_import)}
                return {"reading": choice, **done, "digest": digest}
            except Unaccounted as error:
                errors.append(f"{name}: {error}")
        raise Unaccounted(errors[-1])

    def _each(self) -> Iterator[Reading]:
        return (reading for readings in self._readings.values() for reading in readings)

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """This runs inside the foreign code's call, which must go on as it would."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the entry is not shared
            is_known = isinstance(error, Unaccounted)
            self.refuse(
                str(error)
                if is_known
                else f"its code was not followed ({messages.error_text(error)})"
            )

    def _watch_new_leaves(self, reading: Reading) -> None:
        for number in sorted(reading.loaded_imports() - self._known[reading]):
            reading.enter(number)
        for number in sorted(reading.leaves.keys() - self._known[reading]):
            self._known[reading].add(number)
            leaf = reading.leaves[number]
            for trigger in reading.triggers_of(leaf, with_reads=not self._is_traced):
                self._waiting[id(trigger)].append((reading, number))
                if id(trigger) in self._used:
                    self._queue.append(trigger)
                elif id(trigger) not in self._triggers:
                    self._triggers[id(trigger)] = trigger
                    self._listen(trigger)

    def _listen(self, trigger: Any) -> None:
        try:
            if self.is_watching:
                tripwires.listen(trigger, self._on_use)
        except Exception:  # noqa: BLE001 - what cannot be watched is taken for used
            self._queue.append(trigger)

    def _on_use(self, trigger: object) -> None:
        if any(
            pristine.is_memoised(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            _remembered_by_torch[id(trigger)] = trigger
        self._queue.append(trigger)
        self._work_off()

    def _work_off(self) -> None:
        # Reading one function may import a module and so run another, which is queued to avoid
        # recursion.
        while self._queue and self._busy.acquire(blocking=False):
            try:
                with self._keeping_errors(), variables.unseen():
                    self._enter(self._queue.popleft())
            finally:
                self._busy.release()

    def _enter(self, trigger: Any) -> None:
        self._used[id(trigger)] = trigger
        self._triggers.pop(id(trigger), None)
        for reading, number in self._waiting.pop(id(trigger), ()):
            if number in reading.leaves:
                reading.enter(number)
                self._watch_new_leaves(reading)
                if reading.reads_variables and self._is_traced and not self._sees_variables:
                    self._blind.add(reading)

    def _on_variable(self, package: str, name: str | None) -> None:
        if any(package in reading.packages for reading in self._each()):
            self._variables.note(package, name)


def _require_no_memory(before: Reading, after: Reading) -> None:
    """A hit runs no code, so later compiles would go by a state that the code has left behind."""
    after.may_import = before.may_import
    with variables.unseen(), tripwires.lifted(), contextlib.suppress(LookupError):
        for number, _ in before.steps:
            after.enter(number)
    changed = {name for name, values in after.state.items() if before.state.get(name) != values}
    # Code asks for a new attribute in ways that do not show as a read, such as `hasattr`.
    if remembered := changed & (before.consulted | (before.names - before.state.keys())):
        raise Unaccounted(f"it has changed {min(remembered)}, which it may also go by")
    if not changed and (before.surface, before.steps) != (after.surface, after.steps):
        raise Unaccounted("it has changed something that it can reach")


def first_unmet(conditions: Conditions, inventory: Inventory) -> str | None:
    """Why the code in this process might not do what the writer's did."""
    if UNACCOUNTED in conditions:
        return str(conditions[UNACCOUNTED])
    changed = first_changed(conditions, inventory)
    return changed and f"{changed} differs"


def first_changed(conditions: Conditions, inventory: Inventory) -> str | None:
    if changed := variables.first_changed(conditions["variables"]):
        return f"the variable {changed}"
    # Where the writer's compile has imported a module, the same code here would do so too.
    edits = places.edits() if any(it["imports"] for it in conditions["ran"].values()) else None
    for name, condition in conditions["ran"].items():
        try:
            with variables.unseen():
                reading = inventory.readings_of(name)[condition["reading"]]
                reading.may_import = set(condition["imports"])
                if not _is_met(reading, condition):
                    return str(name)
        except (Unaccounted, LookupError):
            return str(name)
    new = None if edits is None else places.edits() - edits
    return min(new)[0] if new else None


def _is_met(reading: Reading, condition: dict[str, Any]) -> bool:
    for number, expected in condition["steps"]:
        reading.enter(number)
        if reading.steps[-1][1] != expected:
            return False
    return bool(reading.digest() == condition["digest"])
