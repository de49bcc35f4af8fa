"""What the compiler reads from an operator that is not torch's own."""

import functools
import mmap
import re
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from cachekit import Refused
from cachekit.provisional import op_registrations
from cachekit_plugins.common import torch_names
from cachekit_plugins.fingerprints.libraries import has_user_code, is_library_function
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import RegisteredUnseen

# Their operators are covered by the build of torch, unless a user's code is among their rules. A
# namespace that is missing here costs time, never correctness.
TORCH_NAMESPACES = frozenset(
    """_c10d_functional _c10d_functional_autograd _dtensor _inductor_test _native _native_aot
    _quantized _test aten c10d c10d_functional coor debug_mode_ops debugprims device_mesh export
    flex_gemm flex_lib fsdp inductor inductor_prims mempool mkl mkldnn mkldnn_prepacked onednn onnx
    onnx_symbolic prim prims profiler quantization quantized quantized_decomposed rngprims sparse
    static_runtime streams symm_mem torch_attn""".split()  # noqa: SIM905
)
# Kernels under these dispatch keys run while tracing. Those of a device run only in the step.
_TRACED_KEYS = ("Autograd", "Autocast", "Composite", "Meta", "Func", "ADInplace", "Python")
_DEFINITION_RULES = ("_abstract_fn", "_backward_fn", "_setup_context_fn", "_vmap_fn")
# Any graph may come to use these without naming them, so their overrides count in every key.
_CORE_NAMESPACES = ("aten", "prims", "prim")


class Rules(NamedTuple):
    """The parts of one overload, by the stage that reads them."""

    signature: list[Any]
    traced: list[Any]  # AOTAutograd runs these, and the FX graph shows what they did.
    fake: list[Any]  # Both AOTAutograd and Inductor run these.
    lowering: list[Any]
    run_time: list[Any]  # The compiler runs these only to fold constants.


def is_operator(obj: object) -> bool:
    ops = sys.modules.get("torch._ops")
    return ops is not None and issubclass(type(obj), ops.OpOverload | ops.OpOverloadPacket)


def overloads(op: Any) -> list[Any]:
    if isinstance(op, sys.modules["torch._ops"].OpOverloadPacket):
        return [getattr(op, name) for name in sorted(op.overloads())]
    return [op]


def is_custom(op: Any) -> bool:
    """Users define operators in torch's namespaces too, such as `quantization`."""
    namespace = str(op).partition(".")[0]
    if namespace not in TORCH_NAMESPACES:
        return True
    return namespace not in _CORE_NAMESPACES and any(
        _is_defined_in_python(overload) and has_user_code(_python_code(overload))
        for overload in overloads(op)
    )


def is_custom_operator(obj: object) -> bool:
    return is_operator(obj) and is_custom(obj)


def defined() -> set[str]:
    """The names of all operators outside torch's namespaces."""
    names = sys.modules["torch"]._C._dispatch_get_all_op_names()
    return {name for name in names if name.partition("::")[0] not in TORCH_NAMESPACES}


def used_by(nodes: Iterable[Any]) -> dict[str, list[Any]]:
    # An operator is an argument when it is wrapped, as by `auto_functionalized`.
    candidates = {
        id(obj): obj for node in nodes for obj in (node.target, *node.args[:2]) if is_operator(obj)
    }
    return {str(op): overloads(op) for op in candidates.values() if is_custom(op)}


def is_about_a_custom_operator(path: tuple[Any, ...]) -> bool:
    """Whether it leads into torch's registries of a custom operator, which `describe` reads."""
    if path[0].startswith("torch.ops."):
        return path[0].split(".")[2] not in TORCH_NAMESPACES
    names = (step for step in path[2:] if type(step) is str and "::" in step)
    return any(name.partition("::")[0] not in _CORE_NAMESPACES for name in names)


