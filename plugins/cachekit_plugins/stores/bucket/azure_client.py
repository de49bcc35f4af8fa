"""Azure Blob Storage, through azure-storage-blob."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import requests
from azure.core import MatchConditions, exceptions
from azure.storage.blob import ContainerClient

from cachekit import SettingsError, StoreError
from cachekit_plugins.common.context import setting
from cachekit_plugins.stores.bucket import bucket_client, requests_pool
from cachekit_plugins.stores.bucket.bucket_client import (
    ABSENT,
    NO_ANSWER,
    BucketClient,
    Fetched,
    Listed,
)
from cachekit_plugins.stores.loopback import is_loopback

_LOST_A_RACE = ("BlobAlreadyExists", "ConditionNotMet", "BlobNotFound")
_SCOPE = "https://storage.azure.com/.default"
_OPTIONS: dict[str, Any] = {
    "connection_timeout": bucket_client.CONNECT_TIMEOUT_SECONDS,
    "read_timeout": bucket_client.READ_TIMEOUT_SECONDS,
    "retry_total": 0,
    "max_single_get_size": 4 << 20,  # It holds each part in memory twice.
    "logger": logging.Logger("cachekit.azure", logging.WARNING),  # It logs each request as INFO.
}


class _Identity:
    """The machine's identity. Its token is kept, since some sources run a program for each."""

    def __init__(self) -> None:
        from azure.identity import DefaultAzureCredential

        self._source, self._lock = DefaultAzureCredential(), threading.Lock()
        self._token: Any = None

    def get_token(self, *scopes: str, **options: Any) -> Any:
        is_challenged = options.get("claims") or options.get("tenant_id")
        with self._lock:
            if is_challenged or not self._token or self._token.expires_on < time.time() + 300:
                self._token = self._source.get_token(*scopes, **options)
            return self._token


def _code(error: Exception) -> str:
    code = getattr(error, "error_code", None)
    return str(getattr(code, "value", code))


def _connect(container: str) -> Any:
    """Use the variables that the Azure command line uses, and else the machine's identity."""
    options = {**_OPTIONS, "session": requests_pool.widen(requests.Session())}
    if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        try:
            return ContainerClient.from_connection_string(text, container, **options)
        except ValueError:
            raise SettingsError("AZURE_STORAGE_CONNECTION_STRING is malformed") from None
    account = _variable("ACCOUNT", "ACCOUNT_NAME")
    if not account:
        remedy = "Set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
        raise StoreError("no storage account is named", remedy)
    credential: Any = _variable("KEY", "ACCOUNT_KEY", "SAS_TOKEN") or _Identity()
    url = f"https://{account}.blob.core.windows.net"
    return ContainerClient(url, container, credential=credential, **options)


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


class AzureClient(BucketClient):
    """One container of a storage account."""

    service = "Azure Blob Storage"

    def __init__(self, container: str) -> None:
        self._container = _connect(container)

    def sign_in(self) -> None:
        if isinstance(self._container.credential, _Identity):
            self._container.credential.get_token(_SCOPE)

    def restricts_writers(self) -> bool:
        url = urlsplit(self._container.url)  # A shared access signature is its query.
        return bool(self._container.credential or url.query) or is_loopback(url.hostname)

    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        try:
            with setting(requests_pool.progress, progress):
                download = self._container.download_blob(name, 0, length)
                data = bucket_client.join(download.chunks(), progress)
        except exceptions.HttpResponseError as error:
            if _code(error) == "BlobNotFound":
                return None
            if _code(error) == "ConditionNotMet":  # It was replaced between two parts.
                return self.read(name, length, progress)
            if error.status_code != 416:
                raise
            empty = self._container.get_blob_client(name).get_blob_properties()
            return Fetched(b"", 0, empty.etag)
        size = int(download.properties.content_range.rpartition("/")[2])
        return Fetched(data, size, download.properties.etag)

    def write(self, name: str, data: bytes, if_version: str | None = None) -> bool:
        condition = {"etag": if_version, "match_condition": MatchConditions.IfNotModified}
        try:
            self._container.upload_blob(
                name, data, overwrite=if_version != ABSENT, **(condition if if_version else {})
            )
        except exceptions.HttpResponseError as error:
            if if_version is not None and _code(error) in _LOST_A_RACE:
                return False
            raise
        return True

    def delete(self, name: str, if_version: str | None = None) -> None:
        condition = {"etag": if_version, "match_condition": MatchConditions.IfNotModified}
        try:
            self._container.delete_blob(name, **(condition if if_version else {}))
        except exceptions.HttpResponseError as error:
            if _code(error) not in _LOST_A_RACE:
                raise

    def list(self, prefix: str, token: str | None) -> tuple[Sequence[Listed], str | None]:
        pages = self._container.list_blobs(name_starts_with=prefix).by_page(token)
        items = [Listed(it.name, it.size, it.last_modified.timestamp()) for it in next(pages)]
        return items, pages.continuation_token

    def status_of(self, error: Exception) -> int | None:
        if isinstance(error, exceptions.ServiceRequestError | exceptions.ServiceResponseError):
            return NO_ANSWER
        return error.status_code if isinstance(error, exceptions.HttpResponseError) else None

    def explain(self, error: Exception, *, writing: bool) -> StoreError:
        if isinstance(error, exceptions.HttpResponseError) and error.status_code:
            role = f"Storage Blob Data {'Contributor' if writing else 'Reader'}"
            return bucket_client.by_status(error.status_code, _code(error), role, writing=writing)
        if isinstance(error, exceptions.ClientAuthenticationError):
            remedy = "Set AZURE_STORAGE_KEY, or run with a managed identity"
            return StoreError("no working Azure credentials were found", remedy)
        return bucket_client.unreachable(error)

    def close(self) -> None:
        self._container.close()
