"""Code objects, apart from where their source stands."""

import dis
import re
import weakref
from collections.abc import Iterator
from types import CodeType

from cachekit import digest

_RESUME_LINE = re.compile(r"(?<=_at_)\d+$")

# These are kept by id, since code objects that differ only in a constant's type compare equal.
_digests: dict[int, tuple["weakref.ref[CodeType]", str]] = {}


def code_digest(code: CodeType) -> str:
    if (known := _digests.get(id(code))) and known[0]() is code:
        return known[1]
    name = code.co_name
    if name.startswith("torch_dynamo_resume_in"):
        name = _RESUME_LINE.sub("", name)
    shape = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    instructions, constants = code.co_code, code.co_consts
    if "__firstlineno__" in code.co_names:
        instructions, constants = b"", _without_first_line(code)
    result = digest(
        instructions,
        getattr(code, "co_exceptiontable", b""),
        repr((shape, names)),
        constant_text(constants),
    )
    address = id(code)
    _digests[address] = (weakref.ref(code, lambda _: _digests.pop(address, None)), result)
    return result


def _without_first_line(class_body: CodeType) -> tuple[object, ...]:
    """From Python 3.13 on, a class body loads its own line number and stores it."""
    steps = list(dis.get_instructions(class_body))
    return tuple(
        (step.opname, step.argval)
        for step, following in zip(steps, [*steps[1:], steps[0]], strict=True)
        if (following.opname, following.argval) != ("STORE_NAME", "__firstlineno__")
    )


def constant_text(value: object) -> str:
    if isinstance(value, CodeType):
        return code_digest(value)
    if type(value) is tuple:
        return f"({', '.join(map(constant_text, value))})"
    if type(value) is frozenset:
        return str(sorted(map(constant_text, value)))
    return repr(value)


def quoted_names(code: CodeType) -> Iterator[str]:
    """The strings in it that could be given to `getattr`."""
    for constant in code.co_consts:
        for item in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(item, str) and item.isidentifier():
                yield item
