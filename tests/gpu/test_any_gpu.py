"""A builder on one GPU warms a reader on another, which then does what stock torch does there.

`GPU_PAIRS=5` tries more pairs of indices, each with other generated programs.
"""

import json
import os
import random

import pytest

from tests.gpu.runs import builds, counts, launches

DEVICES = ",".join(["90"] * 8)
STEPS = (
    "x = (x @ x).relu()",
    "x = x + torch.arange(32, device=x.device)",
    "x = x * torch.tensor([1.0, 2.0] * 16, device=x.device)",
    "x = x + WEIGHT.to(DEVICE)",
    "x = F.dropout(x, 0.5)",
    "x = x + torch.eye(32).to(x.device)",
    "x = x + torch.randperm(32, device=DEVICE)",
    "x = checkpoint(lambda t: t.sin().cos(), x, use_reentrant=False)",
    "where = x.device; torch._dynamo.graph_break(); x = x * torch.ones(32, device=where)",
)
MODES = ("", "OPTIONS = {'mode': 'reduce-overhead'}", "OPTIONS = {'dynamic': True}")
MOVE = {
    "training in a CUDA graph": """
TRAINS, OPTIONS = True, {'mode': 'reduce-overhead'}
f = lambda x: checkpoint(lambda t: F.dropout(t @ t, 0.5).exp(), x, use_reentrant=False)""",
    "a device is compared and returned": """
ON_A_STREAM = True
f = lambda x: (x + (x.device == DEVICE and x.device.type == 'cuda'), x.device)""",
    "kernels are combined and tuned as it compiles": """
OPTIONS = {'options': dict.fromkeys(
    ['combo_kernels', 'benchmark_combo_kernel', 'triton.autotune_at_compile_time'], True)}
f = lambda x: (x + 1, torch.arange(7, device=x.device))""",
    "a copy to the CPU": "f = lambda x: (x + 1).to('cpu', non_blocking=True)",
    "no input is on it": "f = lambda x: torch.ones(32, device='cuda') + 1",
    "the default device": "torch.set_default_device(DEVICE)\nf = lambda x: x + torch.ones(32)",
    "an op passes a device on": """
TRAINS, f = True, lambda x: op(x) * 2
op = with_backward('passes', lambda _, g: g + torch.ones(32, device=g.device))""",
}
# The graph of each is the reader's own, so only its trace has to miss.
ASK = {
    "index": "f = lambda x: (x + 1, x.device.index)",
    "getattr": "f = lambda x: (x + 1, getattr(x.device, 'index'))",
    "get_device": "f = lambda x: (x + 1, x.get_device())",
    "current_device": "f = lambda x: (x + 1, torch.cuda.current_device())",
    "text": "f = lambda x: (x + 1, f'{[x.device]}')",
    "a field": "f = lambda x: (x + 1, '{0.index}'.format(x.device))",
    "a made device": "f = lambda x: (x + 1, x.device == torch.device('cuda', WRITER))",
    "a held device": "HELD = torch.device(WRITER)\nf = lambda x: (x + 1, x.device == HELD)",
    "a stream": "f = lambda x: (x + 1, torch.cuda.current_stream().device_index)",
    "its bus": "f = lambda x: (x + 1, torch.cuda.get_device_properties().pci_bus_id)",
    "a key": "KNOWN = {torch.device(WRITER): 2}\nf = lambda x: (x + 1, KNOWN.get(x.device))",
}
NAME = {
    "a rule asks": """
TRAINS, f = True, lambda x: op(x) * 2
op = with_backward('asks', lambda _, g: g * (g.device.index + 2))""",
    "a text looks like an index": """
@torch.library.custom_op('any_gpu::labelled', mutates_args=())
def op(x: torch.Tensor, label: str) -> torch.Tensor: return x + len(label.strip('WRITER)'))
op.register_fake(lambda x, label: torch.empty_like(x))
f = lambda x: op(x, 'set_device(WRITER)') + 1""",
    # These open the writer's GPU, and so come last.
    "by text": "f = lambda x: (x + 1, torch.zeros(32, device='cuda:WRITER'))",
    "by number": "f = lambda x: (x + 1, torch.zeros(32, device=WRITER))",
    "by an untraced call": """
send = torch._dynamo.allow_in_graph(lambda x, rank: x.to(rank))
f = lambda x: send(x + 1, WRITER) * 2""",
    "by method": "f = lambda x: x.cuda(WRITER) + 1",
}


def generated(draw):
    lines = "\n    ".join(draw.sample(STEPS, 3))
    return (
        f"{draw.choice(MODES)}\nTRAINS = {draw.random() < 0.5}\n"
        f"WEIGHT = torch.ones(32).to(DEVICE)\ndef f(x):\n    x = x * 3\n    {lines}\n    return x"
    )


@pytest.fixture
def run_on_gpu(null_machine):
    def one(programs, index, **env):
        # Machines with one seed pick the same winners.
        new = null_machine(devices=DEVICES, DEVICE=str(index), NULLGPU_SEED="all", **env)
        (new.root / "work" / "programs.json").write_text(json.dumps(programs))
        return new.play("on_any_gpu")

    return one


def assert_as_stock(reader, stock):
    """A cubin holds the path of its source, so only its instructions can be the same."""
    expected = launches(stock, without=["cubin"])
    for name, case in reader.report["cases"].items():
        assert launches(reader, without=["cubin"])[name] == expected[name], name
        assert case["contexts"] == stock.report["cases"][name]["contexts"], name
    assert reader.warnings == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPU_PAIRS", 1))))
def test_a_reader_on_another_index_equals_stock_torch_there(run_on_gpu, seed):
    draw = random.Random(seed)
    first, second = draw.sample(range(8), 2) if seed else (0, 5)
    movable = {f"generated {n}": generated(draw) for n in range(2)} | MOVE
    programs = {
        name: it.replace("WRITER", str(first)) for name, it in (movable | ASK | NAME).items()
    }
    run_on_gpu(programs, first, CACHEKIT_TRACES=1)
    stock = run_on_gpu(programs, second, CACHEKIT_URL="")
    assert stock.report["cases"]["a key"]["contexts"] == [str(second)]

    reader = run_on_gpu(programs, second, CACHEKIT_TRACES=1, CACHEKIT_MODE="read-only")
    assert_as_stock(reader, stock)
    assert list(counts(reader, "calls traced")) == [*ASK, *NAME]
    # Inductor drops the copy in `x.cuda(n)`, so that graph ends up the same on each GPU.
    assert set(counts(reader, "graphs compiled")) == set(NAME) - {"by method"}

    plain = run_on_gpu(movable, second, CACHEKIT_REQUIRE_WARM=1, CACHEKIT_MODE="read-only")
    assert_as_stock(plain, stock)
    assert builds(plain) == [] and plain.report["cachekit"]["misses"] == 0


def test_the_audit_compares_across_indices(run_on_gpu):
    programs = {"constant": f"def f(x):\n    {STEPS[2]}\n    return x"}
    run_on_gpu(programs, 1, CACHEKIT_TRACES=1)
    auditor = run_on_gpu(programs, 2, CACHEKIT_TRACES=1, CACHEKIT_AUDIT=1)
    assert auditor.report["cachekit"]["bypass_reasons"] == {"audited": 3}
    assert auditor.report["cachekit"]["faults"] == 0
    elsewhere = run_on_gpu(programs, 3, CURRENT="0", CACHEKIT_REQUIRE_WARM=1)
    assert {launch.get("device") for launch in launches(elsewhere)["constant"]} == {"3", None}
