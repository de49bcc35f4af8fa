"""Reads the commands of a build, and writes them in a form that is the same on any machine."""

import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cachekit import Refused, digest
from cachekit_plugins.fingerprints import gpu, host
from cachekit_plugins.layers.native import contents, toolchains
from cachekit_plugins.layers.native.folder_names import FolderNames
from cachekit_plugins.layers.native.toolchains import Environment

OUTPUT = ("-o", "--output-file", "--output-obj")
_OWN_FOLDER = ("-I", "-iquote", "--include-path")
_SYSTEM_FOLDER = ("-isystem", "-idirafter", "--system-include")
_HEADER_FOLDER = (*_OWN_FOLDER, *_SYSTEM_FOLDER)
_LIBRARY_FOLDER = ("-L", "--library-path")
_FORCED_HEADER = ("-include", "-imacros", "--pre-include")
_DEPFILE = ("-MF", "-MT", "-MQ", "--dependency-output")
_WITH_A_PATH = (*OUTPUT, *_HEADER_FOLDER, *_LIBRARY_FOLDER, *_FORCED_HEADER, *_DEPFILE)
_JOINED = re.compile(r"(-I|-L|-isystem|-iquote|-idirafter|-M[FTQ])([^=].*)", re.DOTALL)
_FOR_ANOTHER_TOOL = re.compile(r"-X\w+|--\w+-options")  # The next word is not the driver's option.
_MAKES_A_DEPFILE = re.compile(r"-MM?D|-MP|--generate-(nonsystem-)?dependencies-with-compile")
_DOES_NOT_LINK = re.compile(r"-c|--compile|-dc|--device-c|--?(cubin|fatbin|ptx)")
_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu|s|S)", re.DOTALL)
_OBJECT = re.compile(r"[^-].*\.(o|a|cubin)", re.DOTALL)
# With one of these, a compiler reads files that it does not report, or writes further ones.
_UNACCOUNTED = re.compile(
    r"""@.+ | -B(?!static|dynamic|symbolic).*
    | --?(options-file|optf|specs|wrapper|keep|save-temps|coverage|config|ld-path)
    | -(fprofile|fauto-profile|fplugin|fmodule|fuse-ld|fdump|ftest-coverage|gsplit-dwarf).*
    | -include-pch | -Map | -fstack-usage | -fopt-info.* | -ftime-trace""",
    re.VERBOSE,
)
_ABSOLUTE_INCLUDE = re.compile(rb'^([ \t]*#\s*include\s*")(/[^"\n]+)', re.MULTILINE)
_RAW_STRING = re.compile(rb'R"[^\s()\\]{0,16}\(')
_EMBEDDER = "tvm_ffi.utils.embed_cubin"


@dataclass
class Step:
    """One command. Its `sources` and other lists hold portable paths."""

    output: str = ""
    portable: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    # This is the real command, without what it writes and without the outputs of earlier steps.
    words: list[str] = field(default_factory=list)
    source_words: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    forced_headers: list[str] = field(default_factory=list)
    moved_headers: set[str] = field(default_factory=set)  # Sources include these by real paths.
    library_folders: list[str] = field(default_factory=list)
    driver: list[str] = field(default_factory=list)  # This is empty where no compiler runs.

    @property
    def links(self) -> bool:
        return bool(self.driver) and not any(map(_DOES_NOT_LINK.fullmatch, self.words))


