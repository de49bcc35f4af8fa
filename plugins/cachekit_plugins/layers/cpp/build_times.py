"""How long the compiler took for each kernel, and for the precompiled header that they share."""

import contextlib
import threading
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Seams


class HeaderTime:
    """The seconds that this process has spent on precompiled headers."""

    seconds = 0.0


def _note_beside(library: str) -> Path:
    return Path(f"{library}.seconds")


def of(library: str) -> float:
    """The time is kept on disk, since another rank may have been the one to build the library."""
    with contextlib.suppress(OSError, ValueError):
        return float(_note_beside(library).read_text())
    return 0.0


def attach_header(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def precompile_header(original: Any, *args: Any, **kwargs: Any) -> Any:
        started = time.monotonic()
        try:
            return original(*args, **kwargs)
        finally:
            cache.state(HeaderTime).seconds += time.monotonic() - started

    seams.wrap(codecache, "_precompile_header", precompile_header)


def attach_builder(cache: Cache, cpp_builder: ModuleType, seams: Seams) -> None:
    unlinked = threading.local()  # A thread may build object files before it links them.

    def build(original: Any, self: Any) -> None:
        started = time.monotonic()
        original(self)
        if self._aot_mode or self._precompiling or self._preprocessing:
            return
        seconds = vars(unlinked).pop("seconds", 0.0) + time.monotonic() - started
        if not self._do_link:
            unlinked.seconds = seconds
            return
        with contextlib.suppress(OSError):
            _note_beside(self.get_target_file_path()).write_text(str(seconds))

    seams.wrap(cpp_builder.CppBuilder, "build", build)
