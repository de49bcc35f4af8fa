"""Folders as people type them: `file://` URLs and plain paths."""

import os
import re
from urllib.parse import unquote

from cachekit import SettingsError, provisional
from cachekit.provisional import messages

PRIVATE = 0o077
# A server's address with a slip in it must not quietly become a folder of that name.
_MEANT_AS_URL = re.compile(r"[^/~.][^/]*[:@]|.*://|(localhost|[0-9]+(\.[0-9]+){3})$", re.DOTALL)


def parse(url: str) -> tuple[str, int] | None:
    """The folder and the umask in a `file://` URL or a plain path; else None."""
    umask = PRIVATE
    if url[:5].lower() == "file:":
        path, _, query = re.sub(r"^//(localhost(?=/))?", "", url[5:]).partition("?")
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
        path = url
        _warn_if_not_meant_as_a_folder(path)
    if "\0" in path:
        raise SettingsError("the path holds a NUL character")
    return os.path.abspath(os.path.expanduser(path)), umask


def _warn_if_not_meant_as_a_folder(path: str) -> None:
    if variable := re.search(r"\$[{(]?[A-Za-z_]\w*[})]?|%[A-Z_]{3,}%", path):
        advice = f"Its variable {variable[0]} was not expanded; expand it where the URL is set"
    elif path.lower() in ("none", "null", "nil", "off", "false", "no", "0", "disabled"):
        advice = "To turn the cache off, unset CACHEKIT_URL or set CACHEKIT_DISABLE=1"
    elif path.lower() in ("on", "true", "yes", "1"):
        advice = "CACHEKIT_URL is not a switch; give it a Redis URL, a bucket or a path"
    elif re.fullmatch(r"\w[\w.-]*(/[0-9]+)?", path):
        advice = f"For a server, write redis://{path}; for this folder, ./{path}"
    else:
        return
    folder = os.path.abspath(os.path.expanduser(path))
    messages.warn_once(
        f"folder {path}", f"the store {path!r} is taken as the folder {folder}. {advice}."
    )
