"""The built-in layers on the real torch, as the cache is turned on and off."""

import pytest

import cachekit
from cachekit import plugin_manager
from tests.helpers import assert_warm

LAYERS = plugin_manager.installed().layers
# Without the layer on the left, those on the right could serve a wrong or an untrusted entry.
UNSAFE_WITHOUT = {
    "folder_trust": {
        "bundles",
        "graphs",
        "traces",
        "kernels",
        "triton_files",
        "triton_modules",
        "vllm",
    },
    "rank_reads": {"graphs", "traces", "timings", "vllm"},
    "privacy": {"graphs", "traces", "vllm"},
    "graph_keys": {"graphs", "traces", "vllm", "meshes", "autograd_functions", "uncached_graphs"},
    "cpp": {"graphs", "traces"},
    "workers": {"triton_files", "triton_modules", "best_configs", "first_launch"},
    "audit": set(),
    "speedups": set(),
}


def test_disable_leaves_no_patch_and_no_state(machine):
    run = machine(forked=False, CACHEKIT_TRACES=1).play("on_and_off")
    assert run.report["while on"]["patches"] > 20 and run.report["while on"]["states"] > 3
    assert run.report["afterwards"] == {"patches": 0, "states": 0}
    assert run.report["hits when on again"] > 0 and run.warnings == []


@pytest.mark.parametrize("name", UNSAFE_WITHOUT)
def test_what_goes_off_with_a_layer(tmp_path, name):
    cachekit.enable(tmp_path, disable_layers=name)
    is_optional = {layer.name for layer in LAYERS if layer.group == "speedups"}
    off = set(cachekit.stats()["layers_off"]) - {name, "empty_graphs"} - is_optional
    assert off == UNSAFE_WITHOUT[name]


def test_a_job_without_the_speed_ups_hits_all_the_same(machine, fill_store):
    fill_store("pointwise")
    run = machine(forked=False, CACHEKIT_DISABLE_LAYERS="speedups", CACHEKIT_LOG="stderr").play(
        "pointwise"
    )
    assert_warm(run)
    assert {"gc_tuning", "hashing"} <= set(run.report["cachekit"]["layers_off"])
    assert run.stderr.count("] hit kind=") == run.report["cachekit"]["hits"] == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("torch.__version__ = type(torch.__version__)('2.17.0')", "this is torch 2.17.0"),
        ("del torch._C._get_nnpack_enabled", "torch._C has no _get_nnpack_enabled"),
    ],
    ids=["newer release", "renamed name"],
)
def test_an_unknown_torch_shares_binaries_and_no_graph(machine, change, cause):
    step = "torch.compile(lambda x: x.sin())(torch.ones(3))"
    program = f"import probe, torch; {change}; {step}; probe.report()"
    first, second = (machine(CACHEKIT_TRACES=1).run(["-c", program]) for _ in range(2))
    (warning,) = second.warnings
    assert cause in warning and {"graphs", "traces"} <= set(second.report["cachekit"]["layers_off"])
    assert [first.count(kind, "uploads") for kind in ("trace", "aot", "fx", "cpp")] == [0, 0, 0, 1]
    assert second.count("cpp", "hits") == 1


def test_what_torch_does_to_itself_is_no_patch_however_late_the_cache_is_turned_on(machine):
    run = machine(CACHEKIT_URL="", forked=False).play("late_patches")
    assert run.report["after use"] == run.report["when late"] == []
    assert run.report["patched before"] == [
        "torch._inductor.codegen.cpp.CppOverrides.sin",
        "torch._inductor.lowering.lowerings[aten.erf.default]",
        "torch.nn.functional.gelu",
        "torch.sin",
    ]