def _is_torchs(registration: str) -> bool:
    namespace, name, _ = registration.split("/", 2)
    return namespace in _CORE_NAMESPACES or (
        namespace in TORCH_NAMESPACES
        and f"{namespace}::{name}" not in sys.modules["torch.library"]._defs
    )


@functools.lru_cache(maxsize=1)
def overrides(version: tuple[int, int]) -> list[str]:
    """The registrations by which the program has given a kernel to one of torch's operators."""
    return [
        name
        for name, kernel in op_registrations.kernels().items()
        if _is_torchs(name) and (op_registrations.is_by_the_program(name) or has_user_code(kernel))
    ]


@functools.lru_cache(maxsize=1)
def registered_rules(version: tuple[int, int]) -> set[int]:
    return set(map(id, op_registrations.kernels().values()))


def require_overrides_were_seen() -> None:
    """A kernel that was registered before cachekit was on shows only by the file that did it."""
    _require_seen(op_registrations.version())


@functools.lru_cache(maxsize=1)
def _require_seen(version: tuple[int, int]) -> None:
    import torch

    seen = op_registrations.kernels()
    for registration in [name for name in list(torch.library._impls) if not name.endswith("/Meta")]:
        namespace, name, key = registration.split("/", 2)
        is_unseen = registration not in seen and _is_traced(key) and _is_torchs(registration)
        if is_unseen and not _was_registered_by_torch(f"{namespace}::{name}", key):
            raise _registered_unseen(f"{namespace}::{name}", key)


def rules_of(op: Any) -> Rules:
    from torch._library import custom_ops, simple_registry

    name = op.name()
    registered = simple_registry.singleton.find(name)
    fake = registered.fake_impl.kernel
    effect = registered.effect.effect
    rules = Rules([str(op._schema), sorted(map(str, op.tags)), str(effect)], [], [], [], [])
    rules.lowering.extend(_inductors_rules(op))
    rules.fake.append(fake and fake.func)
    rules.traced.extend((str(k), rule) for k, rule in sorted(op.py_kernels.items(), key=_key_text))
    rules.traced.extend([*op.python_key_table.values(), registered.torch_dispatch_rules._data])

    run_time = rules.run_time
    definition = custom_ops.OPDEFS.get(name)
    if definition is not None:
        rules.fake[:] = [definition._abstract_fn]
        rules.traced.extend(getattr(definition, rule) for rule in _DEFINITION_RULES)
        rules.traced.extend(rule for field, rule in vars(definition).items() if "autocast" in field)
        run_time += (definition._init_fn, *definition._backend_fns.values())

    python_keys = _python_dispatch_keys(name)
    for key in python_keys:
        kernel = op_registrations.kernel(f"{name.replace('::', '/')}/{key}")
        if not _is_traced(key):
            run_time += [] if definition else [kernel]
        elif definition is not None and key in ("Autograd", "Meta", "ADInplaceOrView"):
            # torch generates these from the rules above, unless a user has replaced one.
            rules.traced.extend([kernel] if _is_users_own(kernel) else [])
        elif key == "Meta" and fake:
            continue
        elif kernel is not None:
            (rules.fake if key == "Meta" else rules.traced).append((key, kernel))
        elif definition is None:
            raise _registered_unseen(name, key)
    if definition is None:
        rules.fake.extend(_native_parts(name, python_keys, is_folded=_may_be_folded(op)))
    return rules


def _is_users_own(kernel: object) -> bool:
    is_torchs = type(kernel) is types.FunctionType and is_library_function(kernel)
    return kernel is not None and not is_torchs


def _registered_unseen(name: str, key: str) -> Refused:
    return RegisteredUnseen(
        f"the {key or 'composite'} kernel of {name} was registered before cachekit was "
        "turned on (call enable() earlier, or set CACHEKIT_URL)"
    )


