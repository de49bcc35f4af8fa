"""What the text of one C or C++ file says about the inputs of its build."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

_DIRECTIVE = re.compile(r"#[ \t]*(include\w*|import|embed)\b((?:.*\\\r?\n)*.*)")
_NAME = re.compile(r'\s*(?:<([^>\n]+)>|"([^"\n]+)")')
_LITERAL_OR_COMMENT = re.compile(
    r"""(R"([^\s()\\]{0,16})\((?s:.*?)\)\2" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])')
    | //.* | /\*(?s:.*?)\*/""",
    re.VERBOSE,
)
_CONDITION_OR_MACRO = re.compile(r"#[ \t]*(if|elif|define)\b(.*)")
# Libraries wrap the operator in a macro with a like name, whose uses count as the operator's.
_PROBE = re.compile(r"has_(?:include|embed)\w*\s*\(|(?<=\b__)has_(?:include|embed)", re.IGNORECASE)
_MENTIONS_A_PROBE = re.compile(r"has_(?:include|embed)", re.IGNORECASE)
_WRAPS_A_PROBE = re.compile(r"\s*\w*(?i:has_include)\w*\((\w+)\)\s*(0|1|__has_include\w*\(\1\))\s*")
_ASKS_IF_DEFINED = re.compile(r"\bdefined\b\s*\(?\s*\w*(?i:has_include|has_embed)\w*")
_ALIASES_A_PROBE = re.compile(r"\s*\w+\s+\w*(?i:has_include)\s*")
_ASSEMBLER_INCLUDE = re.compile(r'\.include(?:\s|\\t)*\\?"|\.incbin\b')
_SETS_OPTIONS = re.compile(r"GCC\s+(?:target|optimize)\b")
_ONCE = re.compile(r"pragma\s+once")
_CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
_OWN_PATH = re.compile(r"__(?:BASE_)?FILE__|__builtin_FILE|[.>]file_name\s*\(\s*\)")
_LINE = re.compile(r"__LINE__|__builtin_LINE|[.>]line\s*\(\s*\)")


class SourceText(NamedTuple):
    """Each name comes with whether it is looked for beside the file."""

    included: list[tuple[str, bool]]
    probed: list[tuple[str, bool]]
    computes_a_name: bool
    sets_options: bool  # A compile then has macros that the preprocessor alone has not.
    is_read_once: bool
    uses_its_path: bool  # Beside a line's number, a path is only a part of a message.
    unaccounted: str  # This is why no build with this text can be shared.


@functools.lru_cache(maxsize=20_000)
def of_file(path: str, content_digest: str | None) -> SourceText:
    return parse(os.fsdecode(Path(path).read_bytes()))


def parse(text: str) -> SourceText:
    names = [_NAME.match(rest) for _, rest in _DIRECTIVE.findall(text)]
    included = [(name[1] or name[2], not name[1]) for name in names if name]
    notable = (_MENTIONS_A_PROBE, _CLOCK, _OWN_PATH, _ASSEMBLER_INCLUDE)
    code = _without_comments(text) if any(pattern.search(text) for pattern in notable) else ""
    probes, statements = _probes(code), _statements(code)
    causes = {
        "has the assembler read a file": _ASSEMBLER_INCLUDE.search(code),
        "has the time of its build in it": any(map(_CLOCK.search, statements)),
        "looks for a header whose name a macro makes": None in probes,
    }
    return SourceText(
        included,
        probed=list(filter(None, probes)),
        computes_a_name=None in names,
        sets_options=bool(_SETS_OPTIONS.search(text)),
        is_read_once=bool(_ONCE.search(text)),
        uses_its_path=any(_OWN_PATH.search(it) and not _LINE.search(it) for it in statements),
        unaccounted=next((cause for cause, holds in causes.items() if holds), ""),
    )


def _without_comments(text: str) -> str:
    return _LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", re.sub(r"\\\r?\n", "", text))


def _statements(code: str) -> list[str]:
    """A directive is one too. The punctuation in a message does not end one."""
    bare = _LITERAL_OR_COMMENT.sub("", code)
    return re.split(r"[;{}]", re.sub(r"(?m)^[ \t]*#.*", r";\g<0>;", bare))


def _probes(code: str) -> list[tuple[str, bool] | None]:
    """The names that `__has_include` gets, with None for one that cannot be read off."""
    found: list[tuple[str, bool] | None] = []
    for directive, rest in _CONDITION_OR_MACRO.findall(code):
        if directive == "define" and _WRAPS_A_PROBE.fullmatch(rest):
            continue
        if directive == "define" and _ALIASES_A_PROBE.fullmatch(rest):
            found.append(None)
        for probe in _PROBE.finditer(rest := _ASKS_IF_DEFINED.sub("", rest)):
            name = _NAME.match(rest, probe.end()) if probe[0].endswith("(") else None
            # In a macro, a quoted name is looked for beside whichever file uses the macro.
            is_known = name and (name[1] or directive != "define")
            found.append((name[1] or name[2], not name[1]) if name and is_known else None)
    return found
