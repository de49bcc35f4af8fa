"""The exceptions that cachekit raises, and those that plugins raise to it."""

from cachekit.util.reasons import Miss


class CachekitError(Exception):
    """The base of every cachekit error. In strict mode, a fault of the cache."""


class NoCache(CachekitError):
    """The cache cannot be on, and the job has asked not to go on without it."""


class SettingsError(CachekitError, ValueError):
    """A setting cannot be understood. The message names it and never holds a secret."""


class EntryError(CachekitError, ValueError):
    """Stored bytes cannot be used. `reason` is the name under which the miss is counted."""

    def __init__(self, message: str, reason: Miss = Miss.DAMAGED) -> None:
        super().__init__(message)
        self.reason = reason


class Refused(CachekitError):
    """An object cannot travel to another process, so its entry is not stored."""


class StoreError(CachekitError):
    """A store failed. With `writes_only` it can still be read; with `some_keys`, others work."""

    def __init__(
        self, cause: str, remedy: str = "", *, writes_only: bool = False, some_keys: bool = False
    ) -> None:
        super().__init__(cause)
        self.remedy = remedy
        self.writes_only = writes_only
        self.some_keys = some_keys

    @staticmethod
    def open_to_all() -> "StoreError":
        return StoreError(
            "anyone may be able to write to it, and so to run code in this job",
            "Sign entries (`cachekit secret FILE` makes a secret), or restrict its writers with a "
            "password or a folder's permissions, or set CACHEKIT_TRUST_NETWORK=1",
        )

    def _detached(self) -> "StoreError":
        """A copy with no traceback, to keep or to raise again.

        A raised exception holds every frame of its stack, and with them a job's model and inputs.
        """
        return StoreError(
            str(self), self.remedy, writes_only=self.writes_only, some_keys=self.some_keys
        )


class ValueTooLarge(StoreError):
    """A store declines one value, which would push out much of what it holds."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy, writes_only=True, some_keys=True)


class PartialRead(StoreError):
    """A read of many keys has failed for some. `values` has those that it did get."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy, some_keys=True)
        self.values: dict[str, bytes | None] = {}
