"""As much of the protocols of S3, GCS and Azure as their libraries use for us."""

import base64
import email.utils
import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

import google_crc32c

from scripts.buckets.bucket_state import Bucket, Refusal, Stored

NAME, ACCOUNT = "cachekit", "account"


class Request(NamedTuple):
    """Its path is decoded, and the names of its headers are in lower case."""

    method: str
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]
    body: bytes


@dataclass
class Reply:
    """An HTTP response."""

    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def _require(name: str) -> None:
    if name != NAME:
        raise Refusal(404, "NoSuchBucket", "The specified bucket does not exist.")


def _iso(found: Stored) -> str:
    return datetime.fromtimestamp(found.modified, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _version(found: Stored) -> dict[str, str]:
    modified = email.utils.formatdate(found.modified, usegmt=True)
    return {"ETag": f'"{found.generation}"', "Last-Modified": modified}


def _content(found: Stored, wanted: str | None) -> Reply:
    if wanted is None:
        return Reply(200, found.data, _version(found))
    if not found.data:
        raise Refusal(416, "InvalidRange")
    first, last = map(int, re.findall(r"\d+", wanted))
    part = found.data[first : last + 1]
    span = {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(found.data)}"}
    return Reply(206, part, _version(found) | span)


def _condition(bucket: Bucket, headers: Mapping[str, str]) -> int | None:
    if (etag := headers.get("if-match")) is None:
        return 0 if "if-none-match" in headers else None
    return -1 if bucket.quirks.unquoted_etags and '"' in etag else int(etag.strip('"'))


def _xml(status: int, text: str) -> Reply:
    return Reply(
        status, f'<?xml version="1.0"?>{text}'.encode(), {"Content-Type": "application/xml"}
    )


class S3:
    """With the bucket's name in the path."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def answer(self, request: Request) -> Reply:
        bucket, (container, _, name) = self.bucket, request.path[1:].partition("/")
        _require(container)
        if not name:
            found, last = bucket.page(
                request.query["prefix"], request.query.get("continuation-token", "")
            )
            items = "".join(
                f"<Contents><Key>{escape(key)}</Key><Size>{len(it.data)}</Size>"
                f"<LastModified>{_iso(it)}</LastModified></Contents>"
                for key, it in found.items()
            )
            more = last and f"<NextContinuationToken>{escape(last)}</NextContinuationToken>"
            return _xml(200, f"<ListBucketResult>{items}{more}</ListBucketResult>")
        if request.method == "PUT":
            if bucket.quirks.needs_md5 and "content-md5" not in request.headers:
                raise Refusal(400, "InvalidRequest", "Content-MD5 HTTP header is required")
            return Reply(
                200,
                b"",
                _version(bucket.put(name, request.body, _condition(bucket, request.headers))),
            )
        if request.method == "DELETE":
            bucket.delete(name, _condition(bucket, request.headers))
            return Reply(204)
        return _content(bucket.get(name), request.headers.get("range"))

    def refuse(self, error: Refusal) -> Reply:
        return _xml(
            error.status,
            f"<Error><Code>{error.code}</Code><Message>{error.message}</Message></Error>",
        )


class Google(S3):
    """Its JSON API."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket)
        self._uploads: dict[str, tuple[str, int | None, bytearray]] = {}

    def answer(self, request: Request) -> Reply:
        bucket, query = self.bucket, request.query
        container, objects, name = request.path.partition("/b/")[2].partition("/o")
        if not objects:
            bucket.requests["bucket metadata"] += 1
            raise Refusal(403, "Forbidden")
        _require(container)
        name = name.removeprefix("/")
        generation = int(query["ifGenerationMatch"]) if "ifGenerationMatch" in query else None
        if request.method in ("POST", "PUT"):
            return self._upload(request, generation)
        if request.method == "DELETE":
            if not bucket.delete(name, generation):
                raise Refusal(404, "NoSuchKey")
            return Reply(204)
        if not name:
            page, last = bucket.page(query["prefix"], query.get("pageToken", ""))
            items = [self._metadata(*item) for item in page.items()]
            return self._json(200, {"items": items} | ({"nextPageToken": last} if last else {}))
        found = bucket.get(name)
        if query.get("alt") != "media":
            return self._json(200, self._metadata(name, found))
        reply = _content(found, request.headers.get("range"))
        reply.headers["X-Goog-Generation"] = str(found.generation)
        return reply

    def refuse(self, error: Refusal) -> Reply:
        return self._json(error.status, {"error": {"code": error.status, "message": error.message}})

    def _upload(self, request: Request, generation: int | None) -> Reply:
        if "upload_id" in request.query:
            name, generation, data = self._uploads[request.query["upload_id"]]
            data += request.body
            if not request.headers["content-range"].endswith(f"/{len(data)}"):
                return Reply(308, b"", {"Range": f"bytes=0-{len(data) - 1}"})
        elif request.query["uploadType"] == "resumable":
            self._uploads[upload := uuid.uuid4().hex] = (
                json.loads(request.body)["name"],
                generation,
                bytearray(),
            )
            url = f"{request.headers['origin']}{request.path}?upload_id={upload}"
            return Reply(200, b"", {"Location": url})
        else:
            boundary = request.body.partition(b"\r\n")[0]
            parts = [part.partition(b"\r\n\r\n")[2][:-2] for part in request.body.split(boundary)]
            name, data = json.loads(parts[1])["name"], bytearray(parts[2])
        return self._json(200, self._metadata(name, self.bucket.put(name, bytes(data), generation)))

    def _metadata(self, name: str, found: Stored) -> dict[str, str]:
        checksum = base64.b64encode(google_crc32c.Checksum(found.data).digest()).decode()
        numbers = {"generation": str(found.generation), "size": str(len(found.data))}
        return {"name": name, "updated": _iso(found), "crc32c": checksum, **numbers}

    def _json(self, status: int, content: Any) -> Reply:
        return Reply(status, json.dumps(content).encode(), {"Content-Type": "application/json"})


class Azure(S3):
    """With the account's name in the path, as its emulator has it."""

    def answer(self, request: Request) -> Reply:
        bucket, headers = self.bucket, request.headers
        container, _, name = request.path.removeprefix(f"/{ACCOUNT}/").partition("/")
        _require(container)
        condition = _condition(bucket, headers)
        if not name:
            page, last = bucket.page(request.query["prefix"], request.query.get("marker", ""))
            blobs = "".join(
                f"<Blob><Name>{escape(key)}</Name><Properties><Content-Length>{len(it.data)}"
                f"</Content-Length><Last-Modified>{_version(it)['Last-Modified']}</Last-Modified>"
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
                for key, it in page.items()
            )
            text = f"<Blobs>{blobs}</Blobs><NextMarker>{escape(last)}</NextMarker>"
            return _xml(200, f"<EnumerationResults>{text}</EnumerationResults>")
        if request.method == "PUT":
            if condition == 0 and name in bucket.objects:
                raise Refusal(409, "BlobAlreadyExists")
            return Reply(201, b"", _version(bucket.put(name, request.body, condition)))
        if request.method == "DELETE":
            if not bucket.delete(name, condition):
                raise Refusal(404, "NoSuchKey")
            return Reply(202)
        if condition not in (None, (found := bucket.get(name)).generation):
            raise Refusal(412, "PreconditionFailed")
        reply = _content(found, headers.get("x-ms-range"))
        reply.headers["x-ms-blob-type"] = "BlockBlob"
        return reply

    def refuse(self, error: Refusal) -> Reply:
        own_names = {
            "NoSuchKey": "BlobNotFound",
            "NoSuchBucket": "ContainerNotFound",
            "PreconditionFailed": "ConditionNotMet",
            "SlowDown": "ServerBusy",
        }
        code = own_names.get(error.code, error.code)
        reply = super().refuse(Refusal(error.status, code))
        reply.headers["x-ms-error-code"] = code
        return reply


BY_SCHEME = {"s3": S3, "gs": Google, "az": Azure}
