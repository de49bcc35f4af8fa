"""The few operations that the bucket store needs of a cloud's own library."""

import abc
import io
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cachekit import StoreError

CHUNK_BYTES = 256 * 1024
CONNECTIONS = 32
# Deadlines are the core's job. These only free a thread that it has given up on.
CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 10, 60
ABSENT = ""  # This is the version of an object that does not exist.


class Fetched(NamedTuple):
    """The start of an object, with the size and the version of the whole."""

    data: bytes
    size: int
    version: str


class Listed(NamedTuple):
    """An object in a listing."""

    name: str
    modified: float


class BucketClient(abc.ABC):
    """One bucket. Its methods raise the library's own errors, which `explain` translates."""

    service: str

    @abc.abstractmethod
    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        """Return up to `length` bytes of one version of an object, or None if there is none."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, if_version: str | None = None) -> bool:
        """Return False, and write nothing, if `if_version` is given and is not the object's."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Remove the object if it exists."""

    @abc.abstractmethod
    def list(self, prefix: str) -> Iterator[Listed]:
        """Yield each object whose name starts with `prefix`."""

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
