"""The name of every reason for a miss or a skipped upload. Users see these in `stats()`."""

from enum import Enum


class Miss(str, Enum):
    """Why a lookup did not hit."""

    ABSENT = "absent"
    GUARD_FAILED = "guard_failed"
    INCOMPLETE = "incomplete"
    STORE_UNAVAILABLE = "store_unavailable"
    DAMAGED = "damaged"
    NEWER_FORMAT = "newer_format"
    WRONG_KEY = "wrong_key"
    BAD_SIGNATURE = "bad_signature"
    TOO_LARGE = "too_large"
    OUT_OF_MEMORY = "out_of_memory"
    UNLOADABLE = "unloadable"
    SWITCHED_OFF = "switched_off"
    GUARDS_SKIPPED = "guards_skipped"
    RANKS_COMMUNICATE = "ranks_communicate"
    UNCACHEABLE = "uncacheable"
    NO_BACKWARD = "no_backward"
    NO_KEY_FACTS = "no_key_facts"
    UNACCOUNTED_CODE = "unaccounted_code"
    CHANGED = "changed"
    CHECKED = "checked"
    AUDITED = "audited"
    NO_LAYER = "no_layer"

    @property
    def is_bypass(self) -> bool:
        return self in BYPASSES


# No entry could have been served for these, so each is counted as a bypass and not as a miss.
BYPASSES = {Miss.SWITCHED_OFF, Miss.GUARDS_SKIPPED, Miss.RANKS_COMMUNICATE, Miss.UNCACHEABLE}
BYPASSES |= {Miss.UNACCOUNTED_CODE, Miss.CHECKED, Miss.AUDITED, Miss.NO_LAYER, Miss.NO_BACKWARD}


class Skip(str, Enum):
    """Why an artifact was not uploaded."""

    READ_ONLY = "read_only"
    REFUSED = "refused"
    UNRECORDED_CONDITION = "unrecorded_condition"
    VETOED = "vetoed"
    TOO_LARGE = "too_large"
    QUEUE_FULL = "queue_full"
    STORE_UNAVAILABLE = "store_unavailable"
    EXIT_TIMEOUT = "exit_timeout"


# These come out only once the work has been done.
FOUND_LATE = {Miss.UNACCOUNTED_CODE, Skip.REFUSED, Skip.UNRECORDED_CONDITION, Skip.TOO_LARGE}

MEANING: dict[str, str] = {
    Miss.ABSENT: "this is its first compile: nothing like it was stored",
    Miss.GUARD_FAILED: "it is stored for other input sizes or conditions",
    Miss.INCOMPLETE: "a graph that it needs is missing",
    Miss.STORE_UNAVAILABLE: "the store could not be reached",
    Miss.DAMAGED: "the entry is damaged",
    Miss.NEWER_FORMAT: "the entry is from a newer cachekit",
    Miss.WRONG_KEY: "another entry stands in its place",
    Miss.BAD_SIGNATURE: "the entry has a bad signature",
    Miss.TOO_LARGE: "the entry is over a size limit",
    Miss.OUT_OF_MEMORY: "this process had too little memory to load the entry",
    Miss.UNLOADABLE: "the entry would not load",
    Miss.SWITCHED_OFF: "one of torch's own cache switches is off",
    Miss.GUARDS_SKIPPED: "the caller skips shape guards",
    Miss.RANKS_COMMUNICATE: "ranks talk to each other while they compile it",
    Miss.UNCACHEABLE: "torch does not cache this graph",
    Miss.NO_BACKWARD: "its backward did not run, and torch stores a graph only with that",
    Miss.NO_KEY_FACTS: "what it depends on could not be found out",
    Miss.UNACCOUNTED_CODE: "it depends on code that cannot be accounted for",
    Miss.CHANGED: "changed since it was traced",
    Miss.CHECKED: "it is traced anyway, to be compared",
    Miss.AUDITED: "it is compiled anyway, to be compared",
    Miss.NO_LAYER: "no layer that is on caches it",
}
