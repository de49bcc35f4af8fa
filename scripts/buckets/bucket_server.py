"""Serves one bucket in one protocol."""

import base64
import http.server
import ssl
import threading
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from scripts import s3_server
from scripts.buckets import protocols
from scripts.buckets.bucket_state import Bucket, Quirks, Refusal


class _Handler(http.server.BaseHTTPRequestHandler):
    """One connection."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: "BucketServer"

    def _answer(self) -> None:
        url, protocol = urlsplit(self.path), self.server.protocol
        headers = {name.lower(): value for name, value in self.headers.items()}
        headers["origin"] = self.server.endpoint
        body = self.rfile.read(int(headers.get("content-length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = protocols.Request(self.command, unquote(url.path), query, headers, body)
        self.server.latest[self.command] = request
        try:
            reply = protocol.answer(request)
        except Refusal as refusal:
            reply = protocol.refuse(refusal)
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": str(len(reply.body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def log_message(self, *_: Any) -> None:
        """Nothing is logged."""


class BucketServer(http.server.ThreadingHTTPServer):
    """It takes any credentials, and none. `scheme` is that of the store's URL."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, scheme: str, quirks: Quirks, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bucket, self._tls = Bucket(quirks), tls
        self.protocol = protocols.BY_SCHEME[scheme](self.bucket)
        self.latest: dict[str, protocols.Request] = {}  # By method.
        self.url = f"{scheme}://{protocols.NAME}/a team"
        self.endpoint = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def environment(self) -> dict[str, str]:
        """With these, no library looks anywhere else for an endpoint or for credentials."""
        key = base64.b64encode(b"the key of the tests").decode()
        endpoint = f"{self.endpoint}/{protocols.ACCOUNT}"
        azure = f"AccountName={protocols.ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}"
        return {
            **s3_server.environment(self.server_port),
            **dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), self.endpoint),
            "AZURE_STORAGE_CONNECTION_STRING": azure,
        }

    def finish_request(self, request: Any, client_address: Any) -> None:
        self.bucket.requests["connections"] += 1
        with self._tls.wrap_socket(request, server_side=True) if self._tls else request as secured:
            super().finish_request(secured, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client may hang up at any time."""
