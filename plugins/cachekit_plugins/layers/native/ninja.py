"""Builds that ninja runs, in a folder that may hold an earlier one.

ninja goes by the times of files, and knows nothing of the compiler, its variables or the system's
headers. So notes beside a product say what it and its objects were made from.
"""

import contextlib
import json
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cachekit import Cache, Refused, digest
from cachekit_plugins.layers.native import build_entries, contents
from cachekit_plugins.layers.native.build_inputs import Inputs
from cachekit_plugins.layers.native.commands import Plan, Step

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"$`\\])*\"""")
_FOR_THE_SHELL = re.compile(r"[$`;&|<>*?(\[]|\s[~#]")


class NinjaBuild(build_entries.Build):
    """A build with notes. Without them, it runs in a folder that nobody will use again."""

    def __init__(self, cache: Cache, name: str, plan: Plan, *, keeps_notes: bool) -> None:
        super().__init__(cache, name, plan)
        folder, base = os.path.split(plan.products[-1])
        self.note, self._objects_note = (
            Path(folder, f".cachekit-{what}-{base}.json") for what in ("product", "objects")
        )
        self._keeps_notes = keeps_notes
        self._objects: dict[str, Any] | None = None
        self._scanned: Mapping[str, Inputs] = {}

    def is_up_to_date(self) -> bool:
        note, key = _read_note(self.note), self.claim.key
        if not (note and key) or note["identity"] != key.digest or self.is_audited():
            return False
        if note["stamps"] != [contents.stamp(path) for path in self.plan.products]:
            return False
        if (inputs := Inputs(**note["inputs"])).difference(self.plan.names):
            return False
        if self._cache.touch(key.with_suffix(note["variant"])):
            self.inputs = inputs
            return True
        self._objects = {}  # It has been revoked, and the fault may be in any of them.
        return False

    def reusable(self, step: Step) -> Inputs | None:
        if self._objects is None:
            self._objects = _read_note(self._objects_note)
        note = self._objects.get(step.output)
        if not note or [self._identity(step), contents.stamp(step.output)] != note[:2]:
            return None
        inputs = Inputs(**note[2])
        return None if inputs.difference(self.plan.names) else inputs

    def before_building(self, scanned: Mapping[str, Inputs], kept: set[str]) -> None:
        self._scanned = scanned
        for output in scanned.keys() - kept:
            Path(output).unlink(missing_ok=True)

    def drop_unscanned_outputs(self) -> None:
        """The note has shown that something has changed, which ninja may not notice."""
        if self.note.exists() and not self._scanned:
            for step in self.plan.steps:
                Path(step.output).unlink(missing_ok=True)

    def write_notes(self) -> None:
        if not (self._keeps_notes and self.inputs and (key := self.claim.key)):
            # Without the note, ninja alone decides what to rebuild.
            self.note.unlink(missing_ok=True)
            return
        stamps = [contents.stamp(path) for path in self.plan.products]
        note = {"identity": key.digest, "variant": key.variant, "inputs": vars(self.inputs)}
        build_entries.replace(str(self.note), json.dumps({**note, "stamps": stamps}).encode())
        objects = {
            step.output: [self._identity(step), contents.stamp(step.output), vars(inputs)]
            for step in self.plan.steps
            if step.sources and (inputs := self._scanned.get(step.output))
        }
        if objects:
            build_entries.replace(str(self._objects_note), json.dumps(objects).encode())

    def _identity(self, step: Step) -> str:
        described = (step.portable, sorted(step.facts.items()), self.plan.names.folders)
        return digest(repr(described), self._cache.signer)


def _read_note(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _ask(folder: str, file: str, *arguments: str) -> str:
    answer = subprocess.run(["ninja", "-f", file, *arguments], cwd=folder, capture_output=True)
    return os.fsdecode(answer.stdout) if answer.returncode == 0 else ""


def _plan(folder: str, file: str) -> Plan:
    lines = _ask(folder, file, "-t", "commands").splitlines()
    if not lines:
        raise Refused(f"ninja lists no commands for {file}")
    for line in lines:
        if found := _FOR_THE_SHELL.search(_QUOTED.sub("", line)):
            raise Refused(f"a command leaves {found[0].strip()!r} to the shell")
    # In double quotes the shell takes the backslash off a dollar sign, and `shlex` does not.
    if any(re.search(r'"[^"]*\\[$`]', line) for line in lines):
        raise Refused("a command has a dollar sign in double quotes")
    return Plan([shlex.split(line) for line in lines], folder, dict(os.environ))


@contextlib.contextmanager
def attempt(
    cache: Cache, name: str, folder: str, file: str = "build.ninja", *, keeps_notes: bool = True
) -> Iterator[tuple[bool, NinjaBuild | None]]:
    """Yield whether ninja must run, and the build unless it is left to ninja alone."""

    def has_work() -> bool:
        return "no work to do" not in _ask(folder, file, "-n")

    try:
        plan = _plan(folder, file)
    except (Refused, OSError, ValueError) as refusal:
        if os.path.exists(os.path.join(folder, file)) and has_work():
            build_entries.refuse(cache, name or os.path.basename(folder), refusal)
        yield True, None
        return
    name = name or os.path.basename(plan.products[-1]).partition(".")[0]
    build = NinjaBuild(cache, name, plan, keeps_notes=keeps_notes)
    if build.is_up_to_date():
        yield False, build
    elif os.path.exists(plan.products[-1]) and not build.note.exists() and not has_work():
        yield True, None
    else:
        with build.attempt() as is_needed:
            if is_needed:
                build.drop_unscanned_outputs()
            yield is_needed, build
        with cache.suppress_errors(build_entries.NATIVE.name, "keep notes in a build folder"):
            build.write_notes()


def run(cache: Cache, folder: str | os.PathLike[str], ninja: Callable[[], object]) -> None:
    """Serve the folder's `build.ninja`, or else call `ninja`."""
    with attempt(cache, "", os.path.abspath(folder)) as (is_needed, _):
        if is_needed:
            ninja()
