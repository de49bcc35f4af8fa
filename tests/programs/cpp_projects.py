"""Builds each project of a JSON file with the real `cpp_extension.load`, or with tvm-ffi.

A project is written below the home folder, for which `@` stands in its flags and variables. Its
library has a function `answer`, which returns a text.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import probe
from torch.utils import cpp_extension

LOG = Path(os.environ["MACHINE_REPORT"]).with_name("compilers.log")


def write(root, files):
    for old in [path for path in root.rglob("*") if not path.is_dir()]:
        if str(old.relative_to(root)) not in files:
            old.unlink()
    for name, text in files.items():
        path, text = root / name, text.replace("@/", f"{root}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            path.unlink(missing_ok=True)
            path.symlink_to(text[3:])
        elif name.endswith((".a", ".o")):
            command = ["/usr/bin/gcc", "-fPIC", "-xc", "-c", "-", "-o", f"{path}.o"]
            subprocess.run(command, input=text.encode(), check=True)
            if name.endswith(".a"):
                path.unlink(missing_ok=True)
                subprocess.run(["ar", "rcD", path, f"{path}.o"], check=True)
            else:
                os.replace(f"{path}.o", path)
        elif name.endswith(".so.1"):
            command = ["/usr/bin/gcc", "-fPIC", "-xc", "-shared", "-", "-o", path]
            subprocess.run(command, input=text.encode(), check=True)
        elif path.is_symlink() or not path.exists() or path.read_text() != text:
            path.unlink(missing_ok=True)
            path.write_text(text)
            path.chmod(0o755)


def build(project):
    root = Path.home() / project.get("folder", "project")
    folder = Path(f"{root}-{os.environ.get('JOB_BUILDS', 'build')}".replace(" ", "-"))
    folder.mkdir(parents=True, exist_ok=True)
    write(root, project["files"])

    def placed(name):
        return [word.replace("@/", f"{root}/") for word in project.get(name, [])]

    os.environ |= dict(word.split("=", 1) for word in placed("env"))
    options = {"extra_cflags": placed("cflags"), "extra_ldflags": placed("ldflags")}
    sources = [str(root / name) for name in project["files"] if name.endswith((".c", ".cpp"))]
    if project.get("jit") == "tvm_ffi":
        from tvm_ffi import cpp

        return cpp.build("project", sources=sources, build_directory=str(folder), **options)
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.clear()  # Each project stands for a new start.
    return cpp_extension.load(
        "project", sources, build_directory=str(folder), is_python_module=False, **options
    )


def outcome(project):
    home = Path.home()  # A project may set another.
    environment, before = dict(os.environ), len(LOG.read_text().splitlines())
    try:
        copy = shutil.copy(build(project), home / f"{uuid.uuid4().hex}.so")
        function = ctypes.CDLL(str(copy)).answer
        function.restype = ctypes.c_char_p
        answer = function().decode()
    except Exception as error:  # noqa: BLE001 - the tests look at it
        answer = f"{type(error).__name__}: {error}"
    os.environ.clear()
    os.environ.update(environment)
    runs = [line.split() for line in LOG.read_text().splitlines()[before:]]
    made = [Path(words[words.index("-o") + 1]).name for words in runs if "-o" in words]
    return {"answer": answer, "made": sorted(made)}


probe.report(outcomes=[outcome(project) for project in json.loads(Path(sys.argv[1]).read_text())])
