"""Folders as people type them: `file://` URLs and plain paths."""

import os
import re
from urllib.parse import unquote

from cachekit import SettingsError, provisional
from cachekit.provisional import messages

PRIVATE = 0o077
# A server's address with a slip in it must not quietly become a folder of that name.
_MEANT_AS_URL = re.compile(r"[^/~.][^/]*[:@]|.*://|(localhost|[0-9]+(\.[0-9]+){3})$", re.DOTALL)
_PATH = re.compile(r"[/~]|\.\.?(/|$)")
_NO_PART_OF_A_PATH = re.compile(r"\?\w+=| #")
_VARIABLE = re.compile(r"\$[{(]?[A-Za-z_]\w*[})]?|%[A-Z_]{3,}%|\{\{.*?\}\}|<no value>|<nil>")


def parse(url: str) -> tuple[str, int] | None:
    """The folder and the umask in a `file://` URL or a plain path; else None."""
    umask = PRIVATE
    if url[:5].lower() == "file:":
        path, _, query = re.sub(r"^//(localhost(?=/))?", "", url[5:]).partition("?")
        _require_expanded(path)
        path = unquote(path, errors="surrogateescape")
        if not path.startswith(("/", "~", ".")):
            raise SettingsError("a file URL needs an absolute path, as in file:///var/cache/models")
        for name, _, text in (item.partition("=") for item in query.split("&") if item):
            if name != "umask":
                hint = provisional.did_you_mean(name, ["umask"])
                messages.warn_once(
                    name, f"the URL option {name[:40]!r} is unknown{hint}. It is ignored."
                )
            elif re.fullmatch(r"0?0?[0-7]{2}", text):
                umask = int(text, 8)
            else:
                raise SettingsError("the URL option umask must be octal, such as 027 or 002")
    elif not url.startswith("/") and _MEANT_AS_URL.match(url):
        return None
    else:
        _require_a_path(path := url)
    if "\0" in path:
        raise SettingsError("the path holds a NUL character")
    if (path := os.path.expanduser(path)).startswith("~"):
        raise SettingsError(f"there is no user {path.partition('/')[0][1:]!r}, whose home it names")
    return os.path.abspath(path), umask


def _require_expanded(text: str) -> None:
    if variable := _VARIABLE.search(text):
        raise SettingsError(f"its variable {variable[0]} was not expanded; do so where it is set")


def _require_a_path(text: str) -> None:
    """A slip that became a private folder would leave a fleet sharing nothing, and looking well."""
    _require_expanded(text)
    if _PATH.match(text) and not (extra := _NO_PART_OF_A_PATH.search(text)):
        return
    if _PATH.match(text) and extra:
        advice = f"a plain path has no option or comment, so for {extra[0]!r} write file://..."
    elif text.lower() in ("none", "null", "nil", "off", "false", "no", "0", "disabled"):
        advice = "to turn the cache off, unset CACHEKIT_URL or set CACHEKIT_DISABLE=1"
    elif text.lower() in ("on", "true", "yes", "1"):
        advice = "CACHEKIT_URL is not a switch; give it a Redis URL, a bucket or a path"
    elif re.fullmatch(r"\w[\w.-]*(/[0-9]+)?", text):
        advice = f"for a server, write redis://{text}; for a folder, ./{text}"
    else:
        advice = "a URL starts like redis:// or s3://, and a path with /, ~, ./ or ../"
    raise SettingsError(f"{messages.redact_url(text)!r} is not a store: {advice}")
