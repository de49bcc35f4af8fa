"""Asks the compiler and the linker what a step is going to read, before it runs.

A build's own depfile would not do: under `-MMD` it lacks the system's headers, and no depfile says
where a file was looked for in vain.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from cachekit import Refused
from cachekit_plugins.layers.native import contents, toolchains
from cachekit_plugins.layers.native.build_inputs import ABSENT, PRESENT, Inputs, files_in
from cachekit_plugins.layers.native.commands import Plan, Step
from cachekit_plugins.layers.native.includes import IncludeWalk

_SEARCHED = re.compile(r"search starts here:\n((?: .*\n)*)")
_IGNORED = re.compile(r'^ignoring \w+ directory "(.*)"$', re.MULTILINE)
_COMPILER_PROPER = re.compile(r"^ (/.*?/cc1\w*) ", re.MULTILINE)
_PREREQUISITE = re.compile(r"(?:\\[ #]|\S)+")
_ATTEMPT = re.compile(
    r"^attempt to open (.*) (?:failed|succeeded)$|^(?:opened|cannot find) script file (.*)",
    re.MULTILINE,
)
_LIBRARY_FOLDERS = re.compile(r"^libraries: =(.*)", re.MULTILINE)
# nvcc includes these in the files that it generates, which it does not report.
_NVCCS_HEADERS = ("crt/host_runtime.h", "fatbinary_section.h")


def scan(plan: Plan, step: Step, heartbeat: Callable[[], None]) -> Inputs:
    """Raises `Refused` if the step reads what cannot be accounted for."""
    if not step.driver:
        return Inputs()
    with tempfile.TemporaryDirectory(prefix="cachekit-") as scratch:
        compiles = step.sources or not step.links
        parts = [_headers(plan, step, scratch, heartbeat)] if compiles else []
        parts += [_libraries(plan, step, scratch)] if step.links else []
        program = f"-print-prog-name={'ld' if step.links else 'as'}"
        answer = _ask(plan, [*step.driver, program], scratch).stdout.strip()
    return Inputs.merge([*parts, _files(plan, [answer] if os.path.isabs(answer) else [])])


def _ask(plan: Plan, words: Sequence[str], scratch: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in plan.env.items() if name not in toolchains.NVCC_FLAGS}
    return subprocess.run(
        words,
        cwd=plan.names.cwd,
        env={**env, "LC_ALL": "C", "TMPDIR": scratch},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
    )


def _names_of(plan: Plan, path: str) -> list[str]:
    folder, base = os.path.split(path)
    return [f"{name}/{base}" for name in plan.names.names_of(folder, plan.text)]


def _files(plan: Plan, paths: Sequence[str]) -> Inputs:
    names = [name for path in paths for name in _names_of(plan, path)]
    return Inputs({name: contents.of(plan.names.path(name)) or ABSENT for name in names})


def _headers(plan: Plan, step: Step, scratch: str, heartbeat: Callable[[], None]) -> Inputs:
    is_nvcc = toolchains.is_nvcc(step.words)
    answer = _ask(plan, [*step.words, "-M", *(["-Xcompiler"] if is_nvcc else []), "-v"], scratch)
    searched = [line[1:] for it in _SEARCHED.findall(answer.stderr) for line in it.splitlines()]
    if answer.returncode or not searched:
        cause = next((it for it in answer.stderr.splitlines() if "error: " in it), "no answer")
        raise Refused(f"the compiler does not list the headers of {step.output} ({cause})")
    rules = answer.stdout.replace("\\\n", " ").splitlines()
    words = [word for rule in rules for word in _PREREQUISITE.findall(rule.partition(": ")[2])]
    read = [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words]
    listed = {os.path.basename(path) for path in read}
    if any(os.path.basename(source) not in listed for source in step.sources):
        raise Refused(f"a flag keeps the compiler from listing the headers of {step.output}")
    reported = dict.fromkeys([*searched, *_IGNORED.findall(answer.stderr)])
    folders = [name for folder in reported for name in plan.names.names_of(folder, plan.text)]
    walk = IncludeWalk(
        plan.names, step, folders, read, _NVCCS_HEADERS if is_nvcc else (), heartbeat
    )
    return Inputs.merge([walk.inputs(), _files(plan, _COMPILER_PROPER.findall(answer.stderr))])


def _libraries(plan: Plan, step: Step, scratch: str) -> Inputs:
    """Which files the linker opens does not depend on the objects, so an empty one stands in."""
    Path(empty := os.path.join(scratch, "empty.c")).touch()
    program, *words = (word for word in step.words if word not in step.source_words)
    # The empty object needs no library, and the product is to name them all.
    words = [word.replace("--as-needed", "--no-as-needed") for word in words]
    product = Path(scratch, "product")
    command = [program, "-Xlinker", "--verbose", "-Xlinker", "--no-as-needed", empty, *words]
    # What follows is the search for the libraries' own libraries, which leaves no trace.
    report = _ask(plan, [*command, "-o", str(product)], scratch).stdout.partition(" needed by ")[0]
    paths = (library or script for library, script in _ATTEMPT.findall(report))
    attempts = [path for path in paths if not path.startswith(scratch)]
    if not attempts:
        raise Refused("the linker does not say which files it opens, as GNU ld does")
    counted = {os.path.join(plan.names.cwd, path) for path in attempts} & plan.stamps.keys()
    for path in attempts:
        if contents.stamp(whole := os.path.join(plan.names.cwd, path)):
            with open(whole, "rb") as file:
                if file.read(7) == b"!<thin>":
                    raise Refused(f"{path} is a thin archive, whose members are elsewhere")
    attempts = [path for path in attempts if os.path.join(plan.names.cwd, path) not in counted]
    found = _files(plan, attempts)
    # A library with no SONAME may be recorded by its path, and is then loaded from there.
    linked = product.read_bytes() if product.exists() else b""
    for path in attempts:
        if ".so" in path and os.path.isabs(path) and b"\0%b\0" % os.fsencode(path) in linked:
            found.places |= {name: plan.names.path(name) for name in _names_of(plan, path)}
    # The driver does not tell the linker of a folder that is missing here.
    bases, folders = {os.path.basename(path) for path in attempts}, list(step.library_folders)
    if plan.env.get("LIBRARY_PATH"):
        answer = _ask(plan, [*step.driver, "-print-search-dirs"], scratch).stdout
        reported = ":".join(_LIBRARY_FOLDERS.findall(answer)).split(":")
        folders += [name for it in reported for name in plan.names.names_of(it, plan.text)]
        folders += step.facts["LIBRARY_PATH"].split(":")
    bases |= {word.removeprefix("-l:") for word in words if word.startswith("-l:")}
    found.searches.append((folders, sorted(bases)))
    for name in found.found(plan.names, files_in):
        found.files.setdefault(name, PRESENT)
    return found
