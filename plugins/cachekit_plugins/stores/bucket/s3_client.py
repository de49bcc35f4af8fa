"""Amazon S3 and the servers that speak its protocol, through botocore."""

import base64
import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import exceptions
from botocore.config import Config

from cachekit import StoreError
from cachekit_plugins.stores.bucket import bucket_client, tls
from cachekit_plugins.stores.bucket.bucket_client import NO_ANSWER, BucketClient, Fetched, Listed
from cachekit_plugins.stores.loopback import is_loopback

_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_LOST_A_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_BROKEN = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_ENCRYPTION = {
    "AWS_SERVER_SIDE_ENCRYPTION": "ServerSideEncryption",
    "AWS_SSE_KMS_KEY_ID": "SSEKMSKeyId",
}


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _connect(is_anonymous: bool) -> Any:
    session = botocore.session.Session()
    if not is_anonymous and (credentials := session.get_credentials()):
        credentials.get_frozen_credentials()  # A role is assumed only now.
    config = Config(
        signature_version=botocore.UNSIGNED if is_anonymous else None,
        connect_timeout=bucket_client.CONNECT_TIMEOUT_SECONDS,
        read_timeout=bucket_client.READ_TIMEOUT_SECONDS,
        max_pool_connections=bucket_client.CONNECTIONS,
        retries={"mode": "standard", "total_max_attempts": 1},
        # Entries are sealed, and many S3-compatible servers refuse these checksums.
        request_checksum_calculation=os.environ.get(
            "AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"
        ),
        response_checksum_validation="when_required",
    )
    # The AWS command line reads this variable, and botocore only AWS_DEFAULT_REGION.
    client = session.create_client("s3", os.environ.get("AWS_REGION") or None, config=config)
    client.meta.events.register("before-sign.s3.PutObject", _send_at_once)
    with contextlib.suppress(AttributeError, KeyError):  # It is private, and only saves time.
        pools = client._endpoint.http_session._manager
        tls.load_certificates_once(pools.connection_pool_kw["ssl_context"])
    return client


class S3Client(BucketClient):
    """botocore finds the credentials, the region and `AWS_ENDPOINT_URL` as the AWS tools do."""

    service = "S3"

    def __init__(self, bucket: str, *, is_anonymous: bool = False) -> None:
        self._bucket, self._is_anonymous = bucket, is_anonymous
        self._lock = threading.Lock()
        self._client: Any = None
        self._put_options = {
            option: os.environ[name] for name, option in _ENCRYPTION.items() if os.environ.get(name)
        }
        self._needs_md5 = False
        self._quotes_etags: bool | None = None

    @property
    def _s3(self) -> Any:
        """It is made on first use, under a deadline, since finding credentials can take long."""
        with self._lock:
            self._client = self._client or _connect(self._is_anonymous)
            return self._client

    def sign_in(self) -> None:
        _ = self._s3

    def restricts_writers(self) -> bool:
        return not self._is_anonymous or is_loopback(urlsplit(self._s3.meta.endpoint_url).hostname)

    def without_credentials(self) -> BucketClient:
        return S3Client(self._bucket, is_anonymous=True)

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
        options = {**self._put_options, "Bucket": self._bucket, "Key": name, "Body": data}
        if needs_md5 := self._needs_md5:
            md5 = hashlib.md5(data, usedforsecurity=False)
            options["ContentMD5"] = base64.b64encode(md5.digest()).decode()
        try:
            return self._if_unchanged(functools.partial(self._s3.put_object, **options), if_version)
        except exceptions.ClientError as error:
            # A bucket with Object Lock asks for it, and S3 Express refuses it.
            if needs_md5 or "Content-MD5" not in str(error):
                raise
        self._needs_md5 = True
        return self.write(name, data, if_version)

    def delete(self, name: str, if_version: str | None = None) -> None:
        delete = functools.partial(self._s3.delete_object, Bucket=self._bucket, Key=name)
        self._if_unchanged(delete, if_version)

    def _if_unchanged(self, request: "functools.partial[object]", version: str | None) -> bool:
        def attempt(**condition: str) -> bool:
            try:
                request(**condition)
            except exceptions.ClientError as error:
                if condition and _code(error) in _LOST_A_RACE:
                    return False
                raise
            return True

        if not version:
            return attempt() if version is None else attempt(IfNoneMatch="*")
        # Ceph takes a quoted ETag for another one. Only a write shows which form a server wants.
        for is_quoted in (True, False) if self._quotes_etags is None else (self._quotes_etags,):
            if attempt(IfMatch=version if is_quoted else version.strip('"')):
                self._quotes_etags = is_quoted if "Body" in request.keywords else self._quotes_etags
                return True
        return False

    def list(self, prefix: str, token: str | None) -> tuple[Sequence[Listed], str | None]:
        more = {"ContinuationToken": token} if token else {}
        page = self._s3.list_objects_v2(Bucket=self._bucket, Prefix=prefix, **more)
        items = [
            Listed(item["Key"], item.get("Size", 0), item["LastModified"].timestamp())
            for item in page.get("Contents", ())
        ]
        return items, page.get("NextContinuationToken")

    def status_of(self, error: Exception) -> int | None:
        if isinstance(error, exceptions.ClientError):
            return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400))
        return NO_ANSWER if isinstance(error, _BROKEN) else None

    def explain(self, error: Exception, *, writing: bool) -> StoreError:
        if isinstance(error, exceptions.ClientError):
            if _code(error) in _BAD_CREDENTIALS:
                return StoreError(f"the credentials were refused ({_code(error)})", "Renew them")
            # Without the right to list, S3 answers 403 for an object that is merely missing.
            rights = (
                "s3:PutObject and s3:DeleteObject" if writing else "s3:GetObject and s3:ListBucket"
            )
            status = self.status_of(error) or 400
            return bucket_client.by_status(status, _code(error), rights, writing=writing)
        if isinstance(error, exceptions.NoCredentialsError):
            remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role"
            return StoreError("no AWS credentials were found", remedy)
        if isinstance(error, _BROKEN):
            return bucket_client.unreachable(error)
        return StoreError(f"{type(error).__name__}: {error}"[:300], "Check the AWS settings")

    def close(self) -> None:
        if self._client:
            self._client.close()


def _send_at_once(request: Any, **_: object) -> None:
    """botocore would ask for permission to send each body, which costs a round trip."""
    del request.headers["Expect"]
