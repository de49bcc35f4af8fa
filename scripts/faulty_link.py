"""A loopback proxy in front of a server, whose replies can be made to misbehave."""

import contextlib
import socket
import threading
import time


class FaultyLink:
    """`mode` may be changed at any time:

    - "healthy" passes everything on, and "slow" does so at about 1 MB/s
    - "silent" takes commands and never answers
    - "drip" answers one byte every `drip_seconds`
    - "cut" hangs up in the middle of a reply

    New connections go to `server_port`, which may be changed too.
    """

    def __init__(self, server_port: int, mode: str = "healthy", drip_seconds: float = 0.2) -> None:
        self.mode = mode
        self.drip_seconds = drip_seconds
        self.connections = 0
        self.server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._forgotten: dict[socket.socket, bool] = {}
        self.port: int = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "FaultyLink":
        return self

    def __exit__(self, *_: object) -> None:
        _hang_up(*self._sockets)

    def forget(self, *, silently: bool) -> None:
        """Drop the open connections as a load balancer does, which a client notices only in use."""
        self._forgotten |= dict.fromkeys(self._sockets, silently)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                server = socket.create_connection(("127.0.0.1", self.server_port))
                self._sockets += [client, server]
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source: socket.socket, target: socket.socket, is_reply: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(16384):
                if source in self._forgotten:
                    if self._forgotten[source]:
                        continue
                    break
                mode = self.mode if is_reply else "healthy"
                if mode == "cut":
                    target.sendall(data[: len(data) // 2])
                    break
                if mode == "drip":
                    for byte in data:
                        time.sleep(self.drip_seconds)
                        target.sendall(bytes([byte]))
                elif mode != "silent":
                    time.sleep(len(data) / 10**6 if mode == "slow" else 0)
                    target.sendall(data)
        _hang_up(source, target)


def _hang_up(*sockets: socket.socket) -> None:
    for connection in sockets:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
