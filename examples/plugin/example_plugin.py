"""A store for `sqlite:///path` URLs, and a rule for a handle of our own."""

import contextlib
import os
import sqlite3
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cachekit


class SqliteStore(cachekit.Store):
    def __init__(self, path: str) -> None:
        self.path = path

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        values = []
        for key in keys:
            rows = self._run("SELECT substr(value, 1, ?) FROM cache WHERE key = ?", limit, key)
            values.append((rows[0][0] or b"") if rows else None)
            progress()
        return values

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        self._run("REPLACE INTO cache VALUES (?, ?)", key, value)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._run("DELETE FROM cache WHERE key = ?", key)

    def scan(self, prefix: str) -> Iterator[str]:
        rows = self._run("SELECT key FROM cache WHERE substr(key, 1, ?) = ?", len(prefix), prefix)
        return (key for (key,) in rows)

    def restricts_writers(self) -> bool:
        return not os.path.exists(self.path) or not os.stat(self.path).st_mode & stat.S_IWOTH

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:  # A connection for each call, since calls come from several threads.
            with contextlib.closing(sqlite3.connect(self.path)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS cache (key PRIMARY KEY, value)")
                return database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise cachekit.StoreError(str(error), "Check the database's path") from error


class Scratch:
    """Holds an open file, which no other process can use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.file = open(os.devnull, "wb")  # noqa: SIM115


@cachekit.hookimpl
def cachekit_open_store(url: str) -> cachekit.Store | None:
    return SqliteStore(url.removeprefix("sqlite://")) if url.startswith("sqlite://") else None


@cachekit.hookimpl
def cachekit_strip(obj: object) -> cachekit.Token | None:
    return cachekit.Token("example.scratch", obj.size) if isinstance(obj, Scratch) else None


@cachekit.hookimpl
def cachekit_rehydrate(token: cachekit.Token) -> Scratch | None:
    return Scratch(token.data) if token.rule == "example.scratch" else None
