"""Runs the named cases of the GPU suite, on the device that `DEVICE` names.

No two cases have a kernel in common, so each one's hits are its own.
"""

import copy
import os
import sys

import gpu_kernels
import models
import torch
import torch.nn.functional as F
from gpu_steps import check, events, measure
from probe import report
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

torch.cuda.set_device(int(os.environ.get("DEVICE", 0)))
torch.manual_seed(0)
X = torch.randn(512, 1024).cuda()
HALF = (torch.randn(256, 256) / 16).half().cuda()
HEADS = torch.randn(1, 2, 128, 64).half().cuda()
FEW_TEMPLATES = {"max_autotune": True, "test_configs.max_mm_configs": 3}
TEMPLATES_ONLY = {**FEW_TEMPLATES, "max_autotune_gemm_backends": "TRITON"}
NO_GRAPH_CACHE = {"fx_graph_remote_cache": False}
IN_A_GRAPH, IN_EAGER = gpu_kernels.tuned_add(key=()), gpu_kernels.tuned_add((64, 256, 512))


def compare(function, *inputs, expected=None, tolerance=1e-2, **options):
    compiled = torch.compile(function, **options)
    named = {f"input {n}": value for n, value in enumerate(inputs) if torch.is_tensor(value)}
    return check(
        lambda: compiled(*inputs), lambda: (expected or function)(*inputs), tolerance, **named
    )


def compare_gradients(model, loss_of, **options):
    reference, compiled = copy.deepcopy(model), torch.compile(model, **options)

    def gradients(module):
        module.zero_grad()
        loss_of(module).backward()
        return [parameter.grad for parameter in module.parameters()]

    named = dict(model.named_parameters())
    return check(lambda: gradients(compiled), lambda: gradients(reference), **named)


def training():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 64), torch.nn.GELU()).cuda()
    return compare_gradients(model, lambda module: module(X).mean())


def dynamic_shapes():
    compiled = torch.compile(lambda x: x.tanh() * x.shape[0], dynamic=True)
    return [
        launch
        for x in (X[:100].clone(), X[:37].clone())
        for launch in check(lambda x=x: compiled(x), lambda x=x: x.tanh() * len(x), x=x)
    ]


def attention():
    def attend(q):
        return F.scaled_dot_product_attention(q.cos(), q, q, is_causal=True)

    return compare(attend, HEADS)


def flex():
    def attend(q):
        return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (j - i) / slope)

    slope = 32 if "EDITED" in os.environ else 64
    compiled = torch.compile(attend)
    return check(lambda: compiled(HEADS), lambda: untraced(attend, HEADS), 1e-2, q=HEADS)


def untraced(function, *inputs):
    """In eager, `flex_attention` has Dynamo trace its callbacks, which is none of ours."""
    before = counters["stats"]["calls_captured"]
    result = function(*inputs)
    counters["stats"]["calls_captured"] = before
    return result


def graphed_training():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 32), torch.nn.Softplus()).cuda()
    return compare_gradients(model, lambda module: module(X).mean(), mode="reduce-overhead")


def fixed_address():
    """CUDA graphs take a graph that changes its input only if that input stays where it is."""
    total, reference = (torch.zeros(256, 256).cuda() for _ in range(2))
    if "EDITED" not in os.environ:
        torch._dynamo.mark_static_address(total)
    compiled = torch.compile(lambda t: t.add_(HALF.sign()) * 7, mode="reduce-overhead")
    return check(lambda: compiled(total), lambda: reference.add_(HALF.sign()) * 7, total=total)


def for_any_gpu(**options):
    with torch.compiler.config.patch(compile_on_one_rank=True):
        return compare(lambda x: x.asinh() + torch.ones(256, device="cuda"), HALF, **options)


