"""What a compiled model depends on, beyond vLLM's own hash.

vLLM drops every guard, and compares only the text of the files that were traced. So it sees
neither a value that a constructor has set, nor a function that was replaced at run time.
"""

import enum
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from cachekit import Cache, digest
from cachekit_plugins.fingerprints import distributed
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.graph_facts import GraphSubject
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.fingerprints.references import nested_code
from cachekit_plugins.fingerprints.toolchain import file_digest

_ATOMS = (type(None), bool, int, float, str)
# These parts of vLLM rewrite the graph without being traced.
_COMPILER = ("compilation/**/*.py", "ir/**/*.py", "env_override.py")
_DEEPEST_FIELD = 2

# For each traced module, the names that its traced code mentions.
Mentions = Mapping[str, list[str]]


def of_process(cache: Cache) -> dict[str, str]:
    """The facts of any graph on this process's device."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    facts = cache.facts("aot", GraphSubject(None, [on_device := torch.empty(0, device=device)]))
    root = Path(sys.modules["vllm"].__path__[0])
    compiler = sorted(str(path) for pattern in _COMPILER for path in root.glob(pattern))
    return {
        **facts,
        **({"signer": cache.signer} if cache.signer else {}),
        "device": str(on_device.device),
        distributed.PLACEMENT: distributed.placement(),
        "vllm": sys.modules["vllm"].__version__,
        "vllm_compiler": digest(*map(file_digest, compiler)),
    }


def of_model(model: Any) -> dict[str, str]:
    """A digest for each class among its modules: of their fields, and of the class's live code."""
    fields: dict[type, list[str]] = {}
    for path, module in model.named_modules():
        # vLLM keeps its bookkeeping, with this machine's paths, on the model itself.
        own = {name: v for name, v in vars(module).items() if module is not model or name[0] != "_"}
        own |= {**module._parameters, **module._buffers}
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        fields.setdefault(type(module), []).append(f"{path} {_fields(own, 0)} {_text(hooks, 0)}")
    return {
        f"the modules of the class {cls.__module__}.{cls.__qualname__}": digest(*texts, _code(cls))
        for cls, texts in fields.items()
    }


def mentions_of(codes: Iterable[types.CodeType]) -> Mentions:
    found: dict[str, set[str]] = {}
    for code in codes:
        if (module := inspect.getmodule(code)) and not is_library(module.__name__):
            names = (name for nested in nested_code(code) for name in nested.co_names)
            found.setdefault(module.__name__, set()).update(names)
    return {module: sorted(names) for module, names in sorted(found.items())}


def of_sources(mentions: Mentions) -> dict[str, str]:
    """A digest of each traced file, and one of the live objects that its traced code names."""
    found = {}
    for name, mentioned in mentions.items():
        module = sys.modules.get(name)
        path = getattr(module, "__file__", None)
        found[f"the source of {name}"] = file_digest(path) if path else "not imported"
        found[f"a global of {name}"] = digest(*_members(module, mentioned, nested=True))
    return found


def _members(module: Any, names: list[str], *, nested: bool) -> Iterator[str]:
    members = getattr(module, "__dict__", {})
    for name in (name for name in names if name in members and name[:2] != "__"):
        value = members[name]
        if not isinstance(value, types.ModuleType):
            yield f"{name} {_code(value) if isinstance(value, type) else _text(value, 0)}"
        elif nested and not is_library(value.__name__):
            yield from _members(value, names, nested=False)


def _code(cls: type) -> str:
    """The live methods of the class and of its bases, but for those of torch and Python."""
    return digest(
        *(
            f"{base.__qualname__}.{name} {_text(member, _DEEPEST_FIELD)}"
            for base in cls.__mro__
            if not is_library(str(base.__module__))
            for name, member in sorted(vars(base).items())
            if name[:2] != "__" or type(member) is types.FunctionType
        )
    )


def _fields(fields: Mapping[str, Any], depth: int) -> str:
    return str([f"{name} {_text(fields[name], depth)}" for name in sorted(fields)])


def _text(value: Any, depth: int) -> str:
    torch, kind = sys.modules["torch"], type(value)
    if kind in _ATOMS or isinstance(value, enum.Enum | torch.dtype | torch.device):
        return repr(value)
    if isinstance(value, torch.Tensor):
        strides = value.layout is torch.strided and value.stride()
        return f"{kind.__qualname__} {value.dtype} {value.device} {value.shape} {strides}"
    if isinstance(value, list | tuple):
        return str([_text(item, depth) for item in value])
    if kind is types.FunctionType:
        return code_digest(value.__code__)
    if kind in (types.MethodType, staticmethod, classmethod, property):
        return _text(value.fget if kind is property else value.__func__, depth)
    name = f"{kind.__module__}.{kind.__qualname__}"
    # vLLM's hash has its configs, which also hold what differs between replicas.
    is_covered = isinstance(value, torch.nn.Module | type) or kind.__name__.endswith("Config")
    if is_covered or is_library(str(kind.__module__)) or depth >= _DEEPEST_FIELD:
        return name
    return f"{name} {_fields(getattr(value, '__dict__', {}), depth + 1)}"
