"""Checks a set-up from the settings to the patches of torch, and names the fix for each problem."""

import contextlib
import importlib
import importlib.util
import os
import shlex
import statistics
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from cachekit import plugin_manager
from cachekit.admin.target import Target
from cachekit.config import settings
from cachekit.config.settings import Settings
from cachekit.engine.attach import AttachedLayers
from cachekit.engine.facade import CacheFacade
from cachekit.errors import CachekitError, SettingsError, StoreError
from cachekit.format import hints, seal
from cachekit.util import messages
from cachekit.util.deadline import call_within
from cachekit.util.messages import error_text, format_size

_STRANGER_SECONDS = 5.0


@dataclass(frozen=True)
class Check:
    """One finding of `doctor`, with its fix."""

    name: str
    status: str  # This is "ok", "warning" or "problem".
    finding: str
    fix: str = ""


def setting_sources(chosen: Settings, from_flags: set[str]) -> Iterator[tuple[str, str, str]]:
    """Each setting's name, its value without any secret, and where it came from."""
    defaults = Settings()
    for name, value in vars(chosen).items():
        variables = [settings.variable(name)]
        variables += {"secret": [settings.variable("secret_file")]}.get(name, [])
        variables += [*settings.TORCH_ADDRESS, *settings.TORCH_SWITCHES] if name == "url" else []
        source = next((v for v in variables if os.environ.get(v, "").strip()), "default")
        if name != "url" and source != "default" and value == getattr(defaults, name):
            source += ", or default"  # A value that was not understood leaves the default.
        yield name, _shown(name, value), f"--{name}" if name in from_flags else source


def _shown(name: str, value: object) -> str:
    if name == "url" or (name == "report" and "://" in str(value)):
        return messages.redact_url(str(value))
    if isinstance(value, bytes):
        return "(set)"
    if isinstance(value, dict):
        return ",".join(f"{label}={text}" for label, text in value.items()) or "none"
    if isinstance(value, tuple):
        return ",".join(value) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if name == "audit":
        return f"{value:g}" if value else "off"
    if value == settings.UNLIMITED_SIZE:
        return "unlimited"
    if isinstance(value, int | float):
        return format_size(value) if name.endswith("size") else messages.format_duration(value)
    return str(value or ("never" if name == "ttl" else "none"))


def examine(url: str | None, namespace: str | None) -> tuple[Settings | None, list[Check]]:
    checks = []
    try:
        with messages.collected() as warnings:
            target = Target.open(url, namespace)
    except SettingsError as error:
        checks.append(Check("settings", "problem", str(error), "Correct it; jobs run uncached"))
        return None, [*checks, *_plugins()]
    except StoreError as fault:
        return None, [Check("store", "problem", str(fault), fault.remedy), *_plugins()]
    checks += [Check("settings", "warning", warning, "Correct it") for warning in warnings]
    checks += [*_activation(), *_store(target), _signing(target.settings), *_plugins()]
    return target.settings, [*checks, *_bytecode(), *_layers(target.settings)]


def _activation() -> Iterator[Check]:
    if settings.is_disabled(os.environ):
        yield Check("activation", "problem", "CACHEKIT_DISABLE is set", "Unset it")
    elif not settings.asks_for_cache(os.environ):
        fix = "Set CACHEKIT_URL, or call cachekit.enable()"
        yield Check("activation", "warning", "nothing in this environment turns it on", fix)
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        finding = "TORCH_DEVICE_BACKEND_AUTOLOAD keeps torch from loading cachekit"
        yield Check("activation", "problem", finding, "Unset it, or call cachekit.enable()")
    else:
        yield Check("activation", "ok", "`import torch` turns it on")


def _store(target: Target) -> Iterator[Check]:
    try:
        target.check_reachable()
        round_trip = statistics.median(_time_a_read(target) for _ in range(5))
    except StoreError as fault:
        yield Check("store", "problem", f"{target.location}: {fault}", fault.remedy)
        return
    facts: dict[str, str] = {}
    with contextlib.suppress(StoreError):  # It takes a right that jobs do not need.
        facts = target.store.describe()
    yield Check("store", "ok", f"reachable ({facts.get('type', 'of an unknown type')})")
    is_slow = round_trip > target.store.latency_seconds
    fix = "Move the store closer to the jobs" if is_slow else ""
    yield Check("round trip", "warning" if is_slow else "ok", f"{round_trip * 1000:.2f} ms", fix)
    yield _rights(target)
    yield _strangers(target)
    yield _eviction(facts, target.settings)


