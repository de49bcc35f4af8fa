"""A native build as one entry: its products, with a variant for each set of files that it read."""

import contextlib
import functools
import io
import os
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cachekit import Cache, Entry, Event, Files, Key, Kind, Miss, Refused, digest, provisional
from cachekit_plugins.common import auditing
from cachekit_plugins.layers.native import contents, dependency_scan, elf
from cachekit_plugins.layers.native.build_inputs import Inputs
from cachekit_plugins.layers.native.commands import Plan, Step
from cachekit_plugins.layers.native.toolchains import Environment

NATIVE = Kind("native", ("platform",), has_variants=True, may_take_hours=True)
_INPUTS, _MESSAGES, _FOLDERS = "read.json", "messages", "folders"


def refuse(cache: Cache, name: str, refusal: Exception) -> None:
    """Count a build that cannot be shared, and show it to the gate."""
    reason = Miss.UNACCOUNTED_CODE.value
    cache.emit(Event("miss", NATIVE.name, "", name, reason, str(refusal)), explain=True)
    provisional.messages.warn_once("native", f"the build of {name} is not shared: {refusal}.")
    cache.gate.begin_work(name, NATIVE.name)


class Build:
    """Use it as `with build.attempt() as is_needed`, and run the commands if that is true.

    `messages` is what the commands have printed, for a caller that reads it.
    """

    def __init__(self, cache: Cache, name: str, plan: Plan) -> None:
        self._cache, self.name, self.plan = cache, name, plan
        self.claim = cache.claim(NATIVE, name, lambda: [plan.text], self._restore, facts=plan.facts)
        self.inputs: Inputs | None = None  # It is set once the products are known to come from it.
        self.messages = b""
        self.side_by_side = 1  # Builds that run at once each cost a share of their time.

    @contextlib.contextmanager
    def attempt(self) -> Iterator[bool]:
        audited = self._find_for_audit()
        with contextlib.nullcontext() if audited else self.claim:
            if self.claim.hit or not self.claim.key:
                yield not self.claim.hit
                return
            began = time.time_ns()
            inputs = self._scan(is_audited=bool(audited))
            started = time.monotonic()
            yield True
            seconds = (time.monotonic() - started) / self.side_by_side
            if isinstance(inputs, Refused):
                self.claim.store(functools.partial(_raise, inputs))
            elif audited:
                self._compare(*audited, inputs, began)
            else:
                snapshot = functools.partial(self._snapshot, inputs, began)
                self.claim.store(snapshot, seconds, variant=digest(inputs.encode()))

    def reusable(self, step: Step) -> Inputs | None:
        """The inputs of an output that is still there, and is what the step would make now."""
        return None

    def before_building(self, scanned: Mapping[str, Inputs], kept: set[str]) -> None:
        """Hears of each output's inputs, and which outputs need no new build."""

    def _scan(self, *, is_audited: bool) -> Inputs | Refused:
        steps, kept = self.plan.steps, set()

        def inputs_of(step: Step) -> Inputs:
            if not is_audited and (known := self.reusable(step)):
                kept.add(step.output)
                return known
            return dependency_scan.scan(self.plan, step, self._cache.leases.heartbeat)

        try:
            with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
                found = list(pool.map(inputs_of, steps))
        except (Refused, OSError) as refusal:
            self._cache.leases.release_all()  # Nothing will come for those who wait.
            return Refused(str(refusal))
        self.before_building({it.output: one for it, one in zip(steps, found, strict=True)}, kept)
        return Inputs.merge(found)

    def _snapshot(self, inputs: Inputs, began: int) -> Files:
        plan = self.plan
        changed = [path for path, stamp in plan.stamps.items() if contents.stamp(path) != stamp]
        paths = (plan.names.path(name) for name, _ in inputs.digests())
        changed += [path for path in paths if (contents.stamp(path) or [0])[0] > began]
        if cause := f"{changed[0]} differs" if changed else inputs.difference(plan.names):
            raise Refused(f"its inputs changed while it was built: {cause}")
        files = {f"product {n}": Path(path).read_bytes() for n, path in enumerate(plan.products)}
        self.inputs = inputs
        described = {_INPUTS: inputs.encode().encode(), _FOLDERS: self._folders()}
        return {**files, **described, _MESSAGES: self.messages}

    def _folders(self) -> bytes:
        return digest(self.plan.names.cwd, *self.plan.names.folders).encode()

    def _restore(self, files: Files) -> None:
        inputs, plan = Inputs.decode(files[_INPUTS]), self.plan
        if difference := inputs.difference(plan.names):
            raise Refused(difference)
        for number, path in enumerate(plan.products):
            content = files[f"product {number}"]
            if not os.path.exists(path) or Path(path).read_bytes() != content:
                # Stale objects are removed, or a later build could take this library for the result
                # of linking them.
                for step in plan.steps:
                    if step.output not in plan.products:
                        Path(step.output).unlink(missing_ok=True)
                replace(path, content, is_executable=plan.steps[-1].links)
        self.inputs, self.messages = inputs, files[_MESSAGES]

    def is_audited(self) -> bool:
        return bool(self._cache.settings.audit) and auditing.is_drawn(self._cache)

    def _find_for_audit(self) -> tuple[Key, Entry] | None:
        def fits(entry: Entry) -> bool:
            return not Inputs.decode(entry.files[_INPUTS]).difference(self.plan.names)

        if not (self.claim.key and self.is_audited()):
            return None
        with self._cache.lookup(NATIVE.name, counted=False) as lookup:
            entry = lookup.find_variant(self.claim.key, fits)
        if not (entry and lookup.key):
            return None
        self._cache.emit(Event("miss", NATIVE.name, str(lookup.key), self.name, Miss.AUDITED.value))
        self._cache.gate.begin_work(self.name, NATIVE.name)
        return lookup.key, entry

    def _compare(self, key: Key, entry: Entry, inputs: Inputs, began: int) -> None:
        try:
            fresh = self._snapshot(inputs, began)
        except Refused:
            return  # A build that could not be shared cannot be compared with the entry.
        stored = Inputs.decode(entry.files[_INPUTS])
        listed = {os.path.realpath(self.plan.names.path(name)) for name, _ in stored.digests()}
        paths = (self.plan.names.path(name) for name, _ in inputs.digests())
        differences = [f"{it} is read" for it in paths if os.path.realpath(it) not in listed]
        is_same = entry.files[_FOLDERS] == fresh[_FOLDERS]
        for name in (name for name in fresh if name.startswith("product")):
            pair = io.BytesIO(entry.files[name]), io.BytesIO(fresh[name])
            differences += filter(None, [elf.difference(*pair, in_same_folders=is_same)])
        if differences:
            self._cache.withdraw(key)
            auditing.report(self._cache, NATIVE.name, self.name, differences[0])
        else:
            self._cache.touch(key)
        self.inputs = None


