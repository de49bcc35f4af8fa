"""The cache of this process: turning it on and off, forks, and the exit."""

from __future__ import annotations

import atexit
import contextlib
import getpass
import importlib.metadata
import os
import sys
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from cachekit.config import settings, withholding
from cachekit.config.settings import Settings
from cachekit.errors import CachekitError, NoCache, SettingsError, StoreError
from cachekit.patching import op_registrations, pristine, torch_switches
from cachekit.patching.import_watch import COMPILER_PACKAGES, before_compiler_import, when_imported
from cachekit.reporting.counters import Counters
from cachekit.util import messages

if TYPE_CHECKING:
    from cachekit.engine.attach import AttachedLayers
    from cachekit.engine.facade import CacheFacade
    from cachekit.storage.relay import Address


class _Process:
    """The cache of this process, and what must be undone when it is turned off."""

    def __init__(self) -> None:
        self.cache: CacheFacade | None = None
        self.layers: AttachedLayers | None = None
        self.counters = Counters()
        # `enable` and `disable` set this, since they overrule a later `import torch`.
        self.decided = False
        self.forked = False
        self.cancel_waiting: list[Callable[[], None]] = []
        self.stop_recording: list[Callable[[], None]] = []
        self.replaced_variables: dict[str, str | None] = {}


_process = _Process()
_DISABLED = "CACHEKIT_DISABLE is set"


def enable(
    url: str | os.PathLike[str] | None = None,
    *,
    mode: str | None = None,
    secret: str | bytes | None = None,
    secret_file: str | os.PathLike[str] | None = None,
    trust_network: bool | None = None,
    namespace: str | None = None,
    labels: Mapping[str, str] | str | None = None,
    ttl: float | str | timedelta | None = None,
    summary: bool | None = None,
    strict: bool | None = None,
    explain: bool | None = None,
    traces: bool | str | None = None,
    audit: bool | float | str | None = None,
    wait: float | str | timedelta | None = None,
    timeout: float | str | timedelta | None = None,
    flush_timeout: float | str | timedelta | None = None,
    max_entry_size: int | str | None = None,
    max_directory_size: int | str | None = None,
    disable_layers: Collection[str] | str | None = None,
    vouch_for: Collection[str] | str | None = None,
    log: str | os.PathLike[str] | bool | None = None,
    require_warm: bool | None = None,
    tolerate: Collection[str] | str | None = None,
    report: str | os.PathLike[str] | None = None,
) -> bool:
    """Turn the cache on, before or after `import torch`, and return whether it is on.

    Each argument overrides its `CACHEKIT_` variable, for child processes too. With no URL anywhere,
    the store is a directory in the user's cache folder. Raises `SettingsError` for a bad argument.

    Entries hold code. Without a secret, a store that anyone can write to is not used.
    """
    arguments = {name: value for name, value in locals().items() if value is not None}
    from cachekit import plugin_manager

    # The environment is read as it was before an earlier call exported its arguments.
    original = {**os.environ, **_process.replaced_variables}
    environ = {name: value for name, value in original.items() if value is not None}
    if settings.is_disabled(environ):
        _fail_if(_DISABLED, require_warm=require_warm, strict=False)
        return False
    try:
        chosen = settings.load(environ, arguments)
    except settings.UnsafeEnvironment as error:
        disable()
        _stay_off(str(error), require_warm=require_warm, strict=strict)
        return False
    if url is not None:
        try:
            with contextlib.suppress(StoreError):  # Its first use will warn of that.
                plugin_manager.installed().open_store(chosen.url, chosen).close()
        except SettingsError as error:
            raise SettingsError(f"url: {error}") from None

    _process.decided = True
    _restore_variables()
    _start(chosen)
    if _process.cache:
        _export(settings.as_variables(chosen, arguments))
    return _process.cache is not None


def disable() -> None:
    """Finish the uploads and detach from torch. Processes that are already running keep going."""
    _process.decided = True
    if _process.cache and _process.cache.settings.require_warm:
        _process.cache.session.reporter.run.gate_failures.append("The job turned the cache off.")
    _stop()
    _restore_variables()
    while _process.stop_recording:
        _process.stop_recording.pop()()


def flush(timeout: float | None = None) -> bool:
    """Wait for the uploads. False if some are unfinished, or have failed since the last call."""
    if _process.cache is None:
        return True
    _process.cache.session.run_publisher.publish()
    return _process.cache.flush(timeout)


def stats() -> dict[str, Any]:
    """The counters of this process, as plain data."""
    return {
        "enabled": _process.cache is not None or bool(_process.cancel_waiting),
        **_process.counters.snapshot(),
        "layers_off": dict(_process.layers.turned_off) if _process.layers else {},
    }


def active_secret() -> bytes | None:
    return _process.cache.settings.secret if _process.cache else None


def reset_counters() -> None:
    """Start counting from zero. A cache that is already on keeps its old counters."""
    _process.counters = Counters()


