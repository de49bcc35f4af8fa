"""Leaves the kernel templates unparsed in Inductor's import, since a warm start uses none."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams

_HOMES_OF_TEMPLATES = ("torch._inductor.kernel", "torch._inductor.lowering")


class _TemplateOnFirstUse:
    """Stands for a Jinja template, and parses it when it is first used."""

    def __init__(self, parse: Callable[[], Any]) -> None:
        self._parsed = functools.cache(parse)

    def __getattr__(self, name: str) -> Any:
        if name == "_parsed":  # `copy` asks for attributes before the new object has any.
            raise AttributeError(name)
        return getattr(self._parsed(), name)


def _is_being_imported(name: str) -> bool:
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _attach_templates(cache: Cache, common: ModuleType, seams: Seams) -> None:
    def template_from_string(original: Any, source: str) -> Any:
        # Only torch's own are deferred. A user's template has its syntax checked where it is
        # defined.
        if any(map(_is_being_imported, _HOMES_OF_TEMPLATES)) and common.jinja2_env() is not None:
            return _TemplateOnFirstUse(lambda: original(source))
        return original(source)

    seams.require(common, "jinja2_env")
    seams.wrap(common.KernelTemplate, "_template_from_string", template_from_string)


LAYER = Layer("inductor_import", {"torch._inductor.codegen.common": _attach_templates})
