import shutil
import types

import pytest
import torch
import torch._inductor.compile_fx
from torch._dynamo import device_interface
from torch._subclasses import FakeTensorMode

from cachekit import Refused, plugin_manager
from cachekit_plugins.fingerprints import custom_ops, global_state, gpu, headers, host
from cachekit_plugins.fingerprints.code import fingerprint
from cachekit_plugins.fingerprints.graph_facts import GraphSubject
from cachekit_plugins.layers.graphs.graph_checks import refuse_local_paths


def facts(kind, subject=None):
    return plugin_manager.installed().fingerprint(kind, subject)


def graph_on(*tensors):
    return GraphSubject(torch.fx.symbolic_trace(lambda x: x + 1), tensors)


def test_instruction_sets_count_and_mitigations_do_not(tmp_path, monkeypatch):
    def flags(text):
        path = tmp_path / text.replace("\n", "")
        path.write_text(f"processor : 0\n{text}\n")
        monkeypatch.setattr(host, "CPU_INFO", str(path))
        return host.cpu_flags()

    base = flags("flags : sse2 avx2")
    assert base == flags("flags : avx2 ibrs_enhanced md_clear sse2 tsc_known_freq hypervisor")
    for other in (
        "avx512f",
        "amx_tile",
        "avx_vnni",
        "fma",
        "ssse3",
        "sse4_2",
        "invented_next_year",
    ):
        assert base != flags(f"flags : sse2 avx2 {other}")
    assert flags("Features : asimd") != flags("Features : asimd sve2 svebf16")


def test_opt_einsum_counts_only_where_an_einsum_can_be_called(monkeypatch):
    product = torch.fx.symbolic_trace(lambda x: torch.einsum("ab,bc,cd", x, x, x))
    assert "opt_einsum" in facts("aot", GraphSubject(product, [torch.ones(2, 2)]))
    assert "opt_einsum" not in facts("aot", graph_on(torch.ones(2)))
    rules = [lambda x: torch.einsum("ab,bc,cd", x, x, x), lambda x: torch.mm(x, x)]
    before = list(map(fingerprint, rules))
    monkeypatch.setattr(global_state, "_einsum_strategy", lambda: "another")
    assert [fingerprint(it) == was for it, was in zip(rules, before, strict=True)] == [False, True]


def test_a_gpu_graph_is_shared_between_cpus_unless_it_has_cpu_work():
    with FakeTensorMode():
        on_gpu, on_cpu = torch.empty(2, device="cuda"), torch.empty(2)
    assert "cpu_flags" not in facts("fx", graph_on(on_gpu)) and "gpu" in facts(
        "fx", graph_on(on_gpu)
    )
    assert "cpu_flags" in facts("fx", graph_on(on_gpu, on_cpu))
    assert "gpu" not in facts("fx", graph_on(on_cpu))
    with torch._inductor.config.patch(cpp_wrapper=True):
        assert "cpu_flags" in facts("aot", graph_on(on_gpu))


@pytest.mark.parametrize(
    "kind",
    ["kernel", "best_config", "timing", "decision", "multi_kernel", "triton_autotune", "pgo"],
)
def test_tuning_is_keyed_by_gpu_model_and_not_by_their_number(kind, monkeypatch, request):
    if kind in ("kernel", "triton_autotune"):
        request.getfixturevalue("triton")

    def with_gpus(*models):
        cards = [types.SimpleNamespace(name=name, multi_processor_count=n) for name, n in models]
        monkeypatch.setitem(device_interface.caching_worker_device_properties, "cuda", cards)
        return facts(kind)

    assert with_gpus(("H100", 132)) == with_gpus(("H100", 132), ("H100", 132))
    assert with_gpus(("H100", 132)) != with_gpus(("H200", 132))
    assert with_gpus(("H100", 132)) != with_gpus(("H100", 16))


@pytest.mark.parametrize(
    "variable", ["TRITON_DEBUG", "TRITON_DISABLE_LINE_INFO", "TRITON_DEFAULT_FP_FUSION"]
)
def test_tritons_variables_are_in_a_kernels_key(variable, triton, monkeypatch):
    before = facts("kernel")
    monkeypatch.setenv(variable, "1")
    assert facts("kernel") != before


