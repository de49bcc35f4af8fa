"""Uploads from children that leave through `os._exit`, and an interrupt during the exit."""

import atexit
import multiprocessing
import os
import signal
import sys

import cachekit
from cachekit import runtime


def save(name):
    cache = runtime._process.cache
    cache.save(cache.key("test", name, lambda: [name]), lambda: {"by": name.encode()}, 1.0)


def spawned():
    cachekit.enable()
    save("spawn")
    os._exit(0)


def forked():
    save("multiprocessing")


if __name__ == "__main__":
    cachekit.enable(sys.argv[2])
    save("parent")  # So the writer thread is alive, and maybe busy, at each fork.
    if sys.argv[1] == "interrupt":
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        atexit.register(signal.setitimer, signal.ITIMER_REAL, 0.3)  # Runs just before the flush.
        sys.exit()

    if (child := os.fork()) == 0:
        save("fork")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    for method, target in (("fork", forked), ("spawn", spawned)):
        process = multiprocessing.get_context(method).Process(target=target)
        process.start()
        process.join()
        assert process.exitcode == 0
    save("parent again")
