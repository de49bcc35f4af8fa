"""Each case on one empty machine, then on a second, and on a third without cachekit.

The second and the third use another GPU than the first, where there is more than one.
"""

import pytest

from tests.gpu.conftest import real_devices
from tests.gpu.runs import PLACE, assert_as_stock, assert_warm, builds, counts, launches
from tests.helpers import TORCH

# On a null GPU, machines with one seed pick the same winners. The readers have other seeds.
WRITER = {"NULLGPU_SEED": "the writer's"}
MODES = {"in-process": {}, "workers": {"TORCHINDUCTOR_COMPILE_THREADS": 2}}
GROUPS = {
    "plain": [
        *("pointwise", "reduction", "matmul", "training", "dynamic shapes", "attention"),
        *("flex_attention", "reduce-overhead", "memory pool"),
    ],
    "tuned": [
        *("max-autotune", "template", "template, no graph cache", "multi_kernel", "user kernel"),
        *("triton.autotune", "padding"),
    ],
    "llama": ["llama inference", "llama training"],
}
WITHOUT_GRAPH_CACHE = {"memory pool", "template, no graph cache", "padding"}


@pytest.fixture
def other_gpu(gpu_machine):
    return lambda **env: gpu_machine(DEVICE=int(real_devices() != 1), **env)


@pytest.mark.parametrize("group", GROUPS)
def test_a_second_machine_builds_and_benchmarks_nothing(gpu_machine, other_gpu, tmp_path, group):
    cases = GROUPS[group]
    stock = None if real_devices() else other_gpu(CACHEKIT_URL="", **WRITER).play("on_gpu", *cases)
    for name, settings in MODES.items() if group != "plain" else [("in-process", {})]:
        settings = {"CACHEKIT_URL": tmp_path / name, **settings}
        start = {"START_WORKERS": int(name == "workers")}
        writer = gpu_machine(**settings, **start, **WRITER).play("on_gpu", *cases)
        assert builds(writer) and writer.warnings == []
        assert group != "tuned" or list(counts(writer, "timings")) == cases
        # What is not built in this process is not looked up in it either.
        assert (writer.count("triton", "misses") < len(builds(writer))) == (name == "workers")

        reader = other_gpu(**settings).play("on_gpu", *cases)
        assert_warm(reader, writer, without=PLACE)
        assert set(counts(reader, "graphs compiled")) == WITHOUT_GRAPH_CACHE.intersection(cases)
        assert set(counts(reader, "triton hits")) >= WITHOUT_GRAPH_CACHE & {*cases} - {"padding"}
        if stock:
            assert all(launches(stock).values())
            assert_as_stock(reader, stock)
            assert reader.report["contexts"] == stock.report["contexts"]


def test_with_traces_a_second_machine_traces_nothing(gpu_machine, other_gpu):
    """From an H100 on, the first attention rewrites a setting that is in later graphs' keys."""
    cases = [
        "reduction",
        "attention",
        "training",
        "multi_kernel",
        "user kernel",
        "scalar on the CPU",
        *("dynamic shapes", "flex_attention", "optimizer"),
        *("reduce-overhead", "reduce-overhead training", "max-autotune", "fixed address"),
    ]
    if TORCH == (2, 12) and not real_devices():
        # That torch prints the weight in a guard, and loops over a count that no kernel wrote.
        cases.remove("optimizer")
    writer = gpu_machine(CACHEKIT_TRACES=1).play("on_gpu", *cases)
    reader = other_gpu(CACHEKIT_TRACES=1).play("on_gpu", *cases)
    assert_warm(reader, writer, without=PLACE)
    assert len(reader.report["contexts"]) <= 1
    assert list(counts(writer, "calls traced")) == cases
    assert counts(reader, "calls traced") == counts(reader, "graphs compiled") == {}
    for name in cases[-4:] if not real_devices() else ():
        assert "replay" in [launch["event"] for launch in launches(reader)[name]], name

    edits = ["flex_attention", "fixed address"]
    edited = gpu_machine(CACHEKIT_TRACES=1, EDITED=1).play("on_gpu", *edits)
    assert list(counts(edited, "calls traced")) == edits


def test_cpp_wrapper(gpu_machine):
    """Where its code names the cubins by their paths, the graph is refused."""
    writer, reader = (gpu_machine().play("on_gpu", "cpp_wrapper") for _ in range(2))
    assert builds(writer) and builds(reader) == [] and counts(reader, "timings") == {}
    assert launches(reader) == launches(writer)
    assert (reader.compiler_runs == []) != bool(writer.count("fx", "skip_reasons").get("refused"))


def test_a_scalar_on_the_cpu_does_not_tie_a_graph_to_that_cpu(gpu_machine):
    writer = gpu_machine().play("on_gpu", "scalar on the CPU")
    reader = gpu_machine(ATEN_CPU_CAPABILITY="default").play("on_gpu", "scalar on the CPU")
    assert_warm(reader, writer)
    assert counts(reader, "graphs compiled") == {}


@pytest.mark.parametrize("kind", ["best_config", "triton_autotune", "triton"])
def test_the_gate_fails_before_a_benchmark_or_a_build(gpu_machine, tmp_path, kind):
    cases = ["pointwise"] if kind == "best_config" else ["triton.autotune"]
    gpu_machine().play("on_gpu", *cases)
    assert (
        gpu_machine(CACHEKIT_REQUIRE_WARM=1).play("on_gpu", *cases).report["cachekit"]["misses"]
        == 0
    )
    for path in tmp_path.glob(f"store/*/cachekit+1+default+{kind}+*"):
        path.unlink()
    run = gpu_machine(CACHEKIT_REQUIRE_WARM=1).run(["on_gpu.py", *cases], check=False)
    assert run.returncode and f"({kind}) missed" in run.stderr and builds(run) == []


def test_the_gate_passes_a_users_kernel_that_is_only_analysed_again(gpu_machine, tmp_path):
    gpu_machine().play("on_gpu", "user kernel")
    for path in tmp_path.glob("store/*/cachekit+1+default+aot+*"):
        path.unlink()
    run = gpu_machine(CACHEKIT_REQUIRE_WARM=1).play("on_gpu", "user kernel")
    assert (run.count("aot", "misses"), run.count("fx", "hits"), builds(run)) == (1, 1, [])


def test_a_reader_needs_no_home(gpu_machine, tmp_path):
    cases = ["triton.autotune", "reduction"]
    writer = gpu_machine().play("on_gpu", *cases)
    (tmp_path / "a file").touch()  # Not even root can make a folder in it.
    homeless = {"HOME": tmp_path / "a file", "TRITON_CACHE_DIR": None}
    for case in cases:
        reader = gpu_machine(**homeless, TORCHINDUCTOR_CACHE_DIR=None).play("on_gpu", case)
        assert reader.compiler_runs == reader.warnings == []
        assert launches(reader)[case] == launches(writer)[case]


def test_device_properties_travel_and_cuda_handles_do_not(gpu_machine):
    first, second = (gpu_machine().play("gpu_objects").report for _ in range(2))
    assert first["copied"] == first["original"]
    assert first["refused"] == ["Stream", "Event", "MemPool"]
    # A rule that holds the properties counts by the model of GPU, unless it asks for the card.
    assert first["by model"] == second["by model"] != first["by card"]
    assert (first["by card"] == second["by card"]) == (first["uuid"] == second["uuid"])
