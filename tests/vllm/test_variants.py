"""Kinds of models and of engines that vLLM compiles in ways of their own."""

import json

import pytest

from scripts.jits import jit_machines
from tests.gpu.runs import builds

# The null GPU has no NCCL, so these stand in for the collectives on a device.
WITHOUT_NCCL = """
import torch
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.platforms import cuda

cuda.CudaPlatformBase.dist_backend = "gloo"
CudaCommunicator.all_reduce = lambda self, x: x.clone()
CudaCommunicator.all_gather = lambda self, x, dim=-1: torch.cat([x] * self.world_size, dim)
"""
# No kernel runs on the null GPU, so this would count adapters in memory that nothing has written.
WITHOUT_ADAPTERS = """
from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta

LoRAKernelMeta.prepare_tensors = lambda *_: None
"""
SCALED = """
import os
from transformers.models.llama import modeling_llama

init = modeling_llama.LlamaRotaryEmbedding.__init__

def scaled(self, *args, **kwargs):
    init(self, *args, **kwargs)
    self.attention_scaling = float(os.environ.get("GAIN", 2))

modeling_llama.LlamaRotaryEmbedding.__init__ = scaled
"""
NOT_AHEAD_OF_TIME = """
import torch._dynamo.aot_compile

def fail(*args, **kwargs):
    raise TypeError("cannot pickle this model")

torch._dynamo.aot_compile.aot_compile_fullgraph = fail
"""
BLOCKS = """
import os, probe, torch
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

@support_torch_compile(dynamic_arg_dims={"x": 0}, is_encoder=True)
class Block(torch.nn.Module):
    def __init__(self, gain: float, prefix: str = ""):
        super().__init__()
        self.prefix, self.gain = prefix, gain

    def forward(self, x: torch.Tensor):
        return x * self.gain

options = {"cudagraph_mode": "NONE", "inductor_compile_config": {"fallback_by_default": True}}
config = VllmConfig(compilation_config=CompilationConfig(mode=3, **options))
with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
    blocks = [Block(gain, prefix=f"blocks.{n}") for n, gain in enumerate([2.0, 2.0, 3.0, 2.0])]
    results = [block(torch.ones(4, 2))[0, 0].item() for block in blocks]
probe.report(results=results, compiles=compilation_counter.num_aot_compiles)
"""


def assert_warm(reader, writer):
    assert reader.compiler_runs == reader.warnings == writer.warnings == [] and builds(writer)
    assert reader.report["calls_traced"] == 0 < writer.report["calls_traced"]
    assert reader.report["launches"] == writer.report["launches"] != []
    assert 0 < reader.report["cachekit"]["seconds_saved"] < writer.seconds


@pytest.mark.parametrize("variant", ["experts", "lora", "fp8"])
def test_it_starts_warm_under_another_path(plain_replica, tmp_path, variant):
    job = ["vllm_job.py", "2", "--variant", variant]
    plugin = WITHOUT_ADAPTERS if variant == "lora" else ""
    writer = plain_replica(tmp_path, plugin).run(job)
    reader = plain_replica(tmp_path, plugin, CACHEKIT_REQUIRE_WARM="1")
    assert_warm(reader.run([*job, "--folder", "moved"]), writer)


def test_the_transformers_backend_is_carried_and_checked(plain_replica, tmp_path):
    job = ["vllm_job.py", "2", "--variant", "transformers"]
    writer = plain_replica(tmp_path, SCALED).run(job)
    assert_warm(plain_replica(tmp_path, SCALED, CACHEKIT_REQUIRE_WARM="1").run(job), writer)

    edited = plain_replica(tmp_path, SCALED, CACHEKIT_REQUIRE_WARM="1", GAIN="3")
    assert "attention_scaling has changed" in edited.run(job, check=False).stderr

    usual = plain_replica(tmp_path, SCALED + NOT_AHEAD_OF_TIME).run(job)
    assert any("cannot pickle this model" in warning for warning in usual.warnings)
    assert usual.report["launches"] == writer.report["launches"]


def test_two_ranks_of_tensor_parallelism_start_warm(plain_replica, tmp_path):
    def start(name, **env):
        env |= {"VLLM_DISABLE_PYNCCL": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
        env["CACHEKIT_REPORT"] = str(tmp_path / f"{name}.{{pid}}.json")
        machine = plain_replica(tmp_path / "store", WITHOUT_NCCL, "90,90", **env)
        run = machine.run(["vllm_job.py", "2", "--ranks", "2"])
        kinds = [json.loads(path.read_text())["kinds"] for path in tmp_path.glob(f"{name}.*")]
        return run, [(it["vllm"]["hits"], it["vllm"]["misses"]) for it in kinds if "vllm" in it]

    assert start("writer")[1] == [(0, 1)] * 2
    reader, counts = start("reader", CACHEKIT_REQUIRE_WARM="1")
    assert counts == [(1, 0)] * 2 and reader.compiler_runs == []


def test_repeated_encoder_blocks_all_hit_at_the_second_start(plain_replica, tmp_path):
    for compiles in (2, 0):
        machine = plain_replica(tmp_path, BLOCKS)
        run = machine.run(["plugin.py"])
        assert (run.report["results"], run.report["compiles"]) == ([2, 2, 3, 2], compiles)


def test_with_flashinfer_an_empty_machine_builds_nothing(plain_replica, tmp_path, need):
    need("nvcc", jit_machines.toolkit())

    def start(**env):
        machine = jit_machines.equip(plain_replica(tmp_path, **env))
        # A small toolkit has no cuRAND, whose headers come with torch too.
        machine.env["CPLUS_INCLUDE_PATH"] = machine.env["CUDA_INC_PATH"]
        return machine.run(["vllm_job.py", "2", "--variant", "flashinfer"])

    writer, reader = start(), start(CACHEKIT_REQUIRE_WARM="1")
    assert reader.count("native", "hits") == writer.count("native", "uploads") > 0
    # ctypes runs the linker with `-t` to find a library.
    assert all(" -Wl,-t " in command for command in jit_machines.builds(reader))
    assert builds(reader) == reader.warnings == []
    assert reader.report["calls_traced"] == 0
    assert reader.report["launches"] == writer.report["launches"] != []
