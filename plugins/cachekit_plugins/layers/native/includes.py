"""Finds the names by which a compile has reached its headers, and all that it has looked for.

The compiler reports only real paths. Another machine has the headers in other folders, and may
have a file that would be found first. So the directives are followed from the sources, through
the files that the compiler has read.
"""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

from cachekit import Refused
from cachekit_plugins.layers.native import contents, source_text
from cachekit_plugins.layers.native.build_inputs import (
    ABSENT,
    PRECOMPILED,
    PRESENT,
    Inputs,
    files_in,
)
from cachekit_plugins.layers.native.commands import Step
from cachekit_plugins.layers.native.folder_names import FolderNames

# These put their own paths only into messages, and their pragmas choose no header.
_REVIEWED = re.compile(r"/usr/include/|.*/(lib/gcc|torch/include|cccl|cuda/std)/")
_MOST_NAMES = 100  # For one file. Links that lead back to their own folder give endless ones.


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _text(path: str) -> source_text.SourceText:
    return source_text.of_file(path, contents.of(path))


class IncludeWalk:
    """`read` has the paths that the compiler has reported, and `implied` further names."""

    def __init__(
        self,
        names: FolderNames,
        step: Step,
        folders: Sequence[str],
        read: Sequence[str],
        implied: Sequence[str],
        heartbeat: Callable[[], None],
    ) -> None:
        self._names, self._step, self._implied, self._heartbeat = names, step, implied, heartbeat
        self._folders = list(dict.fromkeys(folders))
        try:
            self._read = {_inode(path): path for path in map(names.path, read)}
        except OSError as error:
            raise Refused(f"the compiler has read {error.filename}, which is not there") from None
        self._bases = {os.path.basename(path) for path in (*read, *implied)}
        self._listing = functools.cache(files_in)
        self._inputs = Inputs()
        self._wanted: set[str] = set()
        self._probed: set[str] = set()
        self._visited: set[object] = set()
        self._reached = Counter[tuple[int, int]]()
        self._asked: set[str] = set()  # The compiler has read these, or may have skipped them.
        self._real_path = functools.cache(os.path.realpath)
        texts = {path: _text(path) for path in self._read.values()}
        self._has_computed_names = any(text.computes_a_name for text in texts.values())
        self._may_read_more = any(
            text.sets_options and not _REVIEWED.match(path) for path, text in texts.items()
        )
        self._queue: list[str] = []
        self._uses_paths = False

    def inputs(self) -> Inputs:
        self._queue += self._step.sources
        for name in self._step.forced_headers:
            if name.startswith(("{", "/")):
                self._include([name])
            else:
                self._include_name(name, ".")
        for name in self._implied:
            self._include_name(name, None)
        # A flag can define a macro, so the flags are read as a source would be.
        flags = source_text.parse("".join(f"#define _ {word}\n" for word in self._step.words))
        self._heed("a flag", flags)
        self._follow()
        # A macro can have named any file, and the compiler includes some by itself.
        for inode, path in self._read.items():
            if inode not in self._reached or self._has_computed_names:
                self._include_by_any_name(path, inode)
                self._follow()
        self._refuse_twins()
        if self._uses_paths:  # A macro has the path of whichever file uses it.
            read = (*self._step.sources, *(name for name, _ in self._inputs.digests()))
            paths = ((name, self._names.path(name)) for name in read)
            self._inputs.places = {name: it for name, it in paths if not _REVIEWED.match(it)}
        return self._with_searches()

    def _follow(self) -> None:
        while self._queue:
            path = self._names.path(name := self._queue.pop())
            folder = os.path.dirname(name)
            visit = (os.path.normpath(name), _inode(path), _inode(os.path.dirname(path)))
            if visit in self._visited:
                continue
            self._heartbeat()
            self._visited.add(visit)
            self._reached[visit[1]] += 1
            if self._reached[visit[1]] > _MOST_NAMES:
                raise Refused(f"links give {self._real_path(path)} too many names")
            self._heed(path, text := _text(path))
            for other, is_beside in text.included:
                if os.path.isabs(other):
                    is_renamed = name in self._step.sources and other in self._step.moved_headers
                    self._include([self._names.add_file(other) if is_renamed else other])
                else:
                    self._include_name(other, folder if is_beside else None)
            for other, is_beside in text.probed:
                if is_beside:
                    self._note(os.path.join(folder, other), is_read=False)
            if text.computes_a_name and folder not in self._folders:
                self._folders.append(folder)

    def _heed(self, origin: str, text: source_text.SourceText) -> None:
        if text.unaccounted:
            raise Refused(f"{origin} {text.unaccounted}")
        self._uses_paths |= text.uses_its_path and not _REVIEWED.match(origin)
        for other, _ in text.probed:
            if os.path.isabs(other):
                self._note(other, is_read=False)
            else:
                self._probed.add(other)

    def _include_name(self, name: str, beside: str | None) -> None:
        candidates = [] if name in self._wanted else [f"{it}/{name}" for it in self._folders]
        candidates = [it for it in candidates if self._exists(it)]
        is_read = self._include([*candidates, *([f"{beside}/{name}"] if beside else [])])
        if is_read:
            self._wanted.add(name)

    def _include(self, candidates: Sequence[str]) -> bool:
        """Conditions are not evaluated, so a name counts only if the compiler has read its like."""
        there = [it for it in candidates if self._exists(it)]
        read = [it for it in there if _inode(self._names.path(it)) in self._read]
        self._asked.update(read or there)
        read = there if self._may_read_more else read
        if not read and not any(os.path.basename(it) in self._bases for it in candidates):
            return False
        for name in candidates:
            self._note(name, is_read=True)
        self._bases.update(map(os.path.basename, read))
        self._queue += read
        return True

    def _include_by_any_name(self, path: str, inode: tuple[int, int]) -> None:
        for folder in list(self._folders):
            here = self._names.path(folder)
            for file, start in ((path, here), (self._real_path(path), self._real_path(here))):
                if file.startswith(f"{start}/"):
                    name = file[len(start) + 1 :].lstrip("/")
                    if inode not in self._reached:
                        self._wanted.discard(name)
                    self._include_name(name, None)
        self._follow()
        if inode in self._reached:
            return
        if not any(path in word for word in self._step.words):
            raise Refused(f"{path} is included by a name that a macro makes")
        self._include([path])

    def _refuse_twins(self) -> None:
        """Under `#pragma once`, GCC skips the copy of a file only if both have the same date."""
        copies: dict[str | None, dict[tuple[int, int], str]] = {}
        for path in map(self._names.path, self._asked):
            copies.setdefault(contents.of(path), {})[_inode(path)] = path
        for twins in copies.values():
            if len(twins) > 1 and twins.keys() & self._read:
                first, second, *_ = paths = sorted(twins.values())
                text = _text(first)
                for name in (name for name, is_beside in text.included if is_beside):
                    beside = {contents.of(os.path.join(os.path.dirname(it), name)) for it in paths}
                    if text.is_read_once and len(beside) > 1:
                        raise Refused(f"their dates decide if {first} and {second} are both read")

    def _exists(self, name: str) -> bool:
        folder, base = os.path.split(self._names.path(name))
        return base in self._listing(folder)

    def _note(self, name: str, *, is_read: bool) -> None:
        files = self._inputs.files
        if self._exists(name + PRECOMPILED):
            raise Refused(f"{self._names.path(name)} has a precompiled form")
        if not self._exists(name):
            files[name] = ABSENT
        elif is_read:
            files[name] = contents.of(self._names.path(name)) or ABSENT
        else:
            files.setdefault(name, PRESENT)

    def _with_searches(self) -> Inputs:
        self._inputs.searches.append((self._folders, sorted(self._wanted | self._probed)))
        for name in self._inputs.found(self._names, self._listing):
            if name.endswith(PRECOMPILED):
                raise Refused(f"{self._names.path(name)} is a precompiled header")
            self._note(name, is_read=_inode(self._names.path(name)) in self._read)
        return self._inputs
