"""Google Cloud Storage, through google-cloud-storage."""

import contextlib
import io
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import requests
from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError, RefreshError
from google.auth.transport.requests import Request
from google.cloud import storage

from cachekit import StoreError
from cachekit_plugins.common.context import setting
from cachekit_plugins.stores.bucket import bucket_client, requests_pool
from cachekit_plugins.stores.bucket.bucket_client import NO_ANSWER, BucketClient, Fetched, Listed
from cachekit_plugins.stores.loopback import is_loopback

_ONCE: dict[str, Any] = {
    "timeout": (bucket_client.CONNECT_TIMEOUT_SECONDS, bucket_client.READ_TIMEOUT_SECONDS),
    "retry": None,
}


def _connect(is_anonymous: bool) -> Any:
    client = (
        storage.Client.create_anonymous_client() if is_anonymous else storage.Client(project=None)
    )
    # With this, it would read the bucket's metadata, which the roles that we ask for do not allow.
    client._bucket_metadata_cache = None
    if not client._http.is_mtls:
        requests_pool.widen(client._http)
    if not client._credentials.valid:
        client._credentials.refresh(Request())
    return client


class GcsClient(BucketClient):
    """The library finds the application default credentials and `STORAGE_EMULATOR_HOST`."""

    service = "Google Cloud Storage"

    def __init__(self, bucket: str, *, is_anonymous: bool = False) -> None:
        self._name, self._is_anonymous = bucket, is_anonymous
        self._lock = threading.Lock()
        self._client: Any = None

    @property
    def _bucket(self) -> Any:
        with self._lock:
            self._client = self._client or _connect(self._is_anonymous)
        return self._client.bucket(self._name)

    def sign_in(self) -> None:
        _ = self._bucket

    def restricts_writers(self) -> bool:
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")  # With it, no credentials are sent.
        return is_loopback(urlsplit(emulator).hostname) if emulator else not self._is_anonymous

    def without_credentials(self) -> BucketClient:
        return GcsClient(self._name, is_anonymous=True)

    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        blob, data = self._bucket.blob(name), io.BytesIO()
        try:
            with (
                setting(requests_pool.progress, progress),
                contextlib.suppress(exceptions.RequestRangeNotSatisfiable),  # It is empty.
            ):
                blob.download_to_file(data, start=0, end=length - 1, checksum=None, **_ONCE)
            if blob.generation and data.tell() < length:
                return Fetched(data.getvalue(), data.tell(), str(blob.generation))
            blob.reload(**_ONCE)  # A download does not tell the whole size.
        except exceptions.NotFound as error:
            if "bucket does not exist" in str(error):
                raise
            return None
        return Fetched(data.getvalue(), blob.size, str(blob.generation))

    def write(self, name: str, data: bytes, if_version: str | None = None) -> bool:
        generation = None if if_version is None else int(if_version or 0)
        try:
            self._bucket.blob(name).upload_from_string(
                data, "application/octet-stream", if_generation_match=generation, **_ONCE
            )
        except exceptions.PreconditionFailed:
            return False
        return True

    def delete(self, name: str, if_version: str | None = None) -> None:
        generation = int(if_version) if if_version else None
        with contextlib.suppress(exceptions.NotFound, exceptions.PreconditionFailed):
            self._bucket.blob(name).delete(if_generation_match=generation, **_ONCE)

    def list(self, prefix: str, token: str | None) -> tuple[Sequence[Listed], str | None]:
        blobs = self._bucket.list_blobs(prefix=prefix, page_token=token, **_ONCE)
        items = [Listed(it.name, it.size, it.updated.timestamp()) for it in next(blobs.pages)]
        return items, blobs.next_page_token

    def status_of(self, error: Exception) -> int | None:
        if isinstance(error, exceptions.GoogleAPICallError):
            return int(error.code or 400)
        return NO_ANSWER if isinstance(error, requests.RequestException) else None

    def explain(self, error: Exception, *, writing: bool) -> StoreError:
        if isinstance(error, exceptions.GoogleAPICallError):
            role = "roles/storage.objectUser" if writing else "roles/storage.objectViewer"
            status = self.status_of(error) or 400
            return bucket_client.by_status(status, type(error).__name__, role, writing=writing)
        if isinstance(error, DefaultCredentialsError | RefreshError):
            remedy = "Set GOOGLE_APPLICATION_CREDENTIALS, or run with a service account"
            return StoreError("no working Google credentials were found", remedy)
        return bucket_client.unreachable(error)

    def close(self) -> None:
        if self._client:
            self._client.close()
