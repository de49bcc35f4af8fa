"""The real vLLM on a null GPU. `make test-vllm` installs it, and runs these."""

import importlib.util
import json
import os
import shutil

import pytest

from tests.gpu.runs import builds

# A user's plugin, which replaces a part of the model.
PLUGIN = """
from vllm import ModelRegistry
from vllm.model_executor.models import llama

# From 0.35 on, the Transformers backend would serve it.
ModelRegistry.register_model("LlamaForCausalLM", f"{llama.__name__}:LlamaForCausalLM")
SHIFT = 1

class Shifted(llama.LlamaMLP):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = float(__import__("os").environ.get("GAIN", 2))

    def forward(self, x):
        return super().forward(x) * self.gain + SHIFT

llama.LlamaMLP = Shifted
"""
# The constant functions of transformers are taken on trust, and this one poses as one of them.
UNSEEN = """
exec("def shift(): return int(open('shift').read())", scope := {"__name__": "transformers.unseen"})
shift = __import__("torch").compiler.assume_constant_result(scope["shift"])
"""
# Each replica wins the lease of one rank. The collective stands where the all-reduce fusion has it.
SPLIT_LEASES = """
import os, pathlib, time, cachekit
from vllm.compilation import backends, decorators
from vllm.distributed import parallel_state
from vllm.platforms import cuda

meeting = pathlib.Path(os.environ["MEETING"])
cuda.CudaPlatformBase.dist_backend = "gloo"
try_load = decorators._try_load_aot_compiled_fn

def in_turn(*args):
    rank = parallel_state.get_tp_group().rank_in_group
    while rank != int(os.environ["WINS"]) and not (meeting / f"held {rank}").exists():
        time.sleep(0.1)
    return try_load(*args)

def with_a_collective(self):
    group = parallel_state.get_tp_group()
    (meeting / f"held {group.rank_in_group}").touch()
    parallel_state._node_count(group.cpu_group)
    cachekit.flush()
    group.barrier()
    os._exit(0)  # The null GPU cannot run what two ranks have compiled.

decorators._try_load_aot_compiled_fn = in_turn
backends.VllmBackend.configure_post_pass = with_a_collective
"""


@pytest.fixture(scope="module")
def replica(plain_replica):
    return lambda store, source=PLUGIN, devices="90", **env: plain_replica(
        store, source, devices, **env
    )


JOB = ["vllm_job.py", "3"]


@pytest.fixture(scope="module")
def first_start(replica, tmp_path_factory):
    """Two replicas that start together on an empty store."""
    store = tmp_path_factory.mktemp("store")
    machines = [replica(store) for _ in range(2)]
    started = [machine.start(JOB) for machine in machines]
    runs = [machine.finish(it) for machine, it in zip(machines, started, strict=True)]
    return store, sorted(runs, key=lambda run: -run.report["calls_traced"])


def test_replicas_that_start_together_compile_once(first_start):
    _, (writer, waiter) = first_start
    assert writer.report["calls_traced"] > 100 and writer.count("vllm", "uploads") == 1
    # Of its four pieces, the two inner ones are alike.
    assert writer.count("aot", "bypasses") + writer.count("aot", "misses") == 3
    assert waiter.report["calls_traced"] == 0 and waiter.count("vllm", "hits") == 1