def optimizer():
    def stepper(wrap):
        weight = torch.nn.Parameter(X[:8].clone())
        weight.grad = X[8:16].clone()
        step = wrap(torch.optim.AdamW([weight]).step)
        return weight, lambda: step() or weight

    (weight, compiled), (_, eager) = stepper(torch.compile), stepper(lambda step: step)
    return check(compiled, eager, weight=weight)


def memory_pool():
    # With the graph caches off, the kernel comes from the `kernels` layer.
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        launches = compare(lambda x: x.sigmoid() + 4, HALF, options=NO_GRAPH_CACHE)
    return pool and launches


def two_kernels(**options):
    last = torch.erf if "EDITED" in os.environ else torch.log1p
    return compare(lambda x, y: (x.ceil(), last(y.abs())), X, HALF, options=options)


def llama(mode):
    model, inputs = models.build("llama", small=True)
    model, tokens = model.cuda().train(mode == "training"), inputs["input_ids"].cuda()
    if mode == "training":
        return compare_gradients(model, lambda module: module(tokens).logits.square().mean())
    compiled = torch.compile(model)
    with torch.no_grad():
        return check(lambda: compiled(tokens).logits, lambda: model(tokens).logits, tokens=tokens)


CASES = {
    "pointwise": lambda: compare(lambda x: x.sin() * 2 + 1, X),
    "reduction": lambda: compare(lambda x: x.softmax(1), X),
    "matmul": lambda: compare(lambda a: (a @ a).relu(), HALF),
    "training": training,
    "dynamic shapes": dynamic_shapes,
    "attention": attention,
    "flex_attention": flex,
    "scalar on the CPU": lambda: compare(lambda x, k: x.exp() * k, HALF, torch.tensor(3.0)),
    "reduce-overhead": lambda: compare(lambda x: x.cos() - 3, HALF, mode="reduce-overhead"),
    "reduce-overhead training": graphed_training,
    "fixed address": fixed_address,
    "optimizer": optimizer,
    "one rank": for_any_gpu,
    "one rank, CUDA graphs": lambda: for_any_gpu(mode="reduce-overhead"),
    "memory pool": memory_pool,
    "cpp_wrapper": lambda: compare(lambda x: x.abs() + 5, HALF, options={"cpp_wrapper": True}),
    "max-autotune": lambda: compare(
        lambda a: (a @ a.T).log_softmax(1),
        HALF[:64].clone(),
        options={**FEW_TEMPLATES, "coordinate_descent_tuning": True, "triton.cudagraphs": True},
    ),
    "template": lambda: compare(lambda a: (a @ a).tanh(), HALF, options=TEMPLATES_ONLY),
    "template, no graph cache": lambda: compare(
        lambda a: (a.T @ a).sin(), HALF, options=TEMPLATES_ONLY | NO_GRAPH_CACHE
    ),
    "padding": lambda: compare(
        lambda a: a @ a, (torch.randn(1001, 1001) / 32).half().cuda(), options=NO_GRAPH_CACHE
    ),
    "padded graph": lambda: compare(lambda a: a @ a, (torch.randn(1001, 1001) / 32).half().cuda()),
    "multi_kernel": lambda: compare(lambda x: x.amax(1), X, options={"triton.multi_kernel": 1}),
    "user kernel": lambda: compare(
        lambda x: gpu_kernels.add(IN_A_GRAPH, x, 1), X, expected=lambda x: x + 1
    ),
    "triton.autotune": lambda: check(lambda: gpu_kernels.add(IN_EAGER, X, 2), lambda: X + 2, x=X),
    "two kernels": two_kernels,
    "two kernels, no static launcher": lambda: two_kernels(use_static_cuda_launcher=False),
    "llama inference": lambda: llama("inference"),
    "llama training": lambda: llama("training"),
}

if __name__ == "__main__":
    cases = {name: measure(CASES[name]) for name in sys.argv[1:]}
    contexts = [int(event["device"]) for event in events() if event["event"] == "context"]
    report(cases=cases, contexts=contexts)
