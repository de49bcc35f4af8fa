"""Hands a command of nvcc to the job that has started it, or else runs it.

It runs once for each kernel, so it imports as little as it can, and nothing of cachekit.
"""

import _socket
import marshal
import os
import sys

_GREETING_SECONDS = 10.0


def _ask(command: list[str]) -> tuple[int, bytes] | None:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        # A caller that holds Python's lock keeps the job from answering.
        connection.settimeout(_GREETING_SECONDS)
        connection.connect(os.environ["_CACHEKIT_NVCC_SOCKET"])
        if not connection.recv(1):
            return None
        connection.settimeout(None)
        connection.sendall(marshal.dumps((command, os.getcwd(), dict(os.environ))))
        connection.shutdown(_socket.SHUT_WR)
        status, output = marshal.loads(b"".join(iter(lambda: connection.recv(1 << 16), b"")))
    except (OSError, EOFError):
        return None
    finally:
        connection.close()
    return status, output


if __name__ == "__main__":
    if (answer := _ask(sys.argv[1:])) is None:
        os.execv(sys.argv[1], sys.argv[1:])
    sys.stdout.buffer.write(answer[1])
    sys.exit(answer[0])
