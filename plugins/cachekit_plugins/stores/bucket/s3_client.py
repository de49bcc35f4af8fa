"""Amazon S3 and the servers that speak its protocol, through botocore."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config

from cachekit import StoreError
from cachekit_plugins.stores.bucket import bucket_client
from cachekit_plugins.stores.bucket.bucket_client import ABSENT, BucketClient, Fetched, Listed

_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_LOST_A_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class S3Client(BucketClient):
    """botocore finds the credentials, the region and `AWS_ENDPOINT_URL` as the AWS tools do."""

    service = "S3"

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._lock = threading.Lock()
        self._client: Any = None

    @property
    def _s3(self) -> Any:
        """It is made on first use, under a deadline, since finding credentials can take long."""
        with self._lock:
            if self._client is None:
                config = Config(
                    connect_timeout=bucket_client.CONNECT_TIMEOUT_SECONDS,
                    read_timeout=bucket_client.READ_TIMEOUT_SECONDS,
                    max_pool_connections=bucket_client.CONNECTIONS,
                    retries={"mode": "standard", "total_max_attempts": 2},
                    # Entries are sealed, and many S3-compatible servers refuse these checksums.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                )
                self._client = botocore.session.Session().create_client("s3", config=config)
                self._client.meta.events.register("before-sign.s3.PutObject", _send_at_once)
            return self._client

    def read(self, name: str, length: int, progress: Callable[[], None]) -> Fetched | None:
        try:
            reply = self._s3.get_object(
                Bucket=self._bucket, Key=name, Range=f"bytes=0-{length - 1}"
            )
        except exceptions.ClientError as error:
            if _code(error) == "NoSuchKey":
                return None
            if _code(error) != "InvalidRange":
                raise
            empty = self._s3.head_object(Bucket=self._bucket, Key=name)  # It has no byte 0.
            return Fetched(b"", 0, empty["ETag"])
        with contextlib.closing(reply["Body"]) as body:
            data = bucket_client.join(body.iter_chunks(bucket_client.CHUNK_BYTES), progress)
        size = reply.get("ContentRange", "").rpartition("/")[2]
        return Fetched(data, int(size or len(data)), reply["ETag"])

    def write(self, name: str, data: bytes, if_version: str | None = None) -> bool:
        condition = {} if if_version is None else {"IfMatch": if_version}
        condition = {"IfNoneMatch": "*"} if if_version == ABSENT else condition
        try:
            self._s3.put_object(Bucket=self._bucket, Key=name, Body=data, **condition)
        except exceptions.ClientError as error:
            if condition and _code(error) in _LOST_A_RACE:
                return False
            raise
        return True

    def delete(self, name: str) -> None:
        self._s3.delete_object(Bucket=self._bucket, Key=name)

    def list(self, prefix: str) -> Iterator[Listed]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix
        )
        for page in pages:
            for item in page.get("Contents", ()):
                yield Listed(item["Key"], item["LastModified"].timestamp())

    def explain(self, error: Exception, *, writing: bool) -> StoreError:
        if isinstance(error, exceptions.ClientError):
            if _code(error) in _BAD_CREDENTIALS:
                return StoreError(f"the credentials were refused ({_code(error)})", "Renew them")
            # Without the right to list, S3 answers 403 for an object that is merely missing.
            rights = (
                "s3:PutObject and s3:DeleteObject" if writing else "s3:GetObject and s3:ListBucket"
            )
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
            return bucket_client.by_status(status, _code(error), rights, writing=writing)
        if isinstance(error, exceptions.NoCredentialsError):
            remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role"
            return StoreError("no AWS credentials were found", remedy)
        broken = (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
        )
        if isinstance(error, broken):
            return bucket_client.unreachable(error)
        return StoreError(f"{type(error).__name__}: {error}"[:300], "Check the AWS settings")

    def close(self) -> None:
        if self._client:
            self._client.close()


def _send_at_once(request: Any, **_: object) -> None:
    """botocore would ask for permission to send each body, which costs a round trip."""
    del request.headers["Expect"]
