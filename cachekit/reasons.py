"""The name of every reason for a miss or a skipped upload. Users see these in `stats()`."""

from enum import Enum


class Miss(str, Enum):
    ABSENT = "absent"
    GUARD_FAILED = "guard_failed"
    INCOMPLETE = "incomplete"
    STORE_UNAVAILABLE = "store_unavailable"
    DAMAGED = "damaged"
    NEWER_FORMAT = "newer_format"
    WRONG_KEY = "wrong_key"
    BAD_SIGNATURE = "bad_signature"
    TOO_LARGE = "too_large"
    UNLOADABLE = "unloadable"
    SWITCHED_OFF = "switched_off"
    GUARDS_SKIPPED = "guards_skipped"
    UNCACHEABLE = "uncacheable"
    NO_KEY_FACTS = "no_key_facts"


class Skip(str, Enum):
    READ_ONLY = "read_only"
    REFUSED = "refused"
    VETOED = "vetoed"
    TOO_LARGE = "too_large"
    QUEUE_FULL = "queue_full"
    STORE_UNAVAILABLE = "store_unavailable"
    EXIT_TIMEOUT = "exit_timeout"
