"""Bucket URLs, and the extra that each cloud needs."""

import importlib
import re
from typing import NamedTuple

from cachekit import SettingsError, StoreError
from cachekit_plugins.stores.bucket.bucket_client import BucketClient

# This maps each scheme to its extra, its module and its class.
_S3, _GCS = ("s3", "s3_client", "S3Client"), ("gcs", "gcs_client", "GcsClient")
_CLOUDS = {"s3": _S3, "gs": _GCS, "gcs": _GCS, "az": ("azure", "azure_client", "AzureClient")}


class BucketAddress(NamedTuple):
    """A parsed bucket URL. The prefix is empty, or ends in a slash."""

    scheme: str
    bucket: str
    prefix: str


def parse(url: str) -> BucketAddress | None:
    """Return None if `url` is not for a bucket, and raise `SettingsError` if it is malformed."""
    scheme, separator, rest = url.partition("://")
    if not separator or scheme.lower() not in _CLOUDS:
        return None
    bucket, _, path = rest.partition("/")
    if "@" in bucket or "?" in rest:
        raise SettingsError(
            "a bucket's URL takes no credentials or options; use the cloud's variables"
        )
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII):
        raise SettingsError(f"name a bucket, as in {scheme}://my-bucket/cachekit")
    folders = [folder for folder in path.split("/") if folder]
    if {".", ".."} & set(folders):
        raise SettingsError("a bucket's prefix cannot hold . or .. as a folder")
    return BucketAddress(scheme.lower(), bucket, "".join(f"{folder}/" for folder in folders))


def client_for(address: BucketAddress) -> BucketClient:
    extra, module, name = _CLOUDS[address.scheme]
    try:
        client: BucketClient = getattr(importlib.import_module(f"{__package__}.{module}"), name)(
            address.bucket
        )
    except ImportError as error:
        cause = f"the extra [{extra}] is not installed (there is no module {error.name})"
        raise StoreError(
            cause, f"Install cachekit with it, as in pip install '.[{extra}]'"
        ) from None
    return client
