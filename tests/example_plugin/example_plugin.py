"""A third party's rule for a handle of its own."""

import os

import cachekit


class Scratch:
    """Holds an open file, which no other process can use."""

    def __init__(self, size):
        self.size = size
        self.file = open(os.devnull, "wb")  # noqa: SIM115


@cachekit.hookimpl
def cachekit_strip(obj):
    return cachekit.Token("example.scratch", obj.size) if isinstance(obj, Scratch) else None


@cachekit.hookimpl
def cachekit_rehydrate(token):
    return Scratch(token.data) if token.rule == "example.scratch" else None
