"""Plugin discovery, and a typed front on the hooks."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

from cachekit import hookspecs
from cachekit.api.kind import Kind
from cachekit.errors import CachekitError, SettingsError
from cachekit.util.messages import error_text, redact_url, warn_once

if TYPE_CHECKING:
    from cachekit.api.events import Event
    from cachekit.api.layer import Layer
    from cachekit.api.store import Store
    from cachekit.config.settings import Settings
    from cachekit.handles import Token


class PluginManager:
    """The loaded plugins, with a typed method for each hook."""

    def __init__(self, plugins: Iterable[object] = ()) -> None:
        self._manager = pluggy.PluginManager("cachekit")
        self._manager.add_hookspecs(hookspecs)
        self._hooks = self._manager.hook
        self._broken: list[str] = []
        for plugin in plugins:
            self._manager.register(plugin)

    def discover(self) -> PluginManager:
        """Load the installed plugins one at a time, since pluggy stops at the first broken one."""
        points = importlib.metadata.entry_points(group="cachekit")
        # pluggy asks the last plugin first, and others must be able to overrule the built-ins.
        for point in sorted(points, key=lambda p: not p.value.startswith("cachekit_plugins.")):
            try:
                plugin = point.load()
                if not self._manager.is_registered(plugin):
                    self._manager.register(plugin, point.value)
                    self._check_hook_names(plugin)
            except Exception as error:  # noqa: BLE001 - any plugin code may have failed
                self._broken.append(f"the plugin {point.value} did not load ({error_text(error)})")
        return self

    def _check_hook_names(self, plugin: object) -> None:
        try:
            self._manager.check_pending()
        except pluggy.PluginValidationError:
            self._manager.unregister(plugin)
            raise

    def names(self) -> list[str]:
        return [name for name, plugin in self._manager.list_name_plugin() if plugin is not None]

    def require_all_loaded(self) -> None:
        """A plugin that did not load may have had key facts or refusals, which we cannot guess."""
        if self._broken:
            raise CachekitError(f"{self._broken[0]}; repair or uninstall it")

    def open_store(self, url: str, settings: Settings) -> Store:
        store: Store | None = self._hooks.cachekit_open_store(url=url, settings=settings)
        if store is None:
            raise SettingsError(
                f"no store serves {redact_url(url)}; use redis://, rediss://, unix://, s3://, "
                "gs://, az://, file:// or a path"
            )
        return store

    @functools.cached_property
    def layers(self) -> list[Layer]:
        return [layer for layers in reversed(self._hooks.cachekit_layers()) for layer in layers]

    @functools.cached_property
    def kinds(self) -> dict[str, Kind]:
        return {kind.name: kind for layer in self.layers for kind in layer.kinds}

    def kind_named(self, name: str) -> Kind:
        """Nothing is known of a kind that no layer has declared, so it is tied to this host."""
        return self.kinds.get(name) or Kind(name, ("host",), is_explained=False)

    def is_switched_off(self, kind: Kind) -> bool:
        return any(self._hooks.cachekit_switched_off(kind=kind))

    def facts(self, topic: str, subject: object = None) -> Mapping[str, str]:
        facts: Mapping[str, str] | None = self._hooks.cachekit_facts(topic=topic, subject=subject)
        if facts is None:
            raise CachekitError(f"no plugin knows the topic {topic!r}")
        return facts

    def fingerprint(self, kind: Kind | str, subject: object) -> dict[str, str]:
        kind = self.kind_named(kind) if isinstance(kind, str) else kind
        declared: dict[str, str] = {}
        for topic in kind.depends_on:
            declared.update(self.facts(topic, subject))
        facts: dict[str, str] = {}
        for found in (*self._hooks.cachekit_fingerprint(kind=kind.name, subject=subject), declared):
            for name, value in found.items():
                # Two plugins may pick one name, and neither fact may be lost.
                facts[name] = f"{facts[name]} | {value}" if name in facts else str(value)
        return facts

    def strip(self, obj: object) -> Token | None:
        token: Token | None = self._hooks.cachekit_strip(obj=obj)
        return token

    def rehydrate(self, token: Token) -> object:
        obj = self._hooks.cachekit_rehydrate(token=token)
        if obj is None:
            raise CachekitError(f"no installed plugin knows the rule {token.rule!r}")
        return obj

    def repair(self, kernel: object) -> None:
        self._hooks.cachekit_repair(kernel=kernel)

    def should_store(self, header: Mapping[str, Any]) -> bool:
        hook = self._hooks.cachekit_should_store
        return all(
            _call(implementation, header=header) is not False
            for implementation in hook.get_hookimpls()
        )

    def event(self, event: Event) -> None:
        for observer in self._hooks.cachekit_event.get_hookimpls():
            try:
                _call(observer, event=event)
            except Exception as error:  # noqa: BLE001 - an observer must not cost anything else
                name = observer.plugin_name
                warn_once(name, f"the plugin {name} failed on an event: {error_text(error)}")


def _call(implementation: pluggy.HookImpl, **arguments: object) -> object:
    return implementation.function(*(arguments[name] for name in implementation.argnames))


@functools.cache
def installed() -> PluginManager:
    return PluginManager().discover()