class Plan:
    """All that is known of a build before it runs. It raises `Refused` for what it cannot read."""

    def __init__(self, commands: Sequence[Sequence[str]], cwd: str, env: Environment) -> None:
        self.names, self.env = FolderNames(cwd), env
        self.steps: list[Step] = []
        self.stamps: dict[str, contents.Stamp | None] = {}  # These files count in the key.
        self._consumed: set[str] = set()
        for command in commands:
            self.steps.append(self._read(command))
        self.products = [it.output for it in self.steps if it.output not in self._consumed]
        self.text = repr([(step.portable, sorted(step.facts.items())) for step in self.steps])

    @property
    def facts(self) -> dict[str, str]:
        """What `explain` compares. The key covers more: the order of all this."""
        flags = {word for step in self.steps for word in step.portable if word.startswith("-")}
        facts = {name: value for step in self.steps for name, value in step.facts.items()}
        return {**facts, "flags": " ".join(sorted(flags))}

    def _read(self, command: Sequence[str]) -> Step:
        step = Step()
        program, *words = self._read_programs(step, command)
        step.words, step.portable[:0] = [program, *step.words], [os.path.basename(program)]
        for option, value in (options := list(_options(words))):
            if option in OUTPUT:
                step.output = os.path.join(self.names.cwd, value)
            elif option and option not in _DEPFILE:
                self._read_path(step, option, value)
            elif not option and not _MAKES_A_DEPFILE.fullmatch(value):
                self._read_word(step, value)
        step.facts |= self._demoted_folders(options)
        if not step.output:
            raise Refused(f"a command of {program} names no output")
        return step

    def _demoted_folders(self, options: Sequence[tuple[str, str]]) -> dict[str, str]:
        """An `-I` loses its place in the search if it leads to one of the system's folders."""

        def real(folder: str) -> str:
            return os.path.realpath(os.path.join(self.names.cwd, folder))

        own = [value for option, value in options if option in _OWN_FOLDER]
        own += self.env.get("CPATH", "").split(os.pathsep)
        system = [value for option, value in options if option in _SYSTEM_FOLDER]
        for name in ("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
            system += self.env.get(name, "").split(os.pathsep)
        there = set(map(real, filter(None, [*system, "/usr/include", "/usr/local/include"])))
        demoted = [self.names.add(it) for it in own if it and real(it) in there]
        return {"-I of a system folder": " ".join(demoted)} if demoted else {}

    def _read_programs(self, step: Step, command: Sequence[str]) -> list[str]:
        env, names = self.env, self.names
        if list(command[1:3]) == ["-m", _EMBEDDER] or list(command[:2]) == ["ld", "-r"]:
            step.facts |= toolchains.program_facts(("ld", "objcopy"), env.get("PATH"))
            if command[1] == "-m" and (module := importlib.util.find_spec(_EMBEDDER)):
                step.facts[_EMBEDDER] = str(contents.of(str(module.origin)))
            return ["ld", *command[1:]]
        words = toolchains.effective(command, env)
        step.driver = words[:1]
        if toolchains.is_nvcc(words):
            step.facts |= toolchains.nvcc_facts(words[0], env, names)
            step.driver, others = toolchains.split_host(words, env)
            step.words += [word for word in words if word not in others]
            step.portable += step.driver[1:]
            for word in step.driver[1:]:
                self._read_pieces(step, word)
            words = others
        step.facts |= toolchains.driver_facts(step.driver[0], env, names)
        return words

    def _read_path(self, step: Step, option: str, value: str) -> None:
        if "," in value and toolchains.is_nvcc(step.words):
            raise Refused(f"{option} {value} may be a list")
        if option in _FORCED_HEADER:
            name = self.names.add_file(value) if os.path.isabs(value) else value
            step.forced_headers.append(name)
        else:
            name = self.names.add(value, is_root=option in _LIBRARY_FOLDER)
            step.library_folders += [name] if option in _LIBRARY_FOLDER else []
        step.words += [option, value]
        step.portable.append(f"{option}={name}")

    def _read_word(self, step: Step, word: str) -> None:
        path = os.path.join(self.names.cwd, word)
        if path in (outputs := [earlier.output for earlier in self.steps]):
            self._consumed.add(path)
            step.portable.append(f"<output {outputs.index(path)}>")
            return
        step.words.append(word)
        is_source = _SOURCE.fullmatch(word)
        if (is_source or _OBJECT.fullmatch(word)) and (found := contents.stamp(path)):
            name, self.stamps[path] = self.names.add_file(word), found
            step.portable.append(name)
            step.sources += [name] if is_source else []
            step.source_words += [word] if is_source else []
            content = self._source_digest(step, path) if is_source else str(contents.of(path))
            step.portable.append(content)
            step.facts[f"source {os.path.basename(word)}"] = content
        else:
            step.portable.append(word)
            self._read_pieces(step, word)

    def _source_digest(self, step: Step, path: str) -> str:
        """A generated source often includes its package's files by their whole paths."""

        def rename(match: re.Match[bytes]) -> bytes:
            step.moved_headers.add(header := os.fsdecode(match[2]))
            return match[1] + os.fsencode(self.names.add_file(header))

        # In a raw string, what looks like a directive is data.
        text = Path(path).read_bytes()
        return digest(text if _RAW_STRING.search(text) else _ABSOLUTE_INCLUDE.sub(rename, text))

    def _read_pieces(self, step: Step, word: str) -> None:
        """A word may hold flags for another tool, and name a file such as a version script."""
        pieces = dict.fromkeys([*re.split("[=,]", word), *re.split("[=, ]", word)])
        for piece in () if word.startswith("-D") else pieces:
            path = os.path.join(self.names.cwd, piece)
            if _UNACCOUNTED.fullmatch(piece):
                raise Refused(f"the effect of the flag {word} is not known")
            if re.match(r"native\b", piece):
                is_for_cpu = re.search(r"-m(arch|cpu|tune)=", word)
                step.facts |= (
                    host.cpu_flags() | host.cpu_model() if is_for_cpu else gpu.model_facts()
                )
            elif found := contents.stamp(path):
                step.facts[f"file {piece}"], self.stamps[path] = str(contents.of(path)), found


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option that takes a path with that path, and any other word with no option."""
    rest = iter(words)
    for word in rest:
        option, has_value, value = word.partition("=")
        if option in _WITH_A_PATH:
            yield option, value if has_value else next(rest, "")
        elif joined := _JOINED.fullmatch(word):
            yield joined[1], joined[2]
        else:
            yield "", word
            if _FOR_ANOTHER_TOOL.fullmatch(word):
                yield "", next(rest, "")
