"""Google Cloud Storage, through google-cloud-storage."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any

from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError, RefreshError
from google.cloud import storage

from cachekit import StoreError
from cachekit_plugins.stores.bucket import bucket_client
from cachekit_plugins.stores.bucket.bucket_client import BucketClient, Fetched, Listed

_TIMEOUT = (bucket_client.CONNECT_TIMEOUT_SECONDS, bucket_client.READ_TIMEOUT_SECONDS)
_RETRY = storage.retry.DEFAULT_RETRY.with_delay(0.1).with_timeout(1.0)


class _Download(io.BytesIO):
    """A buffer that reports each write as progress."""

    progress: Callable[[], None]

    def write(self, data: Any, /) -> int:
        if (
            self.tell() // bucket_client.CHUNK_BYTES
            != (self.tell() + len(data)) // bucket_client.CHUNK_BYTES
        ):
            self.progress()
        return super().write(data)


class GcsClient(BucketClient):
    """The library finds the application default credentials and `STORAGE_EMULATOR_HOST`."""

    service = "Google Cloud Storage"

    def __init__(self, bucket: str) -> None:
        self._name = bucket
        self._lock = threading.Lock()
        self._client: Any = None

    @property
    def _bucket(self) -> Any:
        with self._lock:
            self._client = self._client or storage.Client(project=None)
        return self._client.bucket(self._name)

    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        blob, data = self._bucket.blob(name), _Download()
        data.progress = progress
        try:
            with contextlib.suppress(exceptions.RequestRangeNotSatisfiable):  # It is empty.
                blob.download_to_file(
                    data, start=0, end=length - 1, checksum=None, timeout=_TIMEOUT, retry=_RETRY
                )
            if blob.generation and data.tell() < length:
                return Fetched(data.getvalue(), data.tell(), str(blob.generation))
            blob.reload(timeout=_TIMEOUT, retry=_RETRY)  # A download does not tell the whole size.
        except exceptions.NotFound as error:
            if "bucket does not exist" in str(error):
                raise
            return None
        return Fetched(data.getvalue(), blob.size, str(blob.generation))

    def write(self, name: str, data: bytes, if_version: str | None = None) -> bool:
        generation = None if if_version is None else int(if_version or 0)
        try:
            self._bucket.blob(name).upload_from_string(
                data,
                "application/octet-stream",
                if_generation_match=generation,
                timeout=_TIMEOUT,
                retry=_RETRY,
            )
        except exceptions.PreconditionFailed:
            return False
        return True

    def delete(self, name: str) -> None:
        with contextlib.suppress(exceptions.NotFound):
            self._bucket.blob(name).delete(timeout=_TIMEOUT, retry=_RETRY)

    def list(self, prefix: str) -> Iterator[Listed]:
        for blob in self._bucket.list_blobs(prefix=prefix, timeout=_TIMEOUT, retry=_RETRY):
            yield Listed(blob.name, blob.updated.timestamp())

    def explain(self, error: Exception, *, writing: bool) -> StoreError:
        if isinstance(error, exceptions.RetryError) and error.cause:
            error = error.cause
        if isinstance(error, exceptions.TooManyRequests):  # An object takes one write a second.
            return StoreError("the service limits the rate of requests", some_keys=True)
        if isinstance(error, exceptions.GoogleAPICallError):
            role = "roles/storage.objectUser" if writing else "roles/storage.objectViewer"
            status = int(error.code or 400)
            return bucket_client.by_status(status, type(error).__name__, role, writing=writing)
        if isinstance(error, DefaultCredentialsError | RefreshError):
            remedy = "Set GOOGLE_APPLICATION_CREDENTIALS, or run with a service account"
            return StoreError("no working Google credentials were found", remedy)
        return bucket_client.unreachable(error)

    def close(self) -> None:
        if self._client:
            self._client.close()
