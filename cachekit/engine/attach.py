"""Attaches each layer when its modules load, and turns off those that fail or are not wanted."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from cachekit.api.cache import Cache
from cachekit.api.events import Event
from cachekit.api.layer import Layer
from cachekit.api.patches import Patch
from cachekit.config.parsing import did_you_mean
from cachekit.errors import CachekitError, NoCache, Refused
from cachekit.patching.import_watch import when_imported
from cachekit.patching.seams import SeamMismatch, Seams
from cachekit.util.messages import error_text, warn_once
from cachekit.util.reasons import Miss, Skip

_DISABLED = "CACHEKIT_DISABLE_LAYERS names it"


class AttachedLayers:
    """The layers of one cache. `turned_off` has the cause for each that is not at work."""

    def __init__(self, cache: Cache, layers: Sequence[Layer]) -> None:
        self._cache = cache
        self._layers = layers
        self._seams = {
            layer.name: Seams(
                functools.partial(self._fail_in_use, layer.name), strict=cache.settings.strict
            )
            for layer in layers
        }
        self._cancel: list[Callable[[], None]] = []
        self.turned_off: dict[str, str] = {}
        self.disabled: set[str] = set()  # The user has asked for these to be off.

    def attach(self) -> None:
        for name in self._named_by_user():
            self.disabled.update(self._turn_off(name, _DISABLED))
        for layer in self._layers:
            if missing := [name for name in layer.needs if name not in self._seams]:
                self._fail(layer.name, f"it needs the layer {missing[0]}")
            for module_name in layer.modules:
                callback = functools.partial(self._attach_one, layer, module_name)
                self._cancel.append(when_imported(module_name, callback))

    def detach(self) -> None:
        for cancel in self._cancel:
            cancel()
        for seams in reversed(self._seams.values()):
            seams.undo()

    def patches_of(self, layer: Layer) -> list[Patch]:
        return [*layer.patches, *self._seams[layer.name].declared]

    def _named_by_user(self) -> list[str]:
        """Where a layer and a group have the same name, it means the layer."""
        names = []
        for typed in self._cache.settings.disable_layers:
            found = [layer.name for layer in self._layers if _same_name(layer.name, typed)]
            found = found or [
                layer.name for layer in self._layers if _same_name(layer.group, typed)
            ]
            if not found:
                hint = did_you_mean(typed, [*self._seams, *(layer.group for layer in self._layers)])
                text = f"CACHEKIT_DISABLE_LAYERS: there is no layer {typed!r}{hint}. It is ignored."
                warn_once(f"disable {typed}", text)
            names += found
        return names

    def _attach_one(self, layer: Layer, name: str, module: ModuleType) -> None:
        if layer.name in self.turned_off:
            self._require_for_gate(layer)
            return
        seams = self._seams[layer.name]
        try:
            if name in layer.attach:
                layer.attach[name](self._cache, module, seams)
            for patch in layer.patches:
                if patch.module == name:
                    patch.apply(self._cache, module, seams)
        except Exception as error:  # noqa: BLE001 - this runs inside the user's import
            cause = str(error) if isinstance(error, SeamMismatch) else error_text(error)
            self._fail(layer.name, cause)

    def _fail_in_use(self, name: str, error: Exception) -> None:
        if self._cache.settings.strict:
            raise CachekitError(f"the layer {name} failed: {error_text(error)}") from error
        if isinstance(error, Refused):  # That concerns one artifact, so the layer stays on.
            self._cache.emit(Event("skip", name, reason=Skip.REFUSED.value, detail=str(error)))
            warn_once("refused", f"the layer {name} did not cache an artifact: {error}.")
        else:
            self._fail(name, error_text(error))

    def _fail(self, name: str, cause: str) -> None:
        if names := self._turn_off(name, cause):
            text = f"turned off {', '.join(names)}, which cannot work with what is installed"
            self._cache.emit(Event("fault", reason="layer_off", detail=f"{text}: {cause}"))
            warn_once(f"layer {name}", f"{text}: {cause}. A newer cachekit may support it.")

    def _turn_off(self, name: str, cause: str) -> list[str]:
        if name in self.turned_off:
            return []
        self.turned_off[name] = cause
        self._seams[name].undo()
        names = [name]
        for layer in self._layers:
            if layer.name == name and not sys.modules.keys().isdisjoint(layer.modules):
                self._require_for_gate(layer)
            if name in layer.needs:
                names += self._turn_off(layer.name, f"it needs the layer {name}")
        return names

    def _require_for_gate(self, layer: Layer) -> None:
        settings = self._cache.settings
        if layer.enforces_gate and settings.require_warm and Miss.NO_LAYER not in settings.tolerate:
            cause = f"the layer {layer.name} is off: {self.turned_off[layer.name]}"
            raise NoCache(f"CACHEKIT_REQUIRE_WARM is set, and {cause} [{Miss.NO_LAYER.value}].")


def _same_name(name: str, typed: str) -> bool:
    return name.lower().replace("-", "_") == typed.lower().replace("-", "_")
