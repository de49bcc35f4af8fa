import pytest

from tests.helpers import TORCH, assert_warm

torch = pytest.importorskip("torch")


def test_a_hit_leaves_the_compiler_unimported_until_something_needs_it(machine):
    def after(*names):
        run = machine(forked=False, CACHEKIT_TRACES=1).play("deferring", *names)
        assert run.report["cachekit"]["layers_off"] == {} and run.warnings == []
        return run, run.report["after"]

    writer, written = after("plain", "special")
    everything = written["plain"][0]
    assert len(everything) == 3 and writer.count("trace", "misses") == 2

    reader, found = after("plain", "disable")
    assert_warm(reader)
    needed = ["torch._inductor.ir", "torch._functorch.partitioners"] * (TORCH >= (2, 15))
    assert found == {"plain": [needed, 0], "disable": [everything, 0]}
    assert not reader.report["has_our_getattr"]

    _, found = after("special", "new")
    assert found["special"][1] == 0 and found["new"] == [everything, 2]


@pytest.mark.compiles
def test_the_kernels_that_we_name_are_those_that_inductor_registers():
    import torch._inductor.lowering
    from torch._inductor.select_algorithm import extern_kernels

    from cachekit_plugins.traces.deferred_imports import PLAIN_EXTERN_KERNELS

    for name in PLAIN_EXTERN_KERNELS:
        assert getattr(extern_kernels, name) is getattr(torch, name)


@pytest.mark.parametrize(
    ("line", "is_enough"),
    [
        ("extern_kernels.mm(a, b, out=c)", True),
        ("extern_kernels.bias_addmm(a, b, c)", False),
        ("buf0 = torch.ops.aten.sin.default(a)", True),
        ("buf0 = torch.ops.prims.not_defined_yet.default(a)", False),
        ("# %a = torch.ops.prims.not_defined_yet.default(b)", True),
    ],
)
def test_code_that_names_something_missing_gets_the_compiler(line, is_enough):
    from cachekit_plugins.traces.deferred_imports import needs_no_compiler

    assert needs_no_compiler(f"def call(args):\n    {line}\n") is is_enough
