"""torch keeps its own build of each kernel, and would take that for a new one."""

from tests.helpers import evict


def test_a_revoked_binary_is_built_again_although_torchs_folder_has_it(machine, tmp_path):
    def builds(run):
        return [command for command in run.compiler_runs if ".main." in command]

    builder = machine()
    first = builder.play("pointwise")
    evict(tmp_path / "store", "--kind", "cpp")
    second, third = (builder.play("pointwise") for _ in range(2))
    assert len(builds(second)) == len(builds(first)) > 0 and third.compiler_runs == []
