"""For the tests of plugins and of users. It needs pytest, and for the fixture fakeredis."""

import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cachekit.testing.contract")

from cachekit.testing.contract import StoreContract  # noqa: E402

__all__ = ["StoreContract", "cachekit_fakeredis"]


@pytest.fixture
def cachekit_fakeredis(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """Turns cachekit on with an empty in-memory Redis and an empty disk, and yields the URL.

    The server listens on the loopback interface, so compile workers and child processes reach it.
    """
    import fakeredis

    from cachekit import runtime

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cachekit-inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cachekit-triton"))
    monkeypatch.delenv("CACHEKIT_DISABLE", raising=False)
    with fakeredis.TcpFakeServer(("127.0.0.1", 0)) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"redis://127.0.0.1:{server.server_address[1]}"
        try:
            runtime.disable()
            runtime.reset_counters()
            runtime.enable(url, mode="read-write", summary=False, timeout=30)
            yield url
        finally:
            runtime.disable()
            server.shutdown()
