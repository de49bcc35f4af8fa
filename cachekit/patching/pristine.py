"""Where torch and Triton differ from what their own code has made of them.

Each module goes into a snapshot as soon as it is imported. torch also changes itself, as it imports
and as it compiles. So a change counts if the program has made it, or if its value is foreign code.

This is in the core because it has to start with `import torch`, before any plugin is loaded.
"""

import _thread
import contextlib
import contextvars
import gc
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from cachekit.errors import CachekitError
from cachekit.patching.import_watch import around_imports
from cachekit.patching.origins import has_user_code, is_library
from cachekit.patching.scanning import (
    DEPENDENCIES,
    DYNAMOS_RULES,
    PACKAGES,
    Scanner,
    home_of,
    is_scanned,
)
from cachekit.patching.seams import ABSENT
from cachekit.patching.snapshot import Change, Item
from cachekit.util.messages import error_text

__all__ = [
    "ABSENT",
    "DEPENDENCIES",
    "DYNAMOS_RULES",
    "PACKAGES",
    "Change",
    "Item",
    "at_rest",
    "changes",
    "edits",
    "home_of",
    "is_memoised",
    "program_at_work",
    "start_watching",
    "torch_at_work",
]


class _Watch:
    """The snapshots of this process, and how many calls of torch's are under way."""

    def __init__(self, *, is_late: bool) -> None:
        self.scanner = Scanner()
        self.lock = threading.RLock()
        self.working = self.importing = self.pauses = 0
        self.failure = ""
        self.hand_overs = 0  # This counts the times that control has passed to or from torch.
        self.edited: dict[str, list[Change]] = {}  # These functions have other code or defaults.
        with self.looking():
            self.scanner.add_new_modules(is_late=is_late)

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """A look runs inside the program's imports, so an error is kept until a key is made."""
        # Scanning makes no garbage, so a collection during it would walk all of torch for nothing.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with self.lock:
                yield
        except Exception as error:  # noqa: BLE001 - nothing is shared from now on
            self.failure = error_text(error)
        finally:
            if was_collecting:
                gc.enable()

    def refresh(self, packages: tuple[str, ...] = PACKAGES) -> None:
        for package in packages:
            self.scanner.snapshots[package].refresh(by_the_program=not self.working)

    def hand_over(self, step: int, *, is_import: bool, is_over: bool = False) -> None:
        """Where control passes between the program and torch, settle what each has done."""
        with self.looking():
            was_working, scanner = self.working > 0, self.scanner
            self.hand_overs += 1
            try:
                if was_working != (self.working + step > 0):
                    self.refresh()
                    self.edited.clear()
                    snapshots = scanner.snapshots.values()
                    for snapshot in snapshots if was_working else ():
                        snapshot.accept(is_import=is_import, is_over=is_over)
            finally:
                self.working += step
                self.importing += step if is_import else 0
            # New modules are scanned only after the outermost import, when none is half made.
            if is_import and not self.importing:
                found = (change for it in scanner.snapshots.values() for change in it.changes())
                scanner.foreign = {id(change.value) for change in found}
                scanner.add_new_modules(is_late=False)


_watch: _Watch | None = None
_looked: contextvars.ContextVar[set[tuple[str, int]]] = contextvars.ContextVar("cachekit_looked")


def start_watching(*, is_late: bool) -> Callable[[], None]:
    """Returns the function that stops it. `is_late` if the program has run since `import torch`."""
    global _watch
    _watch = _Watch(is_late=is_late)
    cancels = [
        around_imports(is_scanned, lambda: _handed_over(1, is_import=True)),
        around_imports(_is_foreign_to_a_compile, program_at_work),
    ]

    def stop() -> None:
        global _watch
        for cancel in cancels:
            cancel()
        _watch = None

    return stop


def _is_foreign_to_a_compile(module_name: str) -> bool:
    is_compiling = _watch is not None and _watch.working > 0 and not _watch.importing
    is_torchs = module_name.partition(".")[0] in (*DEPENDENCIES, *sys.stdlib_module_names)
    return is_compiling and not is_torchs and not is_library(module_name)


@contextlib.contextmanager
def _handed_over(step: int, *, is_import: bool = False) -> Iterator[None]:
    watch = _watch
    if watch is None or not step:
        yield
        return
    watch.hand_over(step, is_import=is_import)
    watch.pauses += step < 0
    try:
        yield
    finally:
        watch.pauses -= step < 0
        watch.hand_over(-step, is_import=is_import, is_over=not is_import and not watch.pauses)


def torch_at_work() -> contextlib.AbstractContextManager[None]:
    """Wrap a call in which torch compiles."""
    return _handed_over(1)


def program_at_work() -> contextlib.AbstractContextManager[None]:
    """Wrap a call by which torch hands a whole stage of a compile to the program."""
    return _handed_over(-_watch.working if _watch else 0)


@contextlib.contextmanager
def at_rest() -> Iterator[None]:
    """Wrap work that changes nothing in torch. Its keys share one look, until the next import."""
    reset = _looked.set(set())
    try:
        yield
    finally:
        _looked.reset(reset)


def is_memoised(code: types.CodeType) -> bool:
    """Whether it is that of a function of torch's which keeps its results."""
    return _watch is not None and id(code) in _watch.scanner.memoised


def edits(*, with_unsettled: bool) -> list[Change]:
    """The changes in namespaces and tables. An unsettled one may be torch's, and undone soon."""
    found: list[Change] = []
    if watch := _watch:
        with watch.looking():
            watch.refresh()
            for snapshot in watch.scanner.snapshots.values():
                found += snapshot.changes(with_unsettled=with_unsettled)
    return found


def changes(packages: tuple[str, ...] = PACKAGES) -> list[Change]:
    watch = _watch or _Watch(is_late=True)
    found: list[Change] = []
    with watch.looking():
        looked = _looked.get(set())
        watch.refresh(tuple(it for it in packages if (it, watch.hand_overs) not in looked))
        looked.update((package, watch.hand_overs) for package in packages)
        for package in packages:
            snapshot = watch.scanner.snapshots[package]
            if package not in watch.edited or not watch.working:
                watch.edited[package] = list(snapshot.edited_functions())
            found += (*snapshot.changes(), *watch.edited[package])
        found += (
            Change((*path, name), value)
            for path, local in watch.scanner.thread_locals
            for name, value in _of_this_thread(local).items()
            if path[0].startswith(packages) and has_user_code(value)
        )
    if watch.failure:
        raise CachekitError(f"torch's modules could not be looked into: {watch.failure}")
    return found


def _of_this_thread(local: Any) -> dict[str, Any]:
    if isinstance(local, contextvars.ContextVar):
        return {"value": local.get(None)}
    return dict(_thread._local.__getattribute__(local, "__dict__"))


def _after_fork() -> None:
    if _watch:
        _watch.lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
