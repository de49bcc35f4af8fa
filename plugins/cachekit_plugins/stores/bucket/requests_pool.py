"""The connections of the Google and Azure libraries, which both use `requests`."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from requests import Session
from requests.adapters import HTTPAdapter
from urllib3.util.ssl_ import create_urllib3_context

from cachekit_plugins.stores.bucket import tls
from cachekit_plugins.stores.bucket.bucket_client import CHUNK_BYTES, CONNECTIONS

# A download on this thread reports to it. The libraries report only whole parts, or nothing.
progress: ContextVar[Callable[[], None]] = ContextVar("cachekit_progress", default=lambda: None)


class _Adapter(HTTPAdapter):  # type: ignore[misc]
    """Shares one TLS context between its connections, and reports the progress of downloads."""

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        context = tls.load_certificates_once(create_urllib3_context())
        super().init_poolmanager(*args, **kwargs, ssl_context=context)

    def build_response(self, request: Any, raw: Any) -> Any:
        stream, report = raw.stream, progress.get()

        def reporting(*args: Any, **kwargs: Any) -> Iterator[bytes]:
            size = 0
            for chunk in stream(*args, **kwargs):
                if (size := size + len(chunk)) >= CHUNK_BYTES:
                    size = 0
                    report()
                yield chunk

        raw.stream = reporting
        return super().build_response(request, raw)


def widen(session: Session) -> Session:
    """Give the session a connection for each of our threads. It comes with ten."""
    for scheme in ("https://", "http://"):
        session.mount(scheme, _Adapter(pool_maxsize=CONNECTIONS))
    return session