def _time_a_read(target: Target) -> float:
    started = time.perf_counter()
    target.store.peek([hints.name(target.settings.namespace, "doctor")], 1)
    return time.perf_counter() - started


def _rights(target: Target) -> Check:
    store, identity = target.store, uuid.uuid4().hex
    names = [hints.name(target.settings.namespace, "doctor", f"{identity}{n}") for n in range(4)]
    try:
        store.members(names[:1], 1)
        if target.settings.read_only:
            return Check("rights", "ok", "can read; in read-only mode no write is tried")
        try:
            store.put(names[0], b"1", 60)
            store.touch(names[:1], 600)
            store.add_members({names[1]: ["member"]}, 1, 60)
            store.add_counts(names[2], {"count": 1}, 60)
            store.lease(names[3], identity, 1)
        finally:
            store.delete(names)
    except StoreError as fault:
        return Check("rights", "problem", str(fault), fault.remedy)
    return Check("rights", "ok", "can read and write")


def _strangers(target: Target) -> Check:
    """Whether a client with no credentials can write, and so put code into unsigned jobs."""
    chosen, fault = target.settings, StoreError.open_to_all()
    is_restricted = target.store.restricts_writers()
    if not is_restricted and chosen.needs_restricted_writers:
        return Check("writers", "problem", f"jobs will not use it: {fault}", fault.remedy)
    stranger = None if chosen.read_only else target.store.without_credentials()
    if stranger is None:
        finding = "restricted" if is_restricted else "not restricted"
        return Check("writers", "ok" if is_restricted or chosen.secret else "warning", finding)
    name = hints.name(chosen.namespace, "doctor", uuid.uuid4().hex)
    try:
        call_within(_STRANGER_SECONDS, lambda _: stranger.put(name, b"1", 60))
    except (StoreError, TimeoutError):
        return Check("writers", "ok", "a client with no credentials cannot write")
    for store in (stranger, target.store):  # Either may lack the right.
        with contextlib.suppress(StoreError):
            store.delete([name])
    finding = "a client with no credentials can write"
    if chosen.secret:
        return Check("writers", "ok", f"{finding}, but cannot sign")
    # Where jobs bring credentials, their owner believes that the store asks for them.
    is_intended = chosen.trust_network or stranger.restricts_writers()
    fix = "Have the store refuse such clients, or sign entries with a secret"
    return Check("writers", "warning" if is_intended else "problem", finding, fix)


def _eviction(facts: dict[str, str], chosen: Settings) -> Check:
    policy = facts.get("maxmemory_policy")
    if policy is None:
        if "expiry" in facts:
            return Check("eviction", "ok", facts["expiry"])
        if "eviction" in facts:
            cap = format_size(chosen.max_directory_size)
            return Check("eviction", "ok", f"{facts['eviction']}, beyond {cap}")
        return Check("eviction", "warning", "the store does not say", "Check its policy by hand")
    wanted = "volatile-lru" if chosen.ttl else "allkeys-lru"
    if facts.get("maxmemory") == "0":
        fix = f"Set maxmemory, and maxmemory-policy {wanted}"
        return Check("eviction", "warning", "the server has no memory limit", fix)
    if policy == "noeviction" or (policy.startswith("volatile") and not chosen.ttl):
        finding = f"under {policy}, a full server refuses new entries"
        return Check("eviction", "warning", finding, f"Set maxmemory-policy {wanted}")
    return Check("eviction", "ok", f"{policy}, beyond {format_size(int(facts['maxmemory']))}")


def _signing(chosen: Settings) -> Check:
    if chosen.secret:
        return Check("signing", "ok", f"on, as signer {seal.signer_id(chosen.secret)}")
    finding = "off: whoever can write to the store can run code in every job"
    fix = "Make a secret with `cachekit secret FILE`, and set CACHEKIT_SECRET_FILE"
    return Check("signing", "warning", finding, fix)


