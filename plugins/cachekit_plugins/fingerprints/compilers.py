"""What a C or C++ compiler's command adds to a build, beyond the flags that it is given.

A plain GCC or Clang adds nothing, and is told by looking at its file. So a hit runs no compiler,
and a machine that has none takes what a plain one has built.
"""

import functools
import glob
import mmap
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from cachekit import digest
from cachekit_plugins.fingerprints.toolchain import file_digest, set_variables

COMPILER, GCC, CLANG = "compiler", "gcc", "clang"
# Each driver's file holds the name of a variable that only it knows.
_DRIVERS = {b"COLLECT_GCC_OPTIONS": GCC, b"CCC_OVERRIDE_OPTIONS": CLANG}
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
_HARMLESS_FLAGS = re.compile(r"-O[0-3sg]?|-g\d?|-w|-pipe|-W(?![alp],)[\w=-]+|-fdiagnostics-.*")
_SHELL = re.compile(r"#!\s*/(usr/)?bin/(env )?(ba|da)?sh\b")
_IDLE_LINE = re.compile(r"\s*(#.*|set -[eu]+|echo [^;&|`(]*)?")
_PASSES_ON = re.compile(r"""\s*(?:exec )?([^$`;&|<>~*?[]+) "\$@"([^$`;&|<>~*?[]*)""")
_VARIABLES = ("GCC_EXEC_PREFIX", "COMPILER_PATH", "CCC_OVERRIDE_OPTIONS", "LD_RUN_PATH")
_HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_USUAL_HEADERS = (
    *("/usr/include", "/usr/include/*-linux-gnu", "/usr/include/c++/*"),
    "/usr/lib/gcc/*/*/include",
)
_LINKED = re.compile(r"lib(c|m|stdc\+\+|gcc\w*|g?omp|torch\w*|c10\w*)\.(a|so)")
_PROBE = ("-###", "-shared", "-fPIC", "-O3", "-x", "c++", os.devnull)


def is_installed(command: str) -> bool:
    words = shlex.split(command)
    return bool(shutil.which(command) or (words and shutil.which(words[0])))


def facts(command: str) -> dict[str, str]:
    if not is_installed(command):
        return {COMPILER: GCC}
    environment = {name: os.environ.get(name, "") for name in (*_HEADER_PATHS, "LIBRARY_PATH")}
    found = {COMPILER: _identity(command, os.environ.get("PATH")), **set_variables(_VARIABLES)}
    for name, folders in environment.items():
        if folders and (hidden := _hidden_by(folders, are_headers=name in _HEADER_PATHS)):
            found[name] = hidden
    return found


def _identity(command: str, path: str | None) -> str:
    words = [command] if shutil.which(command) else shlex.split(command)
    # What a wrapper does may depend on any variable, so its answer is kept only while none changes.
    return _by_its_files(tuple(words), path) or _by_asking(tuple(words), tuple(os.environ.items()))


@functools.cache
def _by_its_files(words: tuple[str, ...], path: str | None) -> str | None:
    """The family of a driver that gets the flags as they are given, and otherwise None."""
    command = unwrap(words, path)
    is_plain = command and all(map(_HARMLESS_FLAGS.fullmatch, command[1:]))
    return driver_kind(command[0]) if command and is_plain else None


def unwrap(words: Sequence[str], path: str | None, depth: int = 0) -> list[str] | None:
    """The command that runs in the end, behind launchers and scripts that pass their arguments on.

    It is None if the program is missing, or is a script that does more than that.
    """
    if depth > 8 or not words or (found := shutil.which(words[0], path=path)) is None:
        return None
    name, rest, file = Path(words[0]).name, words[1:], Path(found).resolve()
    if file.name in _LAUNCHERS and name in _LAUNCHERS:
        return unwrap(rest, path, depth + 1)
    if file.name in _LAUNCHERS:  # It is linked under the compiler's name, and runs the next one.
        others = (it for it in (path or "").split(os.pathsep) if Path(it) != Path(found).parent)
        return unwrap((name, *rest), os.pathsep.join(others), depth + 1)
    with open(file, "rb") as opened:
        if opened.read(2) != b"#!":
            return [found, *rest]
    text = file.read_text(errors="replace")
    lines = [line for line in text.splitlines() if not _IDLE_LINE.fullmatch(line)]
    call = _PASSES_ON.fullmatch(lines[0]) if len(lines) == 1 and _SHELL.match(text) else None
    return call and unwrap([*shlex.split(call[1]), *rest, *shlex.split(call[2])], path, depth + 1)


def driver_kind(program: str) -> str | None:
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return next((kind for mark, kind in _DRIVERS.items() if data.find(mark) >= 0), None)


@functools.lru_cache(maxsize=8)
def _by_asking(words: tuple[str, ...], environment: tuple[tuple[str, str], ...]) -> str:
    """The wrapper's bytes, the commands that it would run, and the files that those name."""
    answer = subprocess.run(
        [*words, *_PROBE], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60
    )
    # The driver prints each command after a space, and names its temporary files at random.
    commands = " ".join(line for line in answer.stderr.splitlines() if line.startswith(" "))
    given = [word.strip('"') for word in commands.split()]
    kept = [word for word in given if not re.search(r"\.(o|s|res)$", word) or os.path.exists(word)]
    parts = [file_digest(str(shutil.which(words[0]))), *words[1:], *kept, *_named_files(kept)]
    return f"{Path(words[0]).name} {digest(*parts)[:16]}"


def _named_files(words: Sequence[str]) -> Iterator[str]:
    for option, word in zip(("", *words), words, strict=False):
        if option in ("-include", "-imacros") and os.path.isfile(word):
            yield file_digest(word)
        elif option in ("-I", "-isystem", "-iquote"):
            yield _hidden_by(word, are_headers=True)


@functools.cache
def _hidden_by(folders: str, *, are_headers: bool) -> str:
    """A digest of the files in these folders that a build would take in place of the usual ones.

    An image for CUDA or a conda environment sets such variables, and mostly hides nothing.
    """
    torch_folders = getattr(sys.modules.get("torch"), "__path__", ())
    usual = [folder for pattern in _USUAL_HEADERS for folder in glob.glob(pattern)]
    usual += [sysconfig.get_path("include"), *(f"{root}/include" for root in torch_folders)]
    names = {name for folder in filter(os.path.isdir, usual) for name in os.listdir(folder)}
    files = []
    for folder in (Path(it).resolve() for it in folders.split(os.pathsep)):
        is_usual = folder in [Path(it).resolve() for it in usual]
        for item in sorted(folder.iterdir()) if folder.is_dir() and not is_usual else ():
            if item.name in names if are_headers else _LINKED.fullmatch(item.name):
                inside = [item] if item.is_file() else sorted(filter(Path.is_file, item.rglob("*")))
                files += [f"{it.relative_to(folder)} {file_digest(str(it))}" for it in inside]
    return digest(*files)[:16] if files else ""
