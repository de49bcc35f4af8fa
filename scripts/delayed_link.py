"""A loopback proxy that makes a server distant, and counts Redis's reads and HTTP's requests."""

import contextlib
import queue
import re
import socket
import threading
import time
from collections import Counter

# Connecting, and reading entries and lists. The writer thread's refreshes use none of these.
_READING = re.compile(rb"\r\n(HELLO|CLIENT|AUTH|SELECT|GET|GETRANGE|ZREVRANGE)\r\n")
_REQUEST = re.compile(rb"(GET|PUT|HEAD|DELETE|POST) /\S* HTTP/1")


class DelayedLink:
    """A proxy that adds a round-trip time, and counts the round trips."""

    def __init__(self, server_port: int, round_trip_seconds: float) -> None:
        self.reads = 0
        self.requests = Counter[str]()
        self._server_port = server_port
        self._one_way = round_trip_seconds / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "DelayedLink":
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        counted = threading.Event()  # Until the server answers, more requests are the same trip.
        with client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            time.sleep(2 * self._one_way)  # TCP's own handshake.
            replies = threading.Thread(target=self._forward, args=(server, client, counted, False))
            replies.daemon = True
            replies.start()
            self._forward(client, server, counted, True)
            replies.join()

    def _forward(
        self, source: socket.socket, target: socket.socket, counted: threading.Event, asks: bool
    ) -> None:
        """Data keeps flowing while earlier data is under way, as on a real link."""
        under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def deliver() -> None:
            with contextlib.suppress(OSError):
                for due, data in iter(under_way.get, (0, b"")):
                    time.sleep(max(0, due - time.monotonic()))
                    if not asks:
                        counted.clear()
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        delivery = threading.Thread(target=deliver, daemon=True)
        delivery.start()
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if asks and not counted.is_set() and _READING.search(data):
                    counted.set()
                    self.reads += 1
                if asks and (request := _REQUEST.match(data)):
                    self.requests[
                        "LIST" if b"list-type" in request[0] else request[1].decode()
                    ] += 1
                under_way.put((time.monotonic() + self._one_way, data))
        under_way.put((0, b""))
        delivery.join()
