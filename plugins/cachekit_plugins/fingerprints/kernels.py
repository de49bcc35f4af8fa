"""What a user's Triton kernel can reach. Triton's own key has only some of its globals."""

from typing import Any

from cachekit_plugins.fingerprints import instances, libraries
from cachekit_plugins.fingerprints.code import fingerprint


def reached_by(source: Any) -> str:
    """Return a digest for the source that Triton is given, which is empty for a generated one."""
    constants = getattr(source, "constants", {})
    given = [getattr(source, "fn", None), *(constants[place] for place in sorted(constants))]
    if users := list(filter(_is_a_users, given)):
        return fingerprint(users, f"the Triton kernel {source.name}")
    return ""


def _is_a_users(value: Any) -> bool:
    if issubclass(type(value), tuple):
        return any(map(_is_a_users, value))
    if type(value).__name__ == "constexpr":
        return _is_a_users(value.value)
    return libraries.has_user_code(vars(value).get("fn") if instances.is_kernel(value) else value)
