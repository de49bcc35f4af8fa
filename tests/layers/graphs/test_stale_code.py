from tests.helpers import assert_warm, latest_causes
from tests.layers.graphs.key_programs import PROGRAMS
from tests.write_and_read import before_and_after, served_by


def test_an_edited_backward_is_not_served_stale_and_an_unchanged_one_hits(machine, tmp_path):
    assert machine().play("edited_op", 5).report["gradient"] == 5
    assert machine().play("edited_op", 2).report["gradient"] == 2
    (cause,) = latest_causes(tmp_path / "store")
    assert cause.endswith("op demo.scale.default differs")
    unchanged = machine().play("edited_op", 2)
    assert unchanged.report["gradient"] == 2
    assert_warm(unchanged)


def test_each_program_hits_until_it_is_changed(machine):
    results = before_and_after(machine, PROGRAMS, CACHEKIT_TRACES=0)
    assert [name for name, (old, _) in results.items() if served_by(old) != "aot"] == []
    assert [name for name, (_, new) in results.items() if new["aot"]["hits"]] == []


def test_an_op_whose_kernel_was_registered_unseen_is_never_cached(machine):
    program = (
        "import cachekit, probe, torch\n"
        "library = torch.library.Library('demo', 'DEF')\n"
        "library.define('square(Tensor x) -> Tensor')\n"
        "library.impl('square', lambda x: x @ x)\n"
        "cachekit.enable()\n"
        "torch.compile(lambda x: torch.ops.demo.square(x))(torch.eye(2))\n"
        "probe.report()"
    )
    run = machine(CACHEKIT_URL="").run(["-c", program])
    (warning,) = run.warnings
    assert "demo::square was registered before cachekit" in warning
    assert run.count("aot", "miss_reasons") == {"no_key_facts": 1}
    assert run.count("aot", "uploads") == 0
