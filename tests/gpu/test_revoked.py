"""After a revocation, nothing in the folders of torch and Triton stands in for an entry."""

from tests.gpu.runs import assert_warm, builds, counts
from tests.helpers import evict

CASES = ["max-autotune", "template", "multi_kernel", "triton.autotune", "padded graph"]


def test_a_builder_builds_and_times_everything_again_and_only_once(gpu_machine, tmp_path):
    builder = gpu_machine()
    first = builder.play("on_gpu", *CASES)
    evict(tmp_path / "store", "--all")
    second, third = (builder.play("on_gpu", *CASES) for _ in range(2))

    assert len(second.compiler_runs) == len(first.compiler_runs) and builds(second)
    assert list(counts(first, "timings")) == CASES
    for work in ("timings", "graphs compiled"):
        assert counts(second, work) == counts(first, work)
    assert_warm(third, second)


def test_a_fetched_graph_replaces_the_revoked_binaries_of_this_disk(gpu_machine, tmp_path):
    def binaries():
        return list(builder.root.rglob("*.cubin"))

    builder = gpu_machine()
    builder.play("on_gpu", "pointwise")
    for binary in binaries():
        binary.write_bytes(b"wrong")
    evict(tmp_path / "store", "--all")
    mender = gpu_machine().play("on_gpu", "pointwise")

    assert_warm(builder.play("on_gpu", "pointwise"), mender)
    assert any(binary.read_bytes() != b"wrong" for binary in binaries())
