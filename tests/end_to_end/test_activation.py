import importlib.util

import msgpack
import pytest

from cachekit.format.payload import zstd
from tests.helpers import assert_warm

PASSWORD = "hunter2-s3cret"
SWITCHES = {
    f"TORCHINDUCTOR_{cache}_REMOTE_CACHE": "1" for cache in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")
}


def test_each_way_of_turning_it_on_reaches_the_workers_and_shares_one_store(machine, start_redis):
    server = start_redis("--requirepass", PASSWORD)
    url = f"redis://:{PASSWORD}@127.0.0.1:{server.port}"

    def run(way, **env):
        new = machine(
            forked=False, **{"CACHEKIT_URL": "", "TORCHINDUCTOR_COMPILE_THREADS": 2, **env}
        )
        return new, new.play("activation", way, url, TORCH_TRACE=str(new.root / "trace"))

    writer, first = run("variables", **SWITCHES, TORCHINDUCTOR_REDIS_URL=url)
    has_triton = bool(importlib.util.find_spec("triton"))
    assert not has_triton or first.report["in_worker"]["compiled"]
    for way, env in [
        ("variables", {"CACHEKIT_URL": url}),
        ("config", {"TORCHINDUCTOR_REDIS_URL": url}),
        ("enable-before", {}),
        ("enable-after", {}),
    ]:
        _, later = run(way, **env)
        assert_warm(later)
        assert not has_triton or not later.report["in_worker"]["compiled"], way
        assert len(later.messages) == 1, way

    client = server.client(password=PASSWORD)
    keys = list(client.scan_iter())
    assert all(key.startswith(b"cachekit:") for key in keys)
    entries = [client.get(key) for key in keys if b":hint:" not in key]
    written = [*entries, *(zstd.decompress(msgpack.unpackb(e)["payload"]) for e in entries)]
    traces = [path.read_bytes() for path in writer.root.glob("trace/*")]
    assert any(b"TORCHINDUCTOR_REDIS_URL" in trace for trace in traces)
    assert not any(PASSWORD.encode() in data for data in [*written, *traces, first.stderr.encode()])


def test_host_and_port_variables(machine, server):
    address = {"TORCHINDUCTOR_REDIS_HOST": "127.0.0.1", "TORCHINDUCTOR_REDIS_PORT": server.port}
    machine(CACHEKIT_URL="", TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE=1, **address).play("matmul")
    assert_warm(machine(CACHEKIT_URL=server.url).play("matmul"))


@pytest.mark.parametrize("disabled", [False, True], ids=["unconfigured", "disabled"])
def test_when_it_is_off_nothing_is_loaded_or_patched(machine, disabled):
    env = {"CACHEKIT_DISABLE": 1, **SWITCHES} if disabled else {"CACHEKIT_URL": ""}
    run = machine(**env).play("unconfigured")
    assert run.report["dependencies"] == run.report["patched"] == run.report["import_hooks"] == []
    assert disabled or run.report["ours"] == ["cachekit", "cachekit.autoload"]
    assert run.messages == []


def test_importing_torch_alone_loads_no_plugin(machine):
    program = "import sys, torch, probe; probe.report(modules=list(sys.modules))"
    modules = set(machine().run(["-c", program]).report["modules"])
    assert "cachekit.runtime" in modules
    assert modules & {"cachekit_plugins", "pluggy", "msgpack", "redis"} == set()


def test_a_bad_variable_never_fails_the_import(machine):
    run = machine(CACHEKIT_TTL="soon", CACHEKIT_MODE="yes").run(
        ["-W", "error", "-c", "import torch"]
    )
    (warning,) = run.warnings
    assert "CACHEKIT_MODE" in warning and "The cache is off" in warning


def test_a_host_that_cannot_be_fingerprinted_is_left_alone(machine, tmp_path):
    program = (
        "from cachekit_plugins.fingerprints import host\n"
        "host.CPU_INFO = '/no/such/file'\n"
        "import matmul, probe\n"
        "matmul.step()\n"
        "probe.report()"
    )
    run = machine().run(["-c", program])
    (warning,) = run.messages
    assert "cannot tell this CPU's instruction sets" in warning
    assert not run.report["cachekit"]["enabled"] and not (tmp_path / "store").exists()


def test_on_a_torch_whose_seam_has_moved_the_job_goes_on_without_the_graph_layers(machine):
    program = (
        "import torch._inductor.compile_fx, cachekit, matmul, probe\n"
        "from torch._inductor.codecache import FxGraphHashDetails as Details\n"
        "old = Details.__init__\n"
        "Details.__init__ = lambda self, module, *rest: old(self, module, *rest)\n"
        "cachekit.enable()\n"
        "matmul.step()\n"
        "probe.report()"
    )
    run = machine(CACHEKIT_URL="").run(["-c", program])
    (warning,) = run.messages
    assert "turned off graph_keys, graphs" in warning
    off = run.report["cachekit"]["layers_off"]
    assert {"graph_keys", "graphs", "traces", "gc_tuning"} <= set(off)
    assert not {"cpp", "triton_files"} & set(off)
