"""Finds the names by which a compile has reached its headers, and all that it has looked for.

The compiler reports only real paths. Another machine has the headers in other folders, and may
have a file that would be found first. So the directives are followed from the sources, through
the files that the compiler has read.
"""

import functools
import os
import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from cachekit import Refused
from cachekit_plugins.layers.native import contents
from cachekit_plugins.layers.native.build_inputs import (
    ABSENT,
    PRECOMPILED,
    PRESENT,
    Inputs,
    files_in,
)
from cachekit_plugins.layers.native.commands import Step
from cachekit_plugins.layers.native.folder_names import FolderNames

_DIRECTIVE = re.compile(r"#[ \t]*(include\w*|import|embed|if|elif|define)\b((?:.*\\\r?\n)*.*)")
_INCLUDED = re.compile(r'\s*(?:<([^>\n]+)>|"([^"\n]+)")')
_FILE_NAME = re.compile(r'<([\w./+-]+)>|"([\w./+-]+)"')
_PROBE = re.compile(r"has_(?:include|embed)\w*\s*\(\s*([<\"]?)", re.IGNORECASE)
_ASSEMBLER_INCLUDE = re.compile(r'\.(?:incbin|include)\s+\\?"|\.incbin\b')
_CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
_OWN_PATH = re.compile(r"__(?:BASE_)?FILE__|__builtin_FILE|source_location")
_LINE = re.compile(r"__LINE__|__builtin_LINE")
_INSTALLED = re.compile(r"/usr/(local/)?(include|lib|cuda)|.*/(site|dist)-packages/")


class _Text(NamedTuple):
    """What one file says. Each name comes with whether it is looked for beside the file."""

    included: list[tuple[str, bool]]
    probed: list[tuple[str, bool]]
    computes_a_name: bool
    has_assembler_include: bool
    reads_the_clock: bool
    uses_its_path: bool  # Beside a line's number, a path is only a part of a message.


@functools.lru_cache(maxsize=20_000)
def _text_of(path: str, content: str) -> _Text:
    text = os.fsdecode(Path(path).read_bytes())
    included, probed, computes = [], [], False
    for directive, rest in _DIRECTIVE.findall(text):
        if directive not in ("if", "elif", "define"):
            match = _INCLUDED.match(rest)
            included += [(match[1] or match[2], not match[1])] if match else []
            computes |= not match
        elif "<" in rest or '"' in rest or "(" in rest:
            probed += [(a or b, not a) for a, b in _FILE_NAME.findall(rest)]
            computes |= "" in _PROBE.findall(rest)
    places = (match.start() for match in _OWN_PATH.finditer(text))
    uses_path = any(not _LINE.search(text, max(at - 200, 0), at + 200) for at in places)
    has_assembler_include = ".inc" in text and bool(_ASSEMBLER_INCLUDE.search(text))
    reads_clock = bool(_CLOCK.search(text))
    return _Text(included, probed, computes, has_assembler_include, reads_clock, uses_path)


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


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
        self._reached: set[tuple[int, int]] = set()
        self._queue: list[str] = []

    def inputs(self) -> Inputs:
        self._queue += self._step.sources
        for name in self._step.forced_headers:
            if name.startswith(("{", "/")):
                self._include([name])
            else:
                self._include_name(name, ".")
        for name in self._implied:
            self._include_name(name, None)
        flags = " ".join(word for word in self._step.words if word.startswith("-D"))
        self._probed.update(a or b for a, b in _FILE_NAME.findall(flags))
        self._follow()
        # The rest was named by a macro, or is included by the compiler itself.
        for inode, path in self._read.items():
            if inode not in self._reached:
                self._include_by_any_name(path, inode)
                self._follow()
        return self._with_searches()

    def _follow(self) -> None:
        while self._queue:
            path = self._names.path(name := self._queue.pop())
            folder = os.path.dirname(name)
            visit = (name.partition("/")[0], _inode(path), _inode(os.path.dirname(path)))
            if visit in self._visited:
                continue
            self._heartbeat()
            self._visited.add(visit)
            self._reached.add(visit[1])
            text = _text_of(path, contents.of(path))
            self._check(name, path, text)
            for other, is_beside in text.included:
                if os.path.isabs(other):
                    is_renamed = is_beside and name in self._step.sources
                    self._include([self._names.add_file(other) if is_renamed else other])
                else:
                    self._include_name(other, folder if is_beside else None)
            for other, is_beside in text.probed:
                if is_beside and "." in other:
                    self._note(os.path.join(folder, other), is_read=False)
                if not os.path.isabs(other):
                    self._probed.add(other)
            if text.computes_a_name and folder not in self._folders:
                self._folders.append(folder)

    def _check(self, name: str, path: str, text: _Text) -> None:
        if text.has_assembler_include:
            raise Refused(f"{path} has the assembler read a file")
        roots = (*self._names.roots, sysconfig.get_path("include"))
        if _INSTALLED.match(path) or path.startswith(tuple(f"{root}/" for root in roots)):
            return  # There, a path or a date is in a comment or in a message.
        if text.reads_the_clock:
            raise Refused(f"{path} has the time of its build in it")
        if text.uses_its_path:
            self._inputs.places |= {it: self._names.path(it) for it in (name, *self._step.sources)}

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
            for file, start in ((path, here), (os.path.realpath(path), os.path.realpath(here))):
                if file.startswith(f"{start}/"):
                    self._wanted.discard(name := file[len(start) + 1 :].lstrip("/"))
                    self._include_name(name, None)
        self._follow()
        if inode not in self._reached:
            self._include([path])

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