def test_build_settings_and_flags_are_in_the_cpp_key_and_the_compilers_path_is_not():
    before = facts("cpp")
    with torch._inductor.config.patch({"cpp.cxx": (shutil.which("g++"),)}):
        assert facts("cpp") == before
    with torch._inductor.config.patch({"cpp.cxx": ("g++ -ffast-math",)}):
        assert facts("cpp") != before
    with torch._inductor.config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        assert facts("cpp") != before


def test_a_tensor_subclass_counts_by_its_data_in_the_key():
    def with_scale(number):
        class Scaled(torch.Tensor):
            scale = number

        return facts("aot", graph_on(torch.ones(2).as_subclass(Scaled)))

    assert with_scale(1) == with_scale(1) != with_scale(2)


@pytest.mark.parametrize(
    ("config", "setting", "value", "counts"),
    [
        (torch._dynamo.config, "fake_tensor_disable_inference_mode", False, True),
        (torch._dynamo.config, "do_not_emit_runtime_asserts", True, True),
        (torch._functorch.config, "custom_op_default_layout_constraint", "flexible_layout", True),
        (torch._inductor.config, "_fuse_ddp_communication_passes", [], True),
        (torch._dynamo.config, "recompile_limit", 99, False),
        (torch._inductor.config, "trace.debug_dir", "elsewhere", False),
    ],
)
def test_a_setting_counts_unless_it_is_harmless(config, setting, value, counts):
    before = facts("fx", graph_on(torch.ones(2)))
    with config.patch({setting: value}):
        assert (facts("fx", graph_on(torch.ones(2))) != before) is counts


def test_a_gpus_libraries_count_for_gpu_graphs_alone(monkeypatch):
    with FakeTensorMode():
        graphs = [graph_on(torch.empty(2, device=device)) for device in ("cuda", "cpu")]
    found = [[facts("aot", graph) for graph in graphs]]
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    found.append([facts("aot", graph) for graph in graphs])
    monkeypatch.setattr(gpu, "_cudnn_version", lambda: "90100")
    found.append([facts("aot", graph) for graph in graphs])
    assert [len({str(pair[side]) for pair in found}) for side in (0, 1)] == [3, 1]


def test_a_graph_on_an_unknown_accelerator_is_refused():
    with pytest.raises(Refused, match="runs on mps, an accelerator"):
        gpu.require_known({"cpu", "mps"})


def test_an_edited_header_of_torch_counts_for_the_code_that_includes_it(tmp_path, monkeypatch):
    (tmp_path / "include" / "vec").mkdir(parents=True)
    (tmp_path / "include" / "vec" / "all.h").write_text('#include "sin.h"\n#include <cmath>')
    monkeypatch.setattr(torch, "__path__", [str(tmp_path)])

    def with_header(text):
        (tmp_path / "include" / "vec" / "sin.h").write_text(text)
        headers._read.cache_clear(), headers._closure.cache_clear()
        return [headers.included_by(f"#include <{name}>") for name in ("vec/all.h", "cmath")]

    before, after = with_header("sin"), with_header("cos")
    assert before[0] != after[0] and before[1] == after[1]
    headers._read.cache_clear(), headers._closure.cache_clear()


def test_a_native_op_counts_by_its_library():
    torchvision = pytest.importorskip("torchvision")
    parts = custom_ops._native_parts("torchvision::roi_align", [])
    assert torchvision.__version__ in parts and len(parts[-1]) == 40


def test_code_that_names_a_file_of_this_machine_is_refused(tmp_path):
    cubin = tmp_path / "triton" / "ABC" / "kernel.cubin"
    refuse_local_paths(f"# kernel path: {cubin}\n  // {cubin}\nrun()")
    with pytest.raises(Refused, match="names a file of this machine"):
        refuse_local_paths(f'kernel = loadKernel("{cubin}", "kernel", 0, cubin_dir_);')
