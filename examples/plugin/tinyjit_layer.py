"""A layer that caches what `tinyjit` builds."""

from pathlib import Path
from typing import Any

from cachekit import Cache, Files, Kind, Layer, hookimpl

LIBRARY = Kind("tinyjit", depends_on=("host", "c_compiler"))
LAYER = Layer("tinyjit", kinds=[LIBRARY])


@LAYER.wrap("tinyjit:build")
def build(cache: Cache, tinyjit: Any, original: Any, source: str, library: Path) -> None:
    """Serves the library, or has it built once for the fleet."""

    def identify() -> list[str | bytes]:
        return [source, Path(tinyjit.__file__).read_bytes()]  # The compiler's options are in there.

    def restore(files: Files) -> None:
        library.write_bytes(files["library"])

    with cache.claim(LIBRARY, library.name, identify, restore) as claim:
        if not claim.hit:
            original(source, library)
            claim.store(lambda: {"library": library.read_bytes()})


@hookimpl
def cachekit_layers() -> list[Layer]:
    return [LAYER]
