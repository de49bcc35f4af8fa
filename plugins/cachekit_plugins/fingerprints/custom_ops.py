"""What the compiler reads from an operator that is not torch's own."""

import mmap
import sys
from collections.abc import Iterable
from typing import Any

from cachekit import Refused, op_registrations
from cachekit_plugins.fingerprints.toolchain import file_digest

# Covered by the build of torch. A namespace that is missing here costs time, never correctness.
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


def is_operator(obj: object) -> bool:
    ops = sys.modules["torch._ops"]
    return isinstance(obj, ops.OpOverload | ops.OpOverloadPacket)


def overloads(op: Any) -> list[Any]:
    if isinstance(op, sys.modules["torch._ops"].OpOverloadPacket):
        return [getattr(op, name) for name in sorted(op.overloads())]
    return [op]


def is_custom(op: Any) -> bool:
    return str(op).partition(".")[0] not in TORCH_NAMESPACES


def used_by(nodes: Iterable[Any]) -> dict[str, list[Any]]:
    # An operator is an argument when it is wrapped, as by `auto_functionalized`.
    candidates = {
        id(obj): obj for node in nodes for obj in (node.target, *node.args[:2]) if is_operator(obj)
    }
    return {str(op): overloads(op) for op in candidates.values() if is_custom(op)}


def named_in(names: Iterable[str]) -> list[Any]:
    """The custom operators that code with these attribute names could reach through `torch.ops`."""
    import torch

    words = set(names)
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    pairs = sorted(name.split("::") for name in known)
    return [
        getattr(getattr(torch.ops, namespace), name)
        for namespace, name in pairs
        if namespace in words and name in words and namespace not in TORCH_NAMESPACES
    ]


def describe(op: Any) -> tuple[list[Any], list[Any]]:
    """The parts of one overload: those that tracing runs, and those that only the step runs."""
    from torch._library import custom_ops, simple_registry

    name = op.name()
    traced: list[Any] = [str(op._schema), sorted(map(str, op.tags))]
    traced += [(str(key), rule) for key, rule in sorted(op.py_kernels.items(), key=_key_text)]
    traced += list(op.python_key_table.values())

    registered = simple_registry.singleton.find(name)
    fake = registered.fake_impl.kernel
    traced += [fake and fake.func, registered.torch_dispatch_rules._data]
    traced.append(str(getattr(getattr(registered, "effect", None), "effect", None)))

    run_time: list[Any] = []
    definition = custom_ops.OPDEFS.get(name)
    if definition is not None:
        traced += [getattr(definition, rule) for rule in _DEFINITION_RULES]
        traced += [value for field, value in vars(definition).items() if "autocast" in field]
        run_time.append(definition._init_fn)

    python_keys = _python_dispatch_keys(name)
    for key in python_keys:
        kernel = op_registrations.kernel(f"{name.replace('::', '/')}/{key}")
        if not _is_traced(key):
            run_time += [] if definition else [kernel]
        elif definition is not None and key in ("Autograd", "Meta", "ADInplaceOrView"):
            continue  # Generated from the rules above.
        elif kernel is not None:
            traced.append((key, kernel))
        elif definition is None and not (key == "Meta" and fake):
            raise Refused(
                f"the {key or 'composite'} kernel of {name} was registered before cachekit was "
                "turned on (call enable() earlier, or set CACHEKIT_URL)"
            )
    if definition is None:
        traced += _native_parts(name, python_keys)
    return traced, run_time


def _key_text(item: tuple[object, object]) -> str:
    return str(item[0])


def _is_traced(key: str) -> bool:
    return not key or key.startswith(_TRACED_KEYS)


def _python_dispatch_keys(name: str) -> list[str]:
    prefix = f"{name.replace('::', '/')}/"
    registrations = list(sys.modules["torch.library"]._impls)
    return sorted(item[len(prefix) :] for item in registrations if item.startswith(prefix))


def _native_parts(name: str, python_keys: list[str]) -> list[str]:
    """For kernels in C++, whose code is out of reach: their package, and their library's bytes."""
    import torch

    lines = torch._C._dispatch_dump(name).splitlines()
    keys = {line.partition(":")[0].removesuffix("[alias]") for line in lines if ":" in line}
    known = {key or "CompositeImplicitAutograd" for key in python_keys}
    native = sorted(key for key in keys - known if key.startswith(_TRACED_KEYS) and " " not in key)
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
