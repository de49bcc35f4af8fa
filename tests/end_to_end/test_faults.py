"""Each group of faults, through a real `torch.compile` in a new process."""

import pickle

import msgpack
import pytest

from cachekit.format import entry
from scripts import store_faults
from scripts.faulty_link import FaultyLink
from tests.helpers import assert_warm, by_kind, graph_counts, load

SECRET = "the fleet's own secret"


@pytest.mark.parametrize("fault", ["silent", "wrong password", "out of memory"])
def test_the_job_ends_right_with_one_warning(machine, server, fault):
    with store_faults.broken(fault, server) as url:
        run = machine(CACHEKIT_URL=url).play("matmul")
    assert len(run.warnings) == 1 and store_faults.PASSWORD not in run.stderr


def test_workers_do_not_wait_again_for_a_store_that_their_parent_gave_up_on(
    machine, server, triton
):
    with FaultyLink(server.port, "silent") as link:
        program = (
            "from cachekit.storage import breaker\n"
            "breaker.FIRST_RETRY_SECONDS = 1000\n"
            "import activation"
        )
        new = machine(CACHEKIT_URL=link.url, TORCHINDUCTOR_COMPILE_THREADS=2)
        run = new.run(["-c", program, "variables", ""])
        assert link.connections == 1
    assert run.report["in_worker"]["compiled"] and len(run.warnings) == 1


def test_strict_mode_fails_the_job(machine, server):
    server.kill()
    run = machine(CACHEKIT_URL=server.url, CACHEKIT_STRICT="yes").play("matmul", check=False)
    assert run.returncode != 0 and "CachekitError: cannot use redis://" in run.stderr


def test_what_was_built_while_the_store_was_down_is_uploaded_by_the_next_run(machine, server):
    builder = machine(CACHEKIT_URL=server.url)
    server.kill()
    assert builder.play("pointwise").compiler_runs
    server.start()
    assert by_kind(builder.play("pointwise"), "uploads") == [1, 1, 1]

    reader = machine(CACHEKIT_URL=server.url)
    assert_warm(reader.play("pointwise"))
    server.kill()
    restarted = reader.play("pointwise")
    assert restarted.compiler_runs == [] and graph_counts(restarted) == (1, 1, 0)


def rewrite(store, kind, edit, secret=None):
    """Replace the files of an entry, under a valid checksum."""
    (path,) = store.glob(f"*/*+default+{kind}+*")
    header = msgpack.unpackb(path.read_bytes())["header"]
    files = entry.decode(path.read_bytes(), header["key"], None, 10**8).files
    path.write_bytes(entry.encode(header, {**files, **edit(files)}, secret, 10**8))


def test_damaged_entries_are_misses_and_the_compile_repairs_them(machine, fill_store, tmp_path):
    store = tmp_path / "store"
    fill_store("pointwise")
    (graph,) = store.glob("*/*+default+fx+*")
    graph.write_bytes(graph.read_bytes()[:-20] + b"x" * 20)
    rewrite(store, "cpp", lambda _: {"kernel.so": b"\x7fELF, and nothing else"})

    run = machine().play("pointwise")
    assert run.count("aot", "miss_reasons") == {"incomplete": 1}
    assert set(run.count("fx", "miss_reasons")) == {"damaged"}
    assert run.count("cpp", "miss_reasons") == {"unloadable": 1}
    assert len(run.warnings) == 1
    assert_warm(machine().play("pointwise"))


def test_a_signed_job_takes_nothing_that_an_unsigned_job_fetched_to_its_disk(
    machine, fill_store, tmp_path
):
    fill_store("pointwise")

    def poison(files):
        graph = pickle.loads(files["graph.pickle"])
        graph.source_code += "\nprint('poisoned', file=__import__('sys').stderr)\n"
        return {"graph.pickle": pickle.dumps(graph)}

    rewrite(tmp_path / "store", "fx", poison)
    shared_disk = machine()
    assert "poisoned" in shared_disk.play("pointwise").stderr

    signed = shared_disk.play("pointwise", CACHEKIT_SECRET=SECRET)
    assert "poisoned" not in signed.stderr and signed.report["cachekit"]["hits"] == 0
    assert any(" -o " in run for run in signed.compiler_runs)
    (tmp_path / "secret").write_text(f"{SECRET}\n")
    assert_warm(machine(CACHEKIT_SECRET_FILE=tmp_path / "secret").play("pointwise"))


def test_nor_a_triton_kernel(machine, fill_store, triton):
    fill_store("hand_written", "90")
    shared_disk = machine()
    runs = [
        shared_disk.play("hand_written", "90", CACHEKIT_SECRET=secret)
        for secret in ("", SECRET, SECRET)
    ]
    assert [run.report["90"]["compiled"] for run in runs] == [False, True, False]


def test_a_bad_secret_does_not_hand_the_job_to_torchs_unsigned_cache(machine, server):
    switches = {"TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": 1, "TORCHINDUCTOR_REDIS_URL": server.url}
    run = machine(CACHEKIT_URL="", CACHEKIT_SECRET="short", **switches).play("matmul")
    (warning,) = run.messages
    assert "CACHEKIT_SECRET" in warning and server.client().dbsize() == 0


def test_settings_from_an_env_file(machine, server):
    machine(CACHEKIT_URL=server.url, CACHEKIT_SECRET=SECRET).play("matmul")
    typed = machine(
        CACHEKIT_URL=f' "127.0.0.1:{server.port}"\r\n',
        CACHEKIT_SECRET=f"{SECRET}\n",
        CACHEKIT_MODE="Read_Only",
        CACHEKIT_STRICT="ON",
    )
    assert_warm(typed.play("matmul"))


def test_children_that_leave_abruptly_lose_no_upload(machine, server, new_cache):
    machine(CACHEKIT_URL="").play("children", "children", server.url)
    reader = new_cache(server.url)
    names = ["parent", "fork", "multiprocessing", "spawn", "parent again"]
    assert [load(reader, name) for name in names] == [{"by": name.encode()} for name in names]


def test_a_compile_in_a_forked_child_is_uploaded(machine):
    program = (
        "import matmul, multiprocessing\n"
        "child = multiprocessing.get_context('fork').Process(target=matmul.step)\n"
        "child.start(); child.join()"
    )
    machine().run(["-c", program])
    assert_warm(machine().play("matmul"))


def test_ctrl_c_ends_the_wait_at_exit(machine, server):
    with FaultyLink(server.port, "silent") as link:
        patient = machine(CACHEKIT_TIMEOUT="1d", CACHEKIT_FLUSH_TIMEOUT="1d")
        run = patient.finish(patient.start(["children.py", "interrupt", link.url]), timeout=120)
    (warning,) = run.warnings
    assert "not finished" in warning and "Traceback" not in run.stderr
