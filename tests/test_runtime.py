"""Turning the cache on and off, and what children inherit."""

import gc
import os
import weakref

import pytest

import cachekit
from cachekit import Stage
from cachekit.config import settings
from scripts.redis_server import free_port
from tests.helpers import key_of, load

SECRET = "the secret in the file"


def test_a_secret_from_a_file_stays_out_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CACHEKIT_SECRET", "an older secret of this shell")
    (tmp_path / "secret").write_text(SECRET)
    assert cachekit.enable(tmp_path / "store", secret_file="secret")

    monkeypatch.chdir("/")
    assert not any(SECRET in value for value in os.environ.values())
    assert settings.load(os.environ).secret == SECRET.encode()  # As a child process reads it.

    (tmp_path / "secret").unlink()
    blob = cachekit.dumps("signed")
    cachekit.disable()
    with pytest.raises(cachekit.EntryError, match="not signed with this secret"):
        cachekit.loads(blob)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_flush_in_a_child_reports_a_failed_upload_once(machine, method):
    run = machine(CACHEKIT_URL="").run(["failed_upload.py", method, f"127.0.0.1:{free_port()}"])
    assert run.report["flushes"] == [False, True]


def test_a_child_that_unwinds_leaves_its_parents_lease_alone(machine, server):
    run = machine(CACHEKIT_URL="").run(["unwinding.py", server.url])
    assert run.report["held"] == {"after the child": True, "after the parent": False}


@pytest.mark.parametrize("fault", ["down", "full"])
def test_a_fault_of_the_store_keeps_nothing_of_the_job_alive(server, new_cache, fault):
    class Model:
        pass

    def compile_step(model):
        with cache.leases.scope():
            load(cache)
            cache.leases.try_acquire(key_of(cache), stage=Stage.COMPILING)
        return weakref.ref(model)

    cache = new_cache(server.url)
    server.kill() if fault == "down" else server.client().config_set("maxmemory", 1)
    models = [compile_step(Model()) for _ in range(3)]
    gc.collect()
    assert [model() for model in models] == [None] * 3
    assert cache.session.reporter.counters.snapshot()["faults"]
