"""The environment and the arguments of `enable()`, read into one frozen `Settings`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachekit.config import parsing, withholding
from cachekit.errors import SettingsError
from cachekit.format import key
from cachekit.util.messages import redact_url, warn_once
from cachekit.util.reasons import BYPASSES, FOUND_LATE

PREFIX = "CACHEKIT_"
DEFAULT_TTL = 14 * 86400
UNLIMITED_SIZE = 2**62
TORCH_SWITCHES = tuple(
    f"TORCHINDUCTOR_{cache}_REMOTE_CACHE" for cache in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")
)
TORCH_ADDRESS = tuple(f"TORCHINDUCTOR_REDIS_{part}" for part in ("URL", "HOST", "PORT"))
# Kubernetes adds such variables to every pod for a service whose name starts with "cachekit".
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_\w+)?$")


@dataclass(frozen=True)
class Settings:
    """The settings of one cache. `docs/settings.md` describes each."""

    url: str = field(default="", repr=False)
    mode: str = "read-write"
    secret: bytes | None = field(default=None, repr=False)
    trust_network: bool = False
    namespace: str = "default"
    labels: Mapping[str, str] = field(default_factory=dict)
    ttl: int | None = DEFAULT_TTL
    summary: bool = True
    strict: bool = False
    explain: bool = False
    traces: str = "off"  # This is "off", "on" or "check".
    wait: float = 480.0  # NCCL gives up on a rank after ten minutes, so this must be less.
    # Waiting hours for another JIT's build is safe: the waiter's own build would take as long, and
    # a holder that makes no progress loses its lease.
    wait_for_long_builds: float = 4 * 3600.0
    # With the time to notice and report a fault, this keeps its whole cost under 2 s.
    timeout: float = 1.5
    flush_timeout: float = 30.0
    max_entry_size: int = 256 * 10**6
    max_directory_size: int = 10 * 10**9
    audit: float = 0.0  # This is the share of processes that audit.
    disable_layers: tuple[str, ...] = ()
    vouch_for: tuple[str, ...] = ()
    log: str = ""  # This is "stderr", "stdout", an absolute path, or empty for no log.
    require_warm: bool = False
    tolerate: tuple[str, ...] = ()  # Work for these reasons passes the gate.
    report: str = field(default="", repr=False)  # This is a URL, an absolute path, or empty.

    @property
    def reports_to_a_store(self) -> bool:
        return _is_a_url(self.report)

    @property
    def read_only(self) -> bool:
        return self.mode == "read-only"

    @property
    def needs_restricted_writers(self) -> bool:
        """An unsigned entry is only as trustworthy as all who can write to the store."""
        return not (self.secret or self.trust_network)


def _url(value: object) -> str:
    url = parsing.text(value)
    if not url or not url.isprintable():
        raise ValueError("it is empty or holds a control character")
    is_relative_path = isinstance(value, os.PathLike) and not url.startswith(("/", "~"))
    return f"./{url}" if is_relative_path and ":" not in url else url


def _is_a_url(text: str) -> bool:
    return "://" in text


def _report(value: object) -> str:
    if _is_a_url(parsing.text(value)):
        return _url(value)
    path = parsing.file_path(value)
    return Path(path).as_uri() if os.path.isdir(path) else path


def _namespace(value: object) -> str:
    namespace = parsing.text(value)
    if not 0 < len(key.escape(namespace)) <= key.MAX_NAMESPACE_LENGTH:
        raise ValueError(
            f"it must have 1 to {key.MAX_NAMESPACE_LENGTH} characters, where each byte that is "
            "not a letter, digit, '.', '_' or '-' counts as three"
        )
    return namespace


def _reasons(value: object) -> tuple[str, ...]:
    known = sorted(BYPASSES | FOUND_LATE)
    typed = tuple(name.lower().replace("-", "_") for name in parsing.names(value))
    if unknown := [name for name in typed if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return typed


PARSERS: dict[str, Callable[[object], Any]] = {
    "url": _url,
    "mode": parsing.mode,
    "secret": parsing.secret,
    "secret_file": parsing.secret_in_file,
    "trust_network": parsing.boolean,
    "namespace": _namespace,
    "labels": parsing.labels,
    "ttl": parsing.lifetime,
    "summary": parsing.boolean,
    "strict": parsing.boolean,
    "explain": parsing.boolean,
    "traces": parsing.switch_or_check,
    "audit": parsing.fraction,
    "wait": parsing.seconds_or_off,
    "timeout": parsing.seconds,
    "flush_timeout": parsing.seconds,
    "max_entry_size": parsing.size,
    "max_directory_size": parsing.size,
    "disable_layers": parsing.names,
    "vouch_for": parsing.packages,
    "log": parsing.log_destination,
    "require_warm": parsing.boolean,
    "tolerate": _reasons,
    "report": _report,
}
# If one of these settings is not understood, the cache stays off, since its default would be less
# safe than what the user asked for.
_PROTECTIVE = ("url", "mode", "secret", "secret_file", "namespace", "disable")
# These settings get a cautious value when they are not understood, since their defaults could
# delete entries or let a cold job pass the gate.
_WHEN_NOT_UNDERSTOOD = {
    "ttl": (None, "What this job uses does not expire"),
    "max_directory_size": (UNLIMITED_SIZE, "No size cap is applied"),
    "require_warm": (True, "It is taken as on"),
}


class UnsafeEnvironment(SettingsError):
    """A protective variable cannot be understood, so the cache must stay off."""


def variable(name: str) -> str:
    return PREFIX + name.upper()


def _read(environ: Mapping[str, str], name: str) -> str:
    return parsing.clean(environ.get(name, ""))


def is_disabled(environ: Mapping[str, str]) -> bool:
    try:
        return parsing.boolean(_read(environ, variable("disable")) or "0")
    except ValueError as error:
        warn_once("disable", f"{variable('disable')}: {error}. The cache is off.")
        return True


def has_torch_address(environ: Mapping[str, str]) -> bool:
    return any(_read(environ, name) for name in TORCH_ADDRESS)


def has_torch_switch(environ: Mapping[str, str]) -> bool:
    return any(
        _read(environ, name).lower() in ("1", "true", "yes", "on") for name in TORCH_SWITCHES
    )


def is_on(environ: Mapping[str, str], name: str) -> bool:
    """One switch alone, for when the other settings cannot be read."""
    try:
        return parsing.boolean(_read(environ, variable(name)) or "0")
    except ValueError:
        return name in _WHEN_NOT_UNDERSTOOD


def asks_for_cache(environ: Mapping[str, str]) -> bool:
    """A gate asks for it too, since without the cache it would pass any job."""
    has_url = bool(_read(environ, variable("url")))
    return has_url or has_torch_switch(environ) or is_on(environ, "require_warm")


def _torch_url(environ: Mapping[str, str]) -> str:
    url, host, port = (_read(environ, name) for name in TORCH_ADDRESS)
    if host.count(":") > 1 and not host.startswith("["):
        host = f"[{host}]"
    return url or f"redis://{host or 'localhost'}:{port or 6379}"


def check_names(environ: Mapping[str, str]) -> None:
    """Warn of each `CACHEKIT_` variable that is not ours, and refuse a misspelt protection."""
    known = [*PARSERS, "disable", "withheld"]
    for name in sorted(environ):
        setting = name[len(PREFIX) :].lower()
        if not name.upper().startswith(PREFIX) or not _read(environ, name):
            continue
        if (name == variable(setting) and setting in known) or _SERVICE_LINK.search(name):
            continue
        meant = "mode" if setting in ("read_only", "readonly") else parsing.nearest(setting, known)
        problem = f"{name} is not a setting"
        if meant:
            problem += f" (did you mean {variable(meant)}?)"
        if _is_a_lost_protection(setting, meant, environ[name], environ):
            raise UnsafeEnvironment(problem)
        warn_once(name, f"{problem}. It is ignored.")


def _is_a_lost_protection(
    typed: str, meant: str | None, value: str, environ: Mapping[str, str]
) -> bool:
    if meant is None or meant == "url" or meant not in _PROTECTIVE:
        return False
    if meant == "mode" and "only" not in typed:  # CACHEKIT_MODEL=gpt2 asks for no protection.
        word = parsing.clean(value).lower()
        if word != "ro" and "only" not in word:
            return False
    return not _read(environ, variable(meant))


def load(environ: Mapping[str, str], arguments: Mapping[str, object] | None = None) -> Settings:
    """Arguments beat variables. A bad argument raises; a bad variable warns, or is unsafe."""
    chosen: dict[str, Any] = {}
    for name, value in (arguments or {}).items():
        if value is not None:
            try:
                if value == environ.get(variable(name)) and str(value).endswith(withholding.MARK):
                    # A child process may pass the placeholder from its environment to `enable`.
                    value = withholding.reveal(environ)[variable(name)]
                chosen[name] = PARSERS[name](value)
            except ValueError as error:
                raise SettingsError(f"{name}: {error}") from None
            is_number = name.endswith("_size") and not isinstance(value, str)
            if is_number and chosen[name] < parsing.SMALLEST_BARE_SIZE:
                warn_once(name, f"{name}={value} is taken as bytes. For more, write '{value}GB'.")
    if not _merge_secrets(chosen):
        raise SettingsError("secret and secret_file differ; give only one")

    check_names(environ)
    given = {*chosen, "secret_file"} if "secret" in chosen else set(chosen)
    try:
        environ = withholding.reveal(environ, unless=set(map(variable, given)))
    except ValueError as error:
        raise UnsafeEnvironment(str(error)) from None
    for name, parse in PARSERS.items():
        if name in given or not _read(environ, variable(name)):
            continue
        try:
            chosen[name] = parse(environ[variable(name)])
        except ValueError as error:
            if name in _PROTECTIVE:
                raise UnsafeEnvironment(f"{variable(name)}: {error}") from None
            effect = "The default is used"
            if name in _WHEN_NOT_UNDERSTOOD:
                chosen[name], effect = _WHEN_NOT_UNDERSTOOD[name]
            warn_once(name, f"{variable(name)}: {error}. {effect}.")
    if not _merge_secrets(chosen):
        raise UnsafeEnvironment("CACHEKIT_SECRET and CACHEKIT_SECRET_FILE differ; set only one")

    if "url" not in chosen:
        uses_torch = has_torch_switch(environ) or has_torch_address(environ)
        chosen["url"] = _torch_url(environ) if uses_torch else _default_directory()
    if "wait" in chosen:
        chosen["wait_for_long_builds"] = chosen["wait"]
    return Settings(**chosen)


def _merge_secrets(chosen: dict[str, Any]) -> bool:
    from_file = chosen.pop("secret_file", None)
    return from_file is None or bool(chosen.setdefault("secret", from_file) == from_file)


def load_secret(environ: Mapping[str, str]) -> bytes | None:
    """The secret alone, for `dumps` and `loads`, which need no other setting."""
    names = (variable("secret"), variable("secret_file"), withholding.VARIABLE)
    return load({name: environ[name] for name in names if name in environ}, {"url": "."}).secret


def as_variables(settings: Settings, arguments: Mapping[str, object]) -> dict[str, str]:
    """The variables that give a child process the URL, and each of the `arguments`."""
    names = {"url", *arguments}
    if os.environ.get(variable("secret")) == withholding.MARK:
        # The parent's encrypted secret is about to be replaced, so it has to be exported again.
        names.add("secret")
    if names & {"secret", "secret_file"}:
        names |= {"secret", "secret_file"}  # The one that was not given is cleared.
    file = arguments.get("secret_file")
    labels = {name: text for name, text in settings.labels.items() if "," not in name + text}
    written = {
        **vars(settings),
        "secret": "" if file else os.fsdecode(settings.secret or b""),
        "secret_file": parsing.absolute_path(file) if file else "",
        "disable_layers": ",".join(settings.disable_layers),
        "vouch_for": ",".join(settings.vouch_for),
        "tolerate": ",".join(settings.tolerate),
        "labels": ",".join(f"{name}={text}" for name, text in labels.items()),
        "ttl": settings.ttl or "never",
        "max_entry_size": f"{settings.max_entry_size}B",
        "max_directory_size": f"{settings.max_directory_size}B",
        "wait": f"{settings.wait:f}",
        "timeout": f"{settings.timeout:f}",
        "flush_timeout": f"{settings.flush_timeout:f}",
    }
    # A value that itself starts and ends with a quote is quoted, so that the child keeps it whole.
    return {
        variable(name): f'"{value}"' if parsing.clean(str(value)) != str(value) else str(value)
        for name, value in written.items()
        if name in names
    }


def placeholders(variables: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """What the environment is to show for each of these variables that may hold a password."""
    shown = {variable("secret"): withholding.MARK} if variables.get(variable("secret")) else {}
    for name in map(variable, ("url", "report")):
        url = variables.get(name, "")
        if "password" in url.lower().partition("?")[2] or re.match(r"[^/~.].*@", url):
            shown[name] = f"{redact_url(url)} {withholding.MARK}"
    # A value that is in the environment already was put there by the user, so it is not hidden.
    return {
        name: text
        for name, text in shown.items()
        if parsing.clean(variables[name]) != _read(environ, name)
    }


def _default_directory() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("cachekit", appauthor=False)
