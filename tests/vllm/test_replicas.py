"""A model that vLLM has compiled on one GPU warms the replicas on the others."""

import json
import random

import pytest

from scripts.machines import PROJECT
from tests.gpu.runs import counts, launches

DEVICES = ",".join(["90"] * 8)
STEPS = (
    "x = (x @ self.weight).relu()",
    "x = x + torch.arange(32, device=x.device)",
    "x = x * torch.tensor([1.0, 2.0] * 16, device=x.device)",
    "x = x + torch.eye(32).to(x.device)[0]",
    "where = x.device; x = x * torch.ones(32, device=where)",
    "x = F.softmax(x, -1) if x.device.type == 'cuda' else x",
)
MOVE = {
    "a field named device": """
def setup(self): self.device = DEVICE
def f(self, x): return x + torch.arange(32, device=self.device)""",
    "devices are compared": "def f(self, x): return x + (x.device == self.weight.device)",
    "a branch is not taken": """
def f(self, x):
    if x.dim() > 2:
        return x + x.device.index
    return x + 1""",
    "a hand-written kernel": """
import triton, triton.language as tl
@triton.jit
def add(source, target):
    places = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(target + places, tl.load(source + places) + 1)
def f(self, x):
    add[(x.size(0),)](x, y := torch.empty(x.shape, device=x.device))
    return y""",
    "a global tensor": "T = torch.ones(32).to(DEVICE)\ndef f(self, x): return x + T",
    "a default and a closure": """
def make(held):
    def forward(self, x: torch.Tensor, bias=torch.ones(32).to(DEVICE)): return x * held + bias
    return forward
FORWARD = make(torch.ones(32).to(DEVICE))""",
    "the current GPU": "def f(self, x): return x + torch.arange(32, device='cuda')",
}
STAY = {
    "index": "def f(self, x): return x + 1, x.device.index",
    "getattr": "def f(self, x): return x + 1, getattr(x, 'device').index",
    "get_device": "def f(self, x): return x + 1, x.get_device()",
    "text": "def f(self, x): return x + 1, f'{x.device}'",
    "a helper": "def of(it): return it.index\ndef f(self, x): return x + 1, of(x.device)",
    "an alias": "ask = torch.cuda.current_device\ndef f(self, x): return x + 1, ask()",
    "a global": "def f(self, x): return x + 1, DEVICE.index",
    "a number": "def f(self, x): return x + 1, INDEX",
    "a field": "def setup(self): self.at = DEVICE\ndef f(self, x): return x + 1, self.at.index",
    "a constant function": """
@torch.compiler.assume_constant_result
def ask(): return torch.empty(0, device='cuda').get_device()
def f(self, x): return x + 1, ask()""",
    "an argument": """
ARGUMENTS = (INDEX,)
def FORWARD(self, x: torch.Tensor, rank): return x + 1, rank""",
    "a device in an argument": """
ARGUMENTS = (__import__('argparse').Namespace(at=DEVICE),)
def FORWARD(self, x: torch.Tensor, given): return x + 1, given.at.index""",
    "a pattern": """
class Place: device = DEVICE
def setup(self): self.place = Place()
def f(self, x):
    match self.place:
        case Place(device=found): return x + 1, found.index""",
    "a caught error": """
def f(self, x):
    try:
        raise ValueError(f'on {x.device}')
    except ValueError as error:
        return x + 1, error.args[0]""",
    "a method that only looks like torch's": """
class Table:
    def to(self, *where): return (lambda: where[0].index)()
def setup(self): self.table = Table()
def f(self, x): return x + 1, self.table.to(x.device)""",
    "the text of an object": """
def setup(self): self.config = __import__('argparse').Namespace(device=DEVICE)
def f(self, x): return x + 1, str(self.config)""",
    "a name in a field": """
def setup(self): self.how = 'get_device'
def f(self, x): return x + 1, getattr(x, self.how)()""",
    "a global of a kernel": """
import triton, triton.language as tl
RANK = tl.constexpr(INDEX)
@triton.jit
def fill(target): tl.store(target + tl.arange(0, 32), RANK)
def f(self, x):
    fill[(1,)](y := torch.empty_like(x))
    return y""",
    "a variable that torch reads": """
os.environ['LOCAL_RANK'] = str(INDEX)
def f(self, x): return x + 1, torch.distributed.get_node_local_rank()""",
    "a global of the standard library": """
import multiprocessing
multiprocessing.current_process().name = f'Worker-{INDEX}'
def f(self, x): return x + 1, int(multiprocessing.current_process().name[7:])""",
    "a computed name": """
def setup(self): self.offset0 = INDEX
def f(self, x): return x + getattr(self, f'offset{x.dim() - 2}')""",
    "a name among others": """
def f(self, x): return x + [getattr(x, it) for it in 'dtype device'.split()][1].index""",
    "a rule": """
@torch.library.custom_op('replicas::cut', mutates_args=())
def cut(x: torch.Tensor) -> torch.Tensor: return x[:, : x.device.index + 2] * 2
cut.register_fake(lambda x: x.new_empty(x.size(0), x.device.index + 2))
def f(self, x): return cut(x + 1) + 1""",
    # These open the writer's GPU, and so come last.
    "by text": "def f(self, x): return x + 1, torch.zeros(32, device='cuda:WRITER')",
    "by number": "def f(self, x): return x + 1, torch.zeros(32, device=WRITER)",
}