def start_from_environment() -> None:
    """Read the settings now, but load nothing more until a compiler is imported."""
    if sys.argv and sys.argv[0].endswith(os.path.join("compile_worker", "__main__.py")):
        messages.mute()
    if _process.decided:
        return
    if settings.is_disabled(os.environ):
        _fail_if(_DISABLED, strict=False)
        return
    asked = settings.asks_for_cache(os.environ)
    try:
        if not asked and not settings.has_torch_address(os.environ):
            settings.check_names(os.environ)
            return
        chosen = settings.load(os.environ)
    except settings.UnsafeEnvironment as error:
        _stay_off(str(error))
        return

    def start(_: object = None) -> None:
        if _process.cache is None:
            _start(chosen)

    _prepare_before_torch_compiles(is_late=False)
    if not asked:
        _process.cancel_waiting.append(torch_switches.on_torch_switch(start))
    elif any(name in sys.modules for name in COMPILER_PACKAGES):
        start()
    else:
        _process.cancel_waiting.append(before_compiler_import(start))
        # An import that is nested in another watched one is noticed only when that has ended.
        triggers = importlib.metadata.entry_points(group="cachekit.triggers").names
        for name in (*COMPILER_PACKAGES, *triggers):
            if _process.cache is None:  # A trigger may have been imported before torch.
                _process.cancel_waiting.append(when_imported(name, start))


def serve_parent(chosen: Settings, relay: Address, outage: StoreError | None) -> CacheFacade | None:
    """Turn the cache on in a compile worker with its parent's settings. It runs before each job."""
    messages.mute()
    _start(chosen)
    if _process.cache:
        _process.cache.use_relay(relay)
        _process.cache.session.tiers.synchronous = True  # Inductor kills its workers.
        _process.cache.session.tiers.inherit_outage(outage)
    return _process.cache


def _start(chosen: Settings) -> None:
    if _process.cache and _process.cache.settings == chosen:
        return
    _stop()
    try:
        from cachekit import plugin_manager
        from cachekit.engine.attach import AttachedLayers
        from cachekit.engine.facade import CacheFacade

        found = plugin_manager.installed()
        found.require_all_loaded()
        found.fingerprint("host", None)
        cache = CacheFacade(chosen, found, _process.counters)
        layers = AttachedLayers(cache, found.layers)
    except Exception as error:  # noqa: BLE001 - this may run inside the user's import
        cause = str(error) if isinstance(error, CachekitError) else messages.error_text(error)
        _stay_off(cause, require_warm=chosen.require_warm, strict=chosen.strict)
        return
    cache.session.tiers.synchronous |= _process.forked
    _process.cache, _process.layers = cache, layers
    _prepare_before_torch_compiles(is_late=True)
    layers.attach()


def _stop() -> None:
    while _process.cancel_waiting:
        _process.cancel_waiting.pop()()
    cache, layers = _process.cache, _process.layers
    _process.cache = _process.layers = None
    if cache and layers:
        layers.detach()
        cache.close()


def _fail_if(cause: str, **given: bool | None) -> None:
    """A gated or a strict job must not go on without its cache. Arguments beat variables."""
    for name in ("require_warm", "strict"):
        if settings.is_on(os.environ, name) if given.get(name) is None else given[name]:
            raise NoCache(f"{settings.variable(name)} is set, and the cache cannot be on: {cause}.")


def _stay_off(cause: str, **given: bool | None) -> None:
    _fail_if(cause, **given)
    messages.warn_once("off", f"{cause}. The cache is off.")
    if settings.has_torch_switch(os.environ) or settings.has_torch_address(os.environ):
        torch_switches.block_torch_redis_for_good()


def _prepare_before_torch_compiles(*, is_late: bool) -> None:
    """What cannot wait for the layers, which attach only after the compiler has been imported."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        # torch 2.11 cannot import its compiler without a name. Later versions pick this one.
        os.environ["LOGNAME"] = f"uid_{os.getuid()}"
    if not _process.stop_recording:
        _process.stop_recording += [
            pristine.start_watching(is_late=is_late),
            op_registrations.start_recording(),
        ]


def _export(variables: Mapping[str, str]) -> None:
    placeholders = settings.placeholders(variables, os.environ)
    try:
        variables = withholding.withhold(variables, placeholders)
    except OSError as error:
        variables = {**variables, **placeholders}
        cause = f"cannot write a temporary file ({messages.error_text(error)})"
        messages.warn_once("export", f"{cause}, so child processes run without the cache.")
    for name, value in variables.items():
        _process.replaced_variables[name] = os.environ.get(name)
        os.environ[name] = value


def _restore_variables() -> None:
    while _process.replaced_variables:
        name, value = _process.replaced_variables.popitem()
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _after_fork() -> None:
    _process.forked = True
    reset_counters()
    if _process.cache:
        _process.cache.after_fork(_process.counters)


@atexit.register
def _at_exit() -> None:
    if cache := _process.cache:
        with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the wait, and that is all.
            cache.session.close()
        if cache.settings.summary and (line := _process.counters.summary()):
            messages.say(line)
    # Triton's bindings report a leak for each of their objects that is still held at the exit.
    while _process.stop_recording:
        _process.stop_recording.pop()()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
