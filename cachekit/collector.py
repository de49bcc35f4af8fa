"""Keeps the garbage collector out of a warm start, where it takes long and frees little."""

import contextlib
import gc
from collections.abc import Iterator

# Python 3.12 starts with a few hundred frozen objects. A user's `gc.freeze()` leaves far more.
_FROZEN_BY_PYTHON = 10_000
_SPARING_THRESHOLD = 100_000  # New objects between collections: about 15 MB.

_usual_threshold: list[int] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            # Moves the new objects to the oldest generation unvisited. Otherwise the collections
            # that we skipped would only come later.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


@contextlib.contextmanager
def sparing() -> Iterator[None]:
    """Collect seldom, until the block ends or `stop_sparing` is called."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _SPARING_THRESHOLD:
        yield
        return
    _usual_threshold.append(usual)
    gc.set_threshold(_SPARING_THRESHOLD)
    try:
        yield
    finally:
        stop_sparing()


def stop_sparing() -> None:
    """Before a real compile, whose garbage may hold large tensors."""
    with contextlib.suppress(IndexError):
        usual = _usual_threshold.pop()
        if gc.get_threshold()[0] == _SPARING_THRESHOLD:  # Or somebody has set their own.
            gc.set_threshold(usual)