@pytest.mark.parametrize("flags", [[], ["--child"]], ids=["in-process", "child process"])
def test_an_empty_machine_traces_and_builds_nothing(replica, first_start, flags):
    store, (writer, _) = first_start
    reader = replica(store, CACHEKIT_REQUIRE_WARM="1").run([*JOB, *flags])
    assert reader.compiler_runs == reader.warnings == [] and builds(writer)
    assert reader.report["calls_traced"] == reader.report["cachekit"]["misses"] == 0
    assert reader.count("vllm_info", "hits") == 1
    assert reader.report["launches"] == writer.report["launches"] != []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"source": PLUGIN + "# A comment."}, "the source of plugin has changed"),
        ({"source": PLUGIN.replace("+ SHIFT", "- SHIFT")}, "the source of plugin has changed"),
        ({"GAIN": "3"}, "plugin.Shifted.gain"),
        ({"devices": "80"}, "gpu: "),
        ({"CACHEKIT_SECRET": "the secret of another fleet"}, "signer"),
        ({"module": "import plugin; plugin.SHIFT = 2"}, "a global of plugin"),
    ],
    ids=["source", "code", "field", "GPU", "secret", "global"],
)
def test_a_change_misses(replica, first_start, tmp_path, change, cause):
    module = change.pop("module", "import plugin")
    # With this layer alone, the gate is not tripped by a kernel before the model is asked for.
    only_vllm = {"CACHEKIT_DISABLE_LAYERS": "triton,tuning", "CACHEKIT_REQUIRE_WARM": "1"}
    only_vllm["CACHEKIT_TOLERATE"] = "no_layer"
    machine = replica(shutil.copytree(first_start[0], tmp_path / "store"), **only_vllm, **change)
    (machine.root / "work" / "change.py").write_text(module)
    run = machine.run(JOB, check=False, PLUGIN="change")
    last = [line for line in run.stderr.splitlines() if "NotWarm: " in line][-1]
    assert "LlamaModel (vllm)" in last and cause in last


def test_its_own_file_does_not_overrule_a_miss(replica, first_start, tmp_path):
    machine = replica(shutil.copytree(first_start[0], tmp_path / "store"))
    changed, again, changed_back = (machine.run(JOB, GAIN=gain) for gain in "443")
    assert [bool(run.report["calls_traced"]) for run in (changed, again, changed_back)] == [
        True,
        False,
        True,
    ]


def test_the_audit_withdraws_a_model_that_differs(replica, tmp_path):
    source = PLUGIN.replace("+ SHIFT", "+ shift()") + UNSEEN

    def run(shift, **env):
        machine = replica(tmp_path / "store", source, **env)
        (machine.root / "work" / "shift").write_text(shift)
        return machine.run(JOB)

    run("1")
    same, differing = run("1", CACHEKIT_AUDIT="1"), run("2", CACHEKIT_AUDIT="1")
    assert same.count("vllm", "bypass_reasons") == {"audited": 1} and same.warnings == []
    assert any("audit: the stored vllm entry" in warning for warning in differing.warnings)
    assert run("2").report["calls_traced"]


def test_replicas_that_split_their_ranks_leases_do_not_wait_for_each_other(replica, tmp_path):
    settings = {
        "MEETING": str(tmp_path),
        "CACHEKIT_REPORT": str(tmp_path / "{pid}.json"),
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    }
    replicas = [
        replica(tmp_path / "store", SPLIT_LEASES, "90,90", WINS=n, **settings) for n in "01"
    ]
    started = [machine.start([*JOB, "--ranks", "2"]) for machine in replicas]
    for machine, job in zip(replicas, started, strict=True):
        machine.finish(job, check=False, timeout=450)
    records = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    ranks = [record for record in records if "vllm" in record["kinds"]]
    assert (
        len(
            {
                miss["key"]
                for it in ranks
                for miss in it["costliest_misses"]
                if miss["kind"] == "vllm"
            }
        )
        == 2
    )
    assert len(ranks) == 4 and all(record["seconds"]["waiting"] < 30 for record in ranks)


def test_a_release_counts_by_the_source_that_the_layer_relies_on(replica, tmp_path):
    copy = tmp_path / "site" / "vllm"
    shutil.copytree(
        importlib.util.find_spec("vllm").submodule_search_locations[0],
        copy,
        copy_function=os.symlink,
    )
    program = (
        "import vllm, probe; vllm.__version__ = '0.99.0'\n"
        "import vllm.model_executor.models.registry, vllm.compilation.decorators; probe.report()"
    )

    def run():
        return replica(tmp_path / "store", PYTHONPATH=str(copy.parent)).run(["-c", program])

    assert run().warnings == []
    source = (path := copy / "compilation" / "decorators.py").read_text()
    path.unlink()
    path.write_text(source.replace('cache_dir, "model")', 'cache_dir, "another")'))
    (warning,) = (changed := run()).warnings
    assert "0.99.0 has changed compilation/decorators.py:_support_torch_compile" in warning
    assert list(changed.report["cachekit"]["layers_off"]) == ["vllm"]
