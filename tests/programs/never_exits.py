"""A server that misses once and goes on, with two workers that end without `atexit`."""

import multiprocessing
import os
import signal
import sys

import cachekit
from cachekit import runtime


def miss():
    cache = runtime._process.cache
    cache.load(cache.key("test", "example", lambda: ["example"]), dict)


cachekit.enable(sys.argv[1])
miss()
if os.fork() == 0:
    miss()
    os._exit(0)
multiprocessing.get_context("fork").Process(target=miss).start()
signal.pause()