@functools.cache
def _was_registered_by_torch(name: str, key: str) -> bool:
    import torch

    start = key or "CompositeImplicitAutograd"
    lines = [line for line in torch._C._dispatch_dump(name).splitlines() if line.startswith(start)]
    files = re.findall(r"registered at (.*?\.py|<\w+>):", " ".join(lines))
    return all(file.startswith(torch.__path__[0] + "/") for file in files)


def _is_defined_in_python(op: Any) -> bool:
    return op.name() in sys.modules["torch.library"]._defs


def _python_code(op: Any) -> list[Any]:
    from torch._library import custom_ops, simple_registry

    name = op.name()
    definition, fake = custom_ops.OPDEFS.get(name), simple_registry.singleton.find(name).fake_impl
    prefix = name.replace("::", "/")
    return [
        [getattr(definition, rule, None) for rule in ("_init_fn", *_DEFINITION_RULES)],
        [op_registrations.kernel(f"{prefix}/{key}") for key in _python_dispatch_keys(name)],
        [fake.kernel and fake.kernel.func, *op.py_kernels.values()],
    ]


def _inductors_rules(op: Any) -> list[Any]:
    lowering = _rule_in(torch_names.LOWERINGS, op)
    # Inductor adds a plain call of the operator to its table when it first meets it.
    if getattr(lowering, "_is_fallback_handler", False) and not has_user_code(lowering):
        lowering = None
    return [lowering, _rule_in(torch_names.DECOMPOSITIONS, op)]


def _rule_in(table: torch_names.Name, op: Any) -> Any:
    return (table.read() or {}).get(op)


def _key_text(item: tuple[object, object]) -> str:
    return str(item[0])


def _is_traced(key: str) -> bool:
    return not key or key.startswith(_TRACED_KEYS)


def _python_dispatch_keys(name: str) -> list[str]:
    prefix = f"{name.replace('::', '/')}/"
    registrations = list(sys.modules["torch.library"]._impls)
    return sorted(item[len(prefix) :] for item in registrations if item.startswith(prefix))


def _may_be_folded(op: Any) -> bool:
    config = sys.modules.get("torch._inductor.config")
    return sys.modules["torch"].Tag.pointwise in op.tags or bool(config and config.freezing)


def _native_parts(name: str, python_keys: list[str], *, is_folded: bool = False) -> list[str]:
    """Identify C++ kernels by their package and their library's bytes, as their code is hidden."""
    import torch

    lines = torch._C._dispatch_dump(name).splitlines()
    keys = {line.partition(":")[0].removesuffix("[alias]") for line in lines if ":" in line}
    known = {key or "CompositeImplicitAutograd" for key in python_keys}
    runs = (*_TRACED_KEYS, *(("CPU", "CUDA", "XPU") if is_folded else ()))
    native = sorted(key for key in keys - known if key.startswith(runs) and " " not in key)
    if not native:
        return []
    namespace, _, short_name = name.partition("::")
    version = getattr(sys.modules.get(namespace.strip("_")), "__version__", "")
    word = short_name.partition(".")[0].encode()
    libraries = sorted(file_digest(path) for path in _extensions() if _mentions(path, word))
    return [*native, str(version), *libraries]


def _extensions() -> set[str]:
    """The loaded libraries, other than torch's own, that can register an operator."""
    import torch

    own = torch.__path__[0] + "/"
    modules = (vars(module) for module in list(sys.modules.values()) if type(module) is type(sys))
    paths = {str(module.get("__file__")) for module in modules} | set(torch.ops.loaded_libraries)
    outside = {path for path in paths if ".so" in path[-12:] and not path.startswith(own)}
    return {path for path in outside if _mentions(path, b"libtorch", within=1 << 22)}


_mentioned: dict[tuple[str, bytes], bool] = {}


def _mentions(path: str, word: bytes, within: int = sys.maxsize) -> bool:
    if (path, word) not in _mentioned:
        try:
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                _mentioned[path, word] = data.find(word, 0, within) >= 0
        except (OSError, ValueError):
            return False
    return _mentioned[path, word]
