"""The speed-up `vllm_start` frees all that stock vLLM frees."""

import pytest

# A reference cycle is alive when the worker starts, and is dropped while its model is loaded.
PLUGIN = """
import gc, os, weakref
import __main__ as job, probe, vllm
from vllm.v1.worker.gpu_worker import Worker

class Cycle:
    def __init__(self):
        self.itself = self

held = [Cycle()]
cycle, load_model, stock_llm, seen = weakref.ref(held[0]), Worker.load_model, vllm.LLM, {}

def drop_and_load(self):
    held.clear()
    seen["frozen"] = gc.get_freeze_count()
    if os.environ["FAILS"]:
        raise MemoryError
    load_model(self)

def start(*args, **kwargs):
    try:
        stock_llm(*args, **kwargs)
    except MemoryError:
        gc.collect()
    probe.report(is_freed=cycle() is None, **seen)
    raise SystemExit

Worker.load_model, vllm.LLM = drop_and_load, start
"""


@pytest.mark.parametrize("fails", ["", "1"], ids=["start succeeds", "start fails"])
def test_a_cycle_that_was_frozen_is_freed_as_in_stock(plain_replica, first_store, fails):
    ours, stock = (
        plain_replica(first_store, PLUGIN, FAILS=fails, CACHEKIT_DISABLE_LAYERS=off)
        .run(["vllm_job.py", "1", "--eager"])
        .report
        for off in ("", "vllm_start")
    )
    assert ours["frozen"] > 100_000
    assert ours["is_freed"] == stock["is_freed"] and (fails or ours["is_freed"])


@pytest.fixture(scope="module")
def first_store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")