@pytest.fixture
def run_on_gpu(plain_replica, tmp_path):
    def one(programs, index, **env):
        env |= {"DEVICE": str(index), "NULLGPU_SEED": "all"}
        machine = plain_replica(tmp_path / "store", devices=DEVICES, **env)
        (machine.root / "work" / "programs.json").write_text(json.dumps(programs))
        machine.copy_in(PROJECT / "tests/programs/gpu_steps.py")
        return machine.run([machine.copy_in(PROJECT / "tests/programs/vllm_modules.py")])

    return one


def test_a_module_on_another_index_equals_stock_vllm_there(run_on_gpu):
    draw = random.Random(0)
    first, second = draw.sample(range(8), 2)
    generated = {
        f"generated {n}": "\n    ".join(["def f(self, x):", *draw.sample(STEPS, 4), "return x"])
        for n in range(3)
    }
    every = generated | MOVE | STAY
    programs = {name: it.replace("WRITER", str(first)) for name, it in every.items()}
    run_on_gpu(programs, first)
    stock = run_on_gpu(programs, second, CACHEKIT_URL="")
    reader = run_on_gpu(programs, second, CACHEKIT_MODE="read-only")

    assert list(counts(reader, "calls traced")) == list(STAY) and reader.warnings == []
    assert launches(reader, without=["cubin"]) == launches(stock, without=["cubin"])
    assert counts(reader, "contexts") == counts(stock, "contexts")
    assert stock.report["cases"]["a rule"]["contexts"] == [str(second)]
    # Dynamo runs the first of these untraced, and the other reaches state that cannot be read.
    unshared = ["a constant function", "the text of an object"]
    assert (
        list(counts(run_on_gpu(programs, first, CACHEKIT_MODE="read-only"), "calls traced"))
        == unshared
    )


def test_the_audit_compares_across_indices(run_on_gpu):
    programs = {"constant": f"def f(self, x):\n    {STEPS[2]}\n    return x"}
    run_on_gpu(programs, 1)
    auditor = run_on_gpu(programs, 2, CACHEKIT_AUDIT="1")
    assert auditor.count("vllm", "bypass_reasons") == {"audited": 1} and auditor.warnings == []


@pytest.mark.parametrize("variant", ["llama", "experts"])
def test_an_engine_on_another_index_equals_stock_vllm_there(plain_replica, tmp_path, variant):
    def start(index, **env):
        machine = plain_replica(tmp_path, devices=DEVICES, NULLGPU_SEED="all", **env)
        run = machine.run(["vllm_job.py", "2", "--variant", variant, "--gpu", str(index)])
        work = [{k: v for k, v in it.items() if k != "cubin"} for it in run.report["launches"]]
        return run, work

    start(0)
    reader, work = start(3, CACHEKIT_REQUIRE_WARM="1", CACHEKIT_MODE="read-only")
    stock, expected = start(3, CACHEKIT_URL="")
    assert work == expected != [] and reader.report["contexts"] == stock.report["contexts"]
    assert reader.compiler_runs == reader.warnings == [] and reader.report["calls_traced"] == 0
