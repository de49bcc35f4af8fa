"""Hashes Triton's library on a thread, and hands the result to Triton's own `triton_key`.

The library has 500 MB. The rest of the key is many small files, and a thread would wait for the
interpreter's lock at each of those.
"""

import contextlib
import hashlib
import os
import sys
import threading
from types import SimpleNamespace
from typing import Any

from cachekit import Seams

_CHUNK_BYTES = 1 << 24
_started = threading.Lock()


class _Library(threading.Thread):
    """The hash of the library. It also stands for the open file, and for all of its bytes."""

    def __init__(self, path: str) -> None:
        super().__init__(name="cachekit-hash", daemon=True)
        self.path, self.hasher, self._is_read = path, None, False

    def run(self) -> None:
        hasher, chunk = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
        with contextlib.suppress(OSError), open(self.path, "rb", buffering=0) as file:
            while size := file.readinto(chunk):
                hasher.update(chunk[:size])
            self.hasher = hasher  # type: ignore[assignment]

    def read(self, _: int) -> object:
        was_read, self._is_read = self._is_read, True
        return b"" if was_read else self


class _OfTheLibrary:
    """Stands for a new `sha256`. It takes nothing but the library, and that only once."""

    def update(self, library: _Library) -> None:
        if vars(self) or library.hasher is None:
            raise TypeError("Triton hashes its library in another way")
        self.hexdigest = library.hasher.hexdigest


_waiting: list[_Library] = []


def start() -> None:
    library = getattr(sys.modules.get("triton._C.libtriton"), "__file__", None)
    if library and "triton.runtime.cache" in sys.modules and _started.acquire(blocking=False):
        _waiting.append(thread := _Library(library))
        thread.start()


def finish() -> None:
    """Have Triton work out its key, which it then remembers."""
    if not _waiting:
        return
    library, caller = _waiting.pop(), threading.get_ident()
    library.join()

    def open_file(path: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == caller and os.path.samefile(path, library.path):
            return contextlib.nullcontext(library)
        return open(path, *args, **kwargs)

    def sha256(*data: Any) -> Any:
        is_new = not data and threading.get_ident() == caller
        return _OfTheLibrary() if is_new else hashlib.sha256(*data)

    module, seams = sys.modules["triton.runtime.cache"], Seams()
    seams.set(module, "open", open_file)
    seams.set(module, "hashlib", SimpleNamespace(**{**vars(hashlib), "sha256": sha256}))
    with contextlib.suppress(Exception):  # It then starts over when torch asks for it.
        module.triton_key()
    seams.undo()


os.register_at_fork(after_in_child=_waiting.clear)
