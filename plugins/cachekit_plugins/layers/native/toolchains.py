"""The programs and the variables behind a command, found without running any of them."""

import glob
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence

from cachekit import Refused
from cachekit_plugins.fingerprints import compilers
from cachekit_plugins.layers.native import contents
from cachekit_plugins.layers.native.folder_names import FolderNames

Environment = Mapping[str, str]
NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_VARIABLES = (
    *("GCC_EXEC_PREFIX", "COMPILER_PATH", "CCC_OVERRIDE_OPTIONS", "SOURCE_DATE_EPOCH"),
    *("LD_RUN_PATH", "LDEMULATION", "GNUTARGET"),
)
# nvcc's profile adds to these, so it keeps what the environment has in them.
_NVCC_VARIABLES = (
    *("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES"),
    *("CUDAFE_FLAGS", "PTXAS_FLAGS", "NVVM_FLAGS", "OCG_FLAGS"),
)
_NVCC_PROGRAMS = ("cudafe++", "cicc", "ptxas", "fatbinary", "nvlink")
# A driver reads flags from these, below its own root or a folder of LIBRARY_PATH.
_SETTINGS = (
    *("specs", "*-linux*/specs", "*-linux*/*/specs", "../lib*/specs"),
    *("lib*/gcc/*/specs", "lib*/gcc/*/*/specs", "bin/*clang*.cfg", "bin/*-linux*.cfg"),
)
_HOST_OPTIONS = ("-ccbin", "--compiler-bindir")


def is_nvcc(command: Sequence[str]) -> bool:
    return os.path.basename(command[0]) == "nvcc"


def effective(command: Sequence[str], env: Environment) -> list[str]:
    """The driver itself, with all the flags that scripts and variables add."""
    if (words := compilers.unwrap(command, env.get("PATH"))) is None:
        raise Refused(f"{command[0]} is missing, or is a script that does more than pass flags on")
    # A driver goes by the name that it is called by, so only its folder is resolved.
    folder, name = os.path.split(words[0])
    before, after = (shlex.split(env.get(it, "")) if is_nvcc(words) else [] for it in NVCC_FLAGS)
    return [os.path.join(os.path.realpath(folder), name), *before, *words[1:], *after]


def split_host(words: Sequence[str], env: Environment) -> tuple[list[str], list[str]]:
    """Return the command of nvcc's host compiler, and nvcc's other words."""
    host, others, rest = env.get("NVCC_CCBIN") or "gcc", [], iter(words)
    for word in rest:
        option, has_value, value = word.partition("=")
        if option in _HOST_OPTIONS:
            host = value if has_value else next(rest, "")
        else:
            others.append(word)
    return effective([os.path.join(host, "gcc") if os.path.isdir(host) else host], env), others


def driver_facts(program: str, env: Environment, names: FolderNames) -> dict[str, str]:
    """The programs that GCC or Clang finds by itself are among the inputs of a build."""
    if compilers.driver_kind(program) is None:
        raise Refused(f"{program} is neither GCC, Clang nor nvcc")
    facts = {**_program(program, names), **program_facts(("as", "ld"), env.get("PATH"))}
    for name in (*_HEADER_PATHS, "LIBRARY_PATH"):
        if env.get(name):
            folders = env[name].split(os.pathsep)
            facts[name] = ":".join(names.add(it, is_root=name == "LIBRARY_PATH") for it in folders)
    own_root = facts[f"folder of {os.path.basename(program)}"]
    for root in filter(None, [own_root, *facts.get("LIBRARY_PATH", "").split(":")]):
        for pattern in _SETTINGS:
            for file in glob.glob(pattern, root_dir=names.path(root)):
                if content := contents.of(names.path(f"{root}/{file}")):
                    facts[f"file {root}/{file}"] = content
    return facts | {name: env[name] for name in _VARIABLES if env.get(name)}


def nvcc_facts(program: str, env: Environment, names: FolderNames) -> dict[str, str]:
    here = os.path.dirname(os.path.realpath(program))
    path = os.pathsep.join([f"{here}/../nvvm/bin", here, env.get("PATH", "")])
    facts = {**_program(program, names), **program_facts(_NVCC_PROGRAMS, path)}
    for file in [f"{here}/nvcc.profile", *glob.glob(f"{glob.escape(here)}/../nvvm/libdevice/*")]:
        facts[os.path.basename(file)] = str(contents.of(file))
    return facts | {name: env[name] for name in _NVCC_VARIABLES if env.get(name)}


def program_facts(programs: Sequence[str], path: str | None) -> dict[str, str]:
    return {name: str(contents.of(shutil.which(name, path=path) or "")) for name in programs}


def _program(program: str, names: FolderNames) -> dict[str, str]:
    root = names.add(os.path.dirname(os.path.dirname(os.path.realpath(program))), is_root=True)
    name = os.path.basename(program)
    return {name: str(contents.of(program)), f"folder of {name}": root}
