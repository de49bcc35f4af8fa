"""How long the compiler took for each kernel, and for the precompiled header that they share."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from cachekit import Cache, Layer

LAYER = Layer("build_times")
_unlinked = threading.local()  # A thread may build object files before it links them.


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


@LAYER.wrap("torch._inductor.codecache:_precompile_header")
def _precompile_header(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Times the precompiled header."""
    started = time.monotonic()
    try:
        return original(*args, **kwargs)
    finally:
        cache.state(HeaderTime).seconds += time.monotonic() - started


@LAYER.wrap("torch._inductor.cpp_builder:CppBuilder.build")
def _build(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Times the build of a kernel."""
    started = time.monotonic()
    result = original(self, *args, **kwargs)
    if not (self._aot_mode or self._precompiling or self._preprocessing):
        seconds = vars(_unlinked).pop("seconds", 0.0) + time.monotonic() - started
        if not self._do_link:
            _unlinked.seconds = seconds
            return result
        with contextlib.suppress(OSError):
            _note_beside(self.get_target_file_path()).write_text(str(seconds))
    return result
