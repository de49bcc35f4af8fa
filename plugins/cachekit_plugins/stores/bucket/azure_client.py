"""Azure Blob Storage, through azure-storage-blob."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from azure.core import MatchConditions, exceptions
from azure.storage.blob import ContainerClient

from cachekit import SettingsError, StoreError
from cachekit_plugins.stores.bucket import bucket_client
from cachekit_plugins.stores.bucket.bucket_client import ABSENT, BucketClient, Fetched, Listed

_LOST_A_RACE = ("BlobAlreadyExists", "ConditionNotMet", "BlobNotFound")
_OPTIONS: dict[str, Any] = {
    "connection_timeout": bucket_client.CONNECT_TIMEOUT_SECONDS,
    "read_timeout": bucket_client.READ_TIMEOUT_SECONDS,
    # The default would wait 15 s before its first retry.
    "retry_total": 1,
    "initial_backoff": 0,
    "increment_base": 0,
    "random_jitter_range": 0,
    # Each part is one request, after which a download reports progress.
    "max_single_get_size": 4 << 20,
}


def _code(error: Exception) -> str:
    code = getattr(error, "error_code", None)
    return str(getattr(code, "value", code))


def _connect(container: str) -> Any:
    """Use the variables that the Azure command line uses, and else the machine's identity."""
    if text := os.environ.get("AZURE_STORAGE_CONNECTION_STRING"):
        try:
            return ContainerClient.from_connection_string(text, container, **_OPTIONS)
        except ValueError:
            raise SettingsError("AZURE_STORAGE_CONNECTION_STRING is malformed") from None
    account = _variable("ACCOUNT", "ACCOUNT_NAME")
    if not account:
        remedy = "Set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
        raise StoreError("no storage account is named", remedy)
    credential: Any = _variable("KEY", "ACCOUNT_KEY", "SAS_TOKEN")
    if not credential:
        from azure.identity import DefaultAzureCredential

        credential = DefaultAzureCredential()
    url = f"https://{account}.blob.core.windows.net"
    return ContainerClient(url, container, credential=credential, **_OPTIONS)


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)


class AzureClient(BucketClient):
    """One container of a storage account."""

    service = "Azure Blob Storage"

    def __init__(self, container: str) -> None:
        self._container = _connect(container)

    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        try:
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

    def delete(self, name: str) -> None:
        with contextlib.suppress(exceptions.ResourceNotFoundError):
            self._container.delete_blob(name)

    def list(self, prefix: str) -> Iterator[Listed]:
        for blob in self._container.list_blobs(name_starts_with=prefix):
            yield Listed(blob.name, blob.last_modified.timestamp())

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