def _plugins() -> Iterator[Check]:
    found = plugin_manager.installed()
    yield Check("plugins", "ok", ", ".join(found.names()))
    try:
        found.require_all_loaded()
    except CachekitError as error:
        yield Check("plugins", "problem", str(error), "Until then the cache is off")
        return
    try:
        found.fingerprint("host", None)
    except Exception as error:  # noqa: BLE001 - whatever it is, jobs would meet it too
        yield Check("host", "problem", str(error), "The cache is off on this host")


def _bytecode() -> Iterator[Check]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    # No job imports this module, so it shows what the installer has done.
    package = os.path.dirname(spec.origin)
    source = os.path.join(package, "_dynamo", "test_minifier_common.py")
    if os.path.exists(importlib.util.cache_from_source(source)):
        yield Check("bytecode", "ok", "torch has its .pyc files")
    else:
        finding = "torch was installed without .pyc files, so each new machine compiles them"
        command = shlex.join([sys.executable, "-m", "compileall", "-q", os.path.dirname(package)])
        yield Check(
            "bytecode", "warning", finding, f"Run `{command}`, or set UV_COMPILE_BYTECODE=1"
        )


def _attach(chosen: Settings) -> tuple[AttachedLayers, dict[str, str], dict[str, str]]:
    """Try each layer. Also return why one is off, and the package that an idle one waits for."""
    from cachekit import runtime

    runtime.disable()  # Otherwise importing torch would attach a second set of layers.
    importlib.import_module("torch")
    found, off, idle = plugin_manager.installed(), {}, {}
    for layer in found.layers:
        installed = [it for it in layer.modules if importlib.util.find_spec(it.partition(".")[0])]
        if layer.modules and not installed:
            idle[layer.name] = layer.modules[0].partition(".")[0]
        try:
            for module in installed:
                importlib.import_module(module)
        except Exception as error:  # noqa: BLE001 - the caller reports it
            off[layer.name] = error_text(error)
    attached = AttachedLayers(CacheFacade(chosen, found), found.layers)
    attached.attach()
    attached.detach()
    return attached, off | attached.turned_off, idle


def patches() -> list[dict[str, str]]:
    """Every patch of every layer, whatever the settings are."""
    attached = _attach(Settings(traces="on", disable_layers=("programs",)))[0]  # It would prefetch.
    return [
        {"layer": layer.name, "target": it.target, "reason": it.reason, "upstream": it.upstream}
        for layer in plugin_manager.installed().layers
        for it in attached.patches_of(layer)
    ]


def _layers(chosen: Settings) -> Iterator[Check]:
    if importlib.util.find_spec("torch") is None:
        yield Check("layers", "warning", "torch is not installed here", "Run this where jobs run")
        return
    with messages.collected() as warnings:
        attached, off, idle = _attach(chosen)
    layers, version = plugin_manager.installed().layers, sys.modules["torch"].__version__
    groups: dict[str, list[str]] = {}
    for layer in layers:
        if layer.name not in {*off, *idle}:
            groups.setdefault(layer.group, []).append(layer.name)
    yield Check("layers", "ok", f"attach to torch {version}")
    for group, names in sorted(groups.items()):
        yield Check("layers", "ok", f"{group}: {', '.join(names)}")
    for warning in warnings:
        if warning.startswith("CACHEKIT_DISABLE_LAYERS"):
            yield Check("settings", "warning", warning, "Correct it")
    if disabled := [layer.name for layer in layers if layer.name in attached.disabled]:
        yield Check("layers", "ok", f"off by CACHEKIT_DISABLE_LAYERS: {', '.join(disabled)}")
    for package in sorted(set(idle.values())):
        names = [name for name in idle if idle[name] == package]
        yield Check("layers", "ok", f"idle without {package}: {', '.join(names)}")
    fix = "Upgrade cachekit, or use a release that it knows"
    for name, cause in off.items():
        if name not in attached.disabled:
            yield Check(f"layer {name}", "problem", cause, fix)
