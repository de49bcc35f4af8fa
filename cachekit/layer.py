"""A layer caches one kind of artifact. This attaches each to torch or Triton when they load."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from cachekit.errors import CachekitError
from cachekit.import_watch import when_imported
from cachekit.messages import describe, warn_once
from cachekit.seams import SeamMismatch, Seams

if TYPE_CHECKING:
    from cachekit.cache import Cache

Attach = Callable[["Cache", ModuleType, Seams], None]


@dataclass(frozen=True)
class Layer:
    """`attach` maps a module's name to `function(cache, module, seams)`, called once it is loaded.

    If one of them raises, this layer is turned off, and so is each layer that `needs` it.
    """

    name: str
    attach: Mapping[str, Attach]
    needs: Sequence[str] = ()


class AttachedLayers:
    def __init__(self, cache: Cache, layers: Sequence[Layer]) -> None:
        self._cache = cache
        self._layers = layers
        self._seams = {
            layer.name: Seams(functools.partial(self._fail_in_use, layer.name)) for layer in layers
        }
        self._cancel: list[Callable[[], None]] = []
        self.turned_off: dict[str, str] = {}

    def attach(self) -> None:
        for layer in self._layers:
            if missing := [name for name in layer.needs if name not in self._seams]:
                self._fail(layer.name, f"it needs the layer {missing[0]}")
            for module_name, attach in layer.attach.items():
                callback = functools.partial(self._attach_one, layer, attach)
                self._cancel.append(when_imported(module_name, callback))

    def detach(self) -> None:
        for cancel in self._cancel:
            cancel()
        for seams in reversed(self._seams.values()):
            seams.undo()

    def _attach_one(self, layer: Layer, attach: Attach, module: ModuleType) -> None:
        if layer.name in self.turned_off:
            return
        try:
            attach(self._cache, module, self._seams[layer.name])
        except Exception as error:  # noqa: BLE001 - this runs inside the user's import
            cause = str(error) if isinstance(error, SeamMismatch) else describe(error)
            self._fail(layer.name, cause)

    def _fail_in_use(self, name: str, error: Exception) -> None:
        if self._cache.settings.strict:
            raise CachekitError(f"the layer {name} failed: {describe(error)}") from error
        self._fail(name, describe(error))

    def _fail(self, name: str, cause: str) -> None:
        if names := self._turn_off(name, cause):
            warn_once(
                f"layer {name}",
                f"turned off {', '.join(names)}, which cannot work with this torch or Triton: "
                f"{cause}. A newer cachekit may support it.",
            )

    def _turn_off(self, name: str, cause: str) -> list[str]:
        if name in self.turned_off:
            return []
        self.turned_off[name] = cause
        self._seams[name].undo()
        names = [name]
        for layer in self._layers:
            if name in layer.needs:
                names += self._turn_off(layer.name, f"it needs the layer {name}")
        return names
