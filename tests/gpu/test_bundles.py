"""The kernels that travel inside a graph's entry."""

from tests.gpu.runs import assert_warm, counts

# The program's patches run in the compile, and keep notes that differ between the machines.
VOUCHED = {"CACHEKIT_VOUCH_FOR": "__main__"}
PLUGIN = """
import os, threading
from cachekit import hookimpl

@hookimpl
def cachekit_repair(kernel):
    if os.environ.get("VENDOR_FAILS"):
        raise RuntimeError("the vendor's rule failed")
    kernel.vendor_lock = threading.Lock()
    with kernel.lock, kernel.fn._hash_lock:
        kernel.vendor_saw = kernel.filename or "a template"
"""


def with_plugin(machine):
    work = machine.root / "work"
    (work / "vendor.py").write_text(PLUGIN)
    (info := work / "vendor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[cachekit]\nvendor = vendor\n")
    return machine


def test_a_graph_carries_its_own_kernels_and_every_plugin_repairs_them(gpu_machine):
    writer = gpu_machine(**VOUCHED).play("repairing")
    machine = with_plugin(gpu_machine(**VOUCHED))
    reader = machine.play("repairing")
    assert_warm(reader, writer)
    assert counts(reader, "graphs compiled") == counts(reader, "kernel hits") == {}
    assert counts(reader, "multi_kernel hits") == {"multi_kernel": 1}

    # The built-in rules have already restored the locks and the paths.
    seen = dict(reader.report["launched"])
    assert all(saw == "a template" or saw.startswith(str(machine.root)) for saw in seen.values())
    of_multi_kernel, of_max_autotune = reader.report["bundled"]
    assert len(of_multi_kernel) == 2 and len(seen.keys() & of_multi_kernel) == 1
    assert of_max_autotune == sorted(seen.keys() - of_multi_kernel)

    failing = with_plugin(gpu_machine(VENDOR_FAILS=1, **VOUCHED)).play("repairing")
    (warning,) = failing.warnings
    assert "the vendor's rule failed" in warning and failing.compiler_runs == []
    assert counts(failing, "kernel hits") and counts(failing, "timings") == {}