def _raise(error: Exception) -> Files:
    raise error


def replace(path: str, content: bytes, *, is_executable: bool = False) -> None:
    """Another rank may have the old file mapped, or be about to load the new one."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = Path(f"{path}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        temporary.touch(0o777 if is_executable else 0o666, exist_ok=False)
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def run_command(
    cache: Cache,
    name: str,
    command: Sequence[str],
    cwd: str,
    env: Environment,
    run: Callable[[], subprocess.CompletedProcess[bytes]],
) -> subprocess.CompletedProcess[bytes]:
    """Serve a build of one command, or else `run` it. No fault of ours gets to the caller."""
    outcomes: list[subprocess.CompletedProcess[bytes] | Exception] = []

    def run_once() -> subprocess.CompletedProcess[bytes]:
        try:
            outcomes.append(result := run())
        except Exception as error:  # noqa: BLE001 - it is the caller's, and is raised below
            outcomes.append(error)
            raise _Failed from None
        if result.returncode:
            raise _Failed
        return result

    with cache.suppress_errors(NATIVE.name, "serve a build"), contextlib.suppress(_Failed):
        try:
            build = Build(cache, name, Plan([command], cwd, env))
        except (Refused, OSError) as refusal:
            refuse(cache, name, refusal)
        else:
            with build.attempt() as is_needed:
                if not is_needed:
                    return subprocess.CompletedProcess(command, 0, build.messages)
                build.messages = run_once().stdout or b""
    outcome = outcomes[0] if outcomes else run()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Failed(Exception):
    """Ends an attempt whose command has failed, so that nothing is stored."""
