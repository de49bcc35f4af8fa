import msgpack

from cachekit.format.payload import zstd
from tests.helpers import assert_warm, graph_counts


def test_standalone_artifacts_can_be_saved_and_loaded_after_a_hit(machine, tmp_path):
    machine(MY_TORCH_TOKEN="hunter2", TORCH_TRACE=tmp_path / "trace").play("serving", "standalone")
    entries = [path.read_bytes() for path in tmp_path.glob("store/*/*+default+aot+*")]
    payloads = [zstd.decompress(msgpack.unpackb(entry)["payload"]) for entry in entries]
    assert any(b"async_compile" in payload for payload in payloads)  # With its graph embedded.
    assert not any(b"hunter2" in payload for payload in payloads)

    run = machine().play("serving", "standalone")
    assert run.compiler_runs == [] and run.warnings == []
    assert [run.report[form] for form in ("binary", "unpacked", "aot")] == [[2, 0], [2, 0], [1, 0]]


def test_skipped_guards_neither_read_nor_write_and_a_repeated_block_hits_at_every_size(machine):
    first, second = (machine().play("serving", "guards").report for _ in range(2))
    assert first["faked"] == first["skipped"] == second["faked"] == second["skipped"] == [0, 0]
    assert (first["ordinary"], second["ordinary"]) == ([0, 2], [2, 0])
    assert second["reasons"] == {"guards_skipped": 4}
    assert (first["block misses"], second["block misses"], second["block"]) == (3, 0, [6, 0])


def test_cpp_wrapper_hits_on_an_empty_machine(machine):
    assert machine().play("special_graphs", "cpp_wrapper").compiler_runs
    assert_warm(machine().play("special_graphs", "cpp_wrapper"))


def test_a_function_of_a_jagged_tensor_hits_on_an_empty_machine(machine):
    assert machine().play("special_graphs", "jagged").compiler_runs
    run = machine().play("special_graphs", "jagged")
    assert run.compiler_runs == [] and run.warnings == []
    assert (run.count("fx", "hits"), run.count("fx", "misses")) == (1, 0)
    # torch itself makes no AOTAutograd entry for a ragged size.
    assert run.count("aot", "hits") or run.count("aot", "bypass_reasons") == {"uncacheable": 1}


def test_threads_with_different_state_each_get_their_own_entry(machine):
    first = machine().play("thread_state", "at-once")
    assert first.count("aot", "uploads") == 4 and first.count("aot", "hits") == 0
    for order in ("in-turn", "at-once"):
        run = machine().play("thread_state", order)
        assert_warm(run)
        assert graph_counts(run)[0] == 4 and run.report["served"] == 100
