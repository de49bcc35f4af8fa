import pytest

from cachekit.admin.target import Target
from cachekit.reporting import explanation
from cachekit.reporting.explanation import Difference
from cachekit_plugins.layers.graphs.graph_inputs import failed_guard
from tests.helpers import key_of, load, save

SECRET = "the fleet's own secret"


def test_a_third_machine_names_what_differs(machine, url, cli):
    def run(change, **env):
        return machine(CACHEKIT_URL=url, **env).play("explained", change)

    def causes():
        (latest,) = cli("explain", "--json").json
        assert latest["name"] == "square"
        return latest["causes"]

    run("nothing")
    assert causes() == ["this is its first compile: nothing like it was stored"]
    run("option")
    assert causes() == ["config max_fusion_size: 64 -> 32"]
    assert "  config max_fusion_size: 64 -> 32\n" in cli("explain").out
    old, new = (
        row["key"]
        for row in cli("ls", "--json", "--kind", "aot", "--sort", "age", "--reverse").json
    )
    assert cli("explain", old, new).out == "config max_fusion_size: 64 -> 32\n"
    assert cli("explain", new, "--json").json[0]["nearest"] == old

    run("dtype")
    assert causes() == ["input 0 dtype: float32 -> float64"]
    run("nothing", ATEN_CPU_CAPABILITY="default")
    assert "ATEN_CPU_CAPABILITY: (unset) -> default" in causes()

    # A read-only reader records nothing, and says it itself.
    reader = run("shape", CACHEKIT_MODE="read-only", CACHEKIT_EXPLAIN=1)
    assert reader.warnings == ["cachekit: square: cache miss, input 0 shape: [4, 4] -> [6, 6]"]
    assert len(cli("explain", "--json", "--last", 10).json) == 4
    assert "Variable shapes" not in cli("explain").out
    run("shape")
    assert "Variable shapes" in " ".join(cli("explain").out.split())


def test_a_bad_signature_is_explained(url, server, new_cache, cli):
    cache, unsigned = new_cache(url, secret=SECRET), new_cache(url)
    save(unsigned)
    server.client().copy(str(key_of(unsigned)), str(key_of(cache)))
    assert load(cache) is None and cache.flush()
    assert "the entry has a bad signature: it is not signed" in cli("explain").out


def test_only_the_latest_records_are_kept_and_forged_ones_are_ignored(url, server, cli):
    store = Target.open().store
    for number in range(40):
        record = explanation.MissRecord("no key", f"graph {number}", "", "absent", "")
        explanation.write_record("default", record, None)(store)
    records = list(server.client().scan_iter("*:hint:miss:*"))
    assert len(records) == 32 and cli("explain", "--json").names == ["graph 39"]
    server.client().mset(dict.fromkeys(records, "junk"))
    assert cli("explain", "--json").json == []


def test_of_cpu_features_only_the_changed_ones_are_named():
    assert (
        str(Difference("cpu_flags", "avx2 avx512f fma", "amx avx2 fma"))
        == "cpu_flags: -avx512f +amx"
    )


@pytest.mark.parametrize("joined", ["{} and {}", "({} and {})"])
def test_the_guard_that_failed_is_named(joined):
    def evaluate(guards, hints):
        return eval(guards, {"L": {"t0": hints[0]}})

    text = failed_guard(joined.format("2 <= L['t0']", "L['t0'] <= 4096"), [10_000], evaluate)
    assert "t0 <= 4096" in text and text.endswith("fails for t0 = 10000")
    assert ("2 <= t0" in text) == joined.startswith("(")
