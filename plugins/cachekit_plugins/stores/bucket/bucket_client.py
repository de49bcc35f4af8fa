"""The few operations that the bucket store needs of a cloud's own library.

obstore could replace the three libraries, but its release 0.12 hangs in a forked child, where
compile workers and ranks run. It also cannot list by a prefix that is not a folder.
"""

import abc
import io
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cachekit import StoreError

CHUNK_BYTES = 256 * 1024
CONNECTIONS = 32
# Deadlines are the core's job. These only free a thread that it has given up on.
CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 10, 60
NO_ANSWER = 0
ABSENT = ""  # This is the version of an object that does not exist.


class Fetched(NamedTuple):
    """The start of an object, with the size and the version of the whole."""

    data: bytes
    size: int
    version: str


class Listed(NamedTuple):
    """An object in a listing."""

    name: str
    size: int
    modified: float


class BucketClient(abc.ABC):
    """One bucket. Its methods try once, and raise the library's errors, which `explain` reads."""

    service: str

    @abc.abstractmethod
    def sign_in(self) -> None:
        """Obtain the credentials."""

    @abc.abstractmethod
    def restricts_writers(self) -> bool:
        """Whether it is reached with credentials, or on loopback."""

    def without_credentials(self) -> "BucketClient | None":
        """Return None for a service that never lets a stranger write."""
        return None

    @abc.abstractmethod
    def status_of(self, error: Exception) -> int | None:
        """The HTTP status behind an error, or `NO_ANSWER` if the connection failed."""

    @abc.abstractmethod
    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        """Return up to `length` bytes of one version of an object, or None if there is none."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, if_version: str | None = None) -> bool:
        """Return False, and write nothing, if `if_version` is given and is not the object's."""

    @abc.abstractmethod
    def delete(self, name: str, if_version: str | None = None) -> None:
        """Remove the object if it exists, unless `if_version` is given and is not the object's."""

    @abc.abstractmethod
    def list(self, prefix: str, token: str | None) -> tuple[Sequence[Listed], str | None]:
        """Return a page of the objects with this prefix, and the next page's token."""

    @abc.abstractmethod
    def explain(self, error: Exception, *, writing: bool) -> StoreError:
        """Name the cause and the remedy, without any secret."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release the connections."""


def join(chunks: Iterable[bytes], progress: Callable[[], None]) -> bytes:
    data = io.BytesIO()
    for chunk in chunks:
        data.write(chunk)
        progress()
    return data.getvalue()


def by_status(status: int, code: str, rights: str, *, writing: bool) -> StoreError:
    """Explain an HTTP error. `rights` names the cloud's permissions for this kind of call."""
    if status in (401, 403):
        remedy = f"Check the credentials, and grant {rights}"
        remedy += ", or set CACHEKIT_MODE=read-only" if writing else ""
        return StoreError(f"permission denied ({code})", remedy, writes_only=writing)
    if status == 404:
        return StoreError("the bucket does not exist", "Create it, or correct the URL")
    remedy = "Check the bucket's settings, and the status of the service"
    is_about_one_call = status < 500 or status in (501, 507)
    cause = f"the service refused a request ({status} {code})"
    return StoreError(cause, remedy, writes_only=writing and is_about_one_call)


def unreachable(error: Exception) -> StoreError:
    # The error's own text may hold a signed URL.
    cause = f"the connection failed ({type(error).__name__})"
    return StoreError(cause, "Check the endpoint and the network")
