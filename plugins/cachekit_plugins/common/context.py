"""Passes a value from one patch to those that are called inside it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    reset = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(reset)
