"""One compiled step of a real model, checked against eager.

An ordinary user's script: it does not know of cachekit.
"""

import argparse
import copy
import resource
import time
from pathlib import Path
from typing import Any

import torch
from models import NAMES, build, edit  # type: ignore[import-not-found]
from probe import report  # type: ignore[import-not-found]


def step(model: Any, inputs: dict[str, Any], train: bool) -> list[Any]:
    """The output, and after it the gradients."""
    with torch.set_grad_enabled(train):
        output = model(**inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        if train:
            output.square().mean().backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [tensor.cpu() for tensor in (output.detach(), *gradients)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=NAMES)
    parser.add_argument("step", choices=("inference", "training"))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--edited", action="store_true", help="with one activation changed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mode", help="for torch.compile")
    parser.add_argument("--load-mega-cache", type=Path)
    parser.add_argument("--save-mega-cache", type=Path)
    return parser.parse_args()


def main() -> None:
    options = parse()
    train = options.step == "training"

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # It is too coarse for the comparison below.
    model, inputs = build(options.model, options.small)
    if options.edited:
        edit(model)
    model = model.train(train).to(options.device)
    inputs = {name: value.to(options.device) for name, value in inputs.items()}
    if options.model == "resnet" and train:
        # In float32, rounding flips a ReLU, and stock torch's gradients differ from eager by 3%.
        model, inputs = model.double(), {name: value.double() for name, value in inputs.items()}
    reference = copy.deepcopy(model)

    started = time.perf_counter()
    if options.load_mega_cache:
        torch.compiler.load_cache_artifacts(options.load_mega_cache.read_bytes())
    got = step(torch.compile(model, mode=options.mode), inputs, train)
    seconds = time.perf_counter() - started
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if options.save_mega_cache:
        options.save_mega_cache.write_bytes(torch.compiler.save_cache_artifacts()[0])

    errors = [
        ((ours - theirs).norm() / (theirs.norm() + 1e-6)).item()
        for ours, theirs in zip(got, step(reference, inputs, train), strict=True)
    ]
    report(
        first_step_seconds=seconds,
        peak_bytes=peak_bytes,
        calls_traced=torch._dynamo.utils.counters["stats"]["calls_captured"],
        tensors_compared=len(errors),
        relative_error=max(errors),
        agrees_with_eager=all(error < 5e-3 for error in errors),
    )


if __name__ == "__main__":
    main()
