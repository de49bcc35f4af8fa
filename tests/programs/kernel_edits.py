"""Kernels and graphs that differ, with the argument 1, in ways that Triton's and torch's keys miss.

Reports what each case launches, or returns.
"""

import sys
import types

import device_log
import torch
import triton
import triton.language as tl
from probe import report
from triton.language import semantic

EDITED = int(sys.argv[1])
tuning = sys.modules["tuning_values"] = types.ModuleType("tuning_values")
tuning.GAIN = tl.constexpr(3.0 + EDITED)
GAINS = {"first": 3.0 + EDITED}
torch._inductor.config.triton.autotune_pointwise = False


@triton.constexpr_function
def gain():
    return GAINS["first"]


@triton.jit
def by_attribute(pointer):
    tl.store(pointer, tl.load(pointer) * tuning.GAIN)


@triton.jit
def by_function(pointer):
    tl.store(pointer, tl.load(pointer) * gain())


@triton.jit
def by_argument(pointer, FUNCTION: tl.constexpr):
    FUNCTION(pointer)


@triton.jit
def adding(pointer):
    tl.store(pointer, tl.load(pointer) + 3.0)


def summing(pointer, total, B: tl.constexpr):
    tl.atomic_add(total, tl.sum(tl.load(pointer + tl.arange(0, B))))


def tuned(**options):
    configs = [triton.Config({"B": size}) for size in (32, 64)]
    return triton.autotune(configs, key=[], **options)(triton.jit(summing))


def empty(size=64):
    return torch.empty(size, device="cuda")


def calls_of_zero(launch):
    """Whether the total is zeroed before the launch, which a null GPU would not show."""
    total, zeroed = empty(1), []
    total.zero_ = lambda: zeroed.append(True)
    launch(total)
    return bool(zeroed)


def zeroed_by_triton():
    return calls_of_zero(lambda total: tuned(reset_to_zero=["total"])[(1,)](empty(), total))


def zeroed_by_a_hook():
    kernel = tuned(pre_hook=lambda given, reset_only=False: reset_only or given["total"].zero_())
    return calls_of_zero(lambda total: kernel[(1,)](empty(), total))


def zeroed_by_inductor():
    kernel = tuned(reset_to_zero=["total"])
    compiled = torch.compile(lambda x, total: kernel[(1,)](x, total))
    return calls_of_zero(lambda total: compiled(empty(), total))


def pinned_constant():
    return torch.compile(lambda: torch.tensor([4, 5, 6], pin_memory=bool(EDITED)))().is_pinned()


def last_launches(step):
    step()
    before = len(device_log.read(device_log.path()))
    step()
    launches = device_log.work_in(device_log.read(device_log.path())[before:], {})
    return [{name: it for name, it in launch.items() if name != "cubin"} for launch in launches]


def misaligned_parameter():
    weight = torch.nn.Parameter(empty(4100)[EDITED:][:4096], requires_grad=False)
    compiled, x = torch.compile(lambda x: x * weight + 13), empty(4096)
    return last_launches(lambda: compiled(x))


def side_stream():
    side, x = torch.cuda.Stream(), empty()

    def on_side(x):
        with side:
            return x.sin(), x.cos()

    def partly(x):
        with side:
            first = x.sin()
        return first, x.cos()

    compiled = torch.compile(partly if EDITED else on_side)
    return last_launches(lambda: compiled(x))


def patched_triton():
    if EDITED:
        semantic.TritonSemantic.add = semantic.TritonSemantic.mul
    return last_launches(lambda: adding[(1,)](empty()))


def edited_source():
    tl.sigmoid._unsafe_update_src(tl.sigmoid.src.replace("1 / (", f"{3 + EDITED} / ("))
    compiled, x = torch.compile(lambda x: x.sigmoid()), empty()
    return last_launches(lambda: compiled(x))


CASES = {
    "attribute": lambda: last_launches(lambda: by_attribute[(1,)](empty())),
    "constexpr_function": lambda: last_launches(lambda: by_function[(1,)](empty())),
    "argument": lambda: last_launches(lambda: by_argument[(1,)](empty(), by_function)),
    **{case.__name__: case for case in (zeroed_by_triton, zeroed_by_a_hook, zeroed_by_inductor)},
    **{case.__name__: case for case in (pinned_constant, misaligned_parameter, side_stream)},
    "edited source": edited_source,
    "patched Triton": patched_triton,
}
report(cases={name: case() for name, case in CASES.items()})
