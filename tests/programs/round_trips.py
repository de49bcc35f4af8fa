"""Counts round trips where redis-py sends a batch of commands, whose replies it then waits for.

A count on the wire depends on timing: a server may answer the start of a batch before its end.
"""

import contextlib
import threading

from redis.connection import AbstractConnection


@contextlib.contextmanager
def of_readers():
    """Yields a list of the batches sent by any thread but the writer, which nobody waits for."""
    batches, send = [], AbstractConnection.send_packed_command

    def note_and_send(self, command, *args, **kwargs):
        if threading.current_thread().name != "cachekit-write":
            batches.append(command)
        return send(self, command, *args, **kwargs)

    AbstractConnection.send_packed_command = note_and_send
    try:
        yield batches
    finally:
        AbstractConnection.send_packed_command = send
