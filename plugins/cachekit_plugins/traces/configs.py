"""torch's settings as text. Unlike torch's own keys, this leaves out only what merely locates."""

import sys
from typing import Any

from cachekit_plugins.common.switches import live_settings
from cachekit_plugins.fingerprints.code import fingerprint_if_known
from cachekit_plugins.fingerprints.libraries import has_user_code
from cachekit_plugins.traces.objects import ATOMS, stable_name

_LEFT_OUT = (
    *("base_dir", "debug_dir_root", "log_file_name", "job_id", "pgo_extra_write_key"),
    *("enable_remote_autograd_cache", "_save_config_ignore", "_config_ignore"),
)


def as_text(value: Any) -> str:
    if type(value) in ATOMS:
        return repr(value)
    if type(value) is dict:
        return str(sorted(f"{as_text(name)}: {as_text(item)}" for name, item in value.items()))
    if type(value) in (list, tuple, set, frozenset):
        texts = [as_text(item) for item in value]
        return str(texts if type(value) in (list, tuple) else sorted(texts))
    if callable(getattr(value, "uuid", None)) and (uuid := value.uuid()) is not None:
        return repr(uuid)
    # Dynamo only tells these apart. Foreign code that runs in the compiler is in its inventory.
    return f"{stable_name(value)} {has_user_code(value) or fingerprint_if_known(value)}"


def of_tracing() -> dict[str, str]:
    return _settings("dynamo", "torch._dynamo.config") | _settings(
        "compiler", "torch.compiler.config"
    )


def of_lowering() -> dict[str, str]:
    """Return AOTAutograd's settings. An FX key has Inductor's."""
    return _settings("autograd config", "torch._functorch.config")


def _settings(section: str, module_name: str) -> dict[str, str]:
    config = sys.modules[module_name]
    return {
        f"{section} {name}": as_text(getattr(config, name))
        for name in live_settings(config)
        if name not in _LEFT_OUT
    }
