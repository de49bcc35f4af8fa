"""What a model that vLLM compiles depends on in the process around it."""

import contextlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from cachekit import Cache, digest
from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import custom_ops, distributed, gpu, inventory
from cachekit_plugins.fingerprints.graph_facts import GraphSubject
from cachekit_plugins.fingerprints.libraries import has_user_code
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import RegisteredUnseen
from cachekit_plugins.layers.vllm import model_gpu


def of_process(cache: Cache, vllm_config: Any) -> dict[str, str]:
    """The facts of any graph on this process's device, and vLLM's source."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    facts = cache.facts("aot", GraphSubject(None, [on_device := torch.empty(0, device=device)]))
    sources = sorted(map(str, Path(sys.modules["vllm"].__path__[0]).rglob("*.py")))
    facts["device"], index = str(on_device.device), model_gpu.index()
    return {
        **{name: gpu_text.without_index(text, index) for name, text in facts.items()},
        **({"signer": cache.signer} if cache.signer else {}),
        **(_of_fusion() if fuses_all_reduce(vllm_config) else {}),
        distributed.PLACEMENT: distributed.placement(),
        "model revision": "3",  # Raise it when a stored model would now be checked for more.
        "vllm": sys.modules["vllm"].__version__,
        "vllm_source": digest(*map(file_digest, sources)),
    }


def fuses_all_reduce(vllm_config: Any) -> bool:
    is_wanted = vllm_config.compilation_config.pass_config.fuse_allreduce_rms
    return bool(is_wanted) and vllm_config.parallel_config.tensor_parallel_size > 1


def _of_fusion() -> dict[str, str]:
    """vLLM drops that pass where FlashInfer cannot make a workspace over the links between GPUs."""
    versions = [it.version for it in importlib.metadata.distributions(name="flashinfer-python")]
    return {**gpu.link_facts(), "flashinfer": " ".join(versions)}


def inventory_of(vllm_config: Any) -> inventory.Inventory:
    """vLLM's own code is in the key. Which operators its graph will have is not known yet."""
    torch, ops = sys.modules["torch"], {}
    for name in sorted(torch.library._defs):
        with contextlib.suppress(RegisteredUnseen):  # A graph with it has no facts, and is refused.
            op = torch._library.utils.lookup_op(
                "".join(name.split())
            )  # A schema may start with spaces.
            if custom_ops.is_custom(op) and custom_ops.rules_of(op):
                ops[str(op)] = [op]
    settings = vllm_config.compilation_config.inductor_compile_config
    passes = {f"vLLM's {name}": value for name, value in settings.items() if has_user_code(value)}
    return inventory.of_compile("aot", ops, passes).trusting("vllm")
