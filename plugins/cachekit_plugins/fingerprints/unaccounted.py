"""The answer of a fingerprint that would otherwise have to leave something out."""

from cachekit import Refused


class Unaccounted(Refused):
    """Code reaches something whose state or behaviour cannot be written down in full."""


class RegisteredUnseen(Unaccounted):
    """A kernel was registered before cachekit was on. Users can mend that, so they are warned."""
