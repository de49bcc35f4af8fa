"""The first compiled step of a real model, checked against eager.

An ordinary user's script: it does not know of cachekit. On a null GPU it reports the launches of
its second step instead.
"""

import argparse
import copy
import resource
import time
from pathlib import Path
from typing import Any

import device_log  # type: ignore[import-not-found]
import torch
from models import NAMES, blocks_of, build, edit  # type: ignore[import-not-found]
from probe import report  # type: ignore[import-not-found]


def step(model: Any, inputs: dict[str, Any], kind: str) -> list[Any]:
    """The output, and after it the gradients."""
    if kind == "generate":
        greedy = {"do_sample": False, "use_cache": True, "cache_implementation": "static"}
        return [model.generate(**inputs, min_new_tokens=4, max_new_tokens=4, **greedy).float()]
    with torch.set_grad_enabled(kind != "inference"):
        output = model(**inputs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        if kind != "inference":
            output.square().mean().backward()
    return [output.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=NAMES)
    parser.add_argument("step", choices=("inference", "training", "generate", "fsdp"))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--edited", action="store_true", help="with one activation changed")
    parser.add_argument("--eager", action="store_true", help="without torch.compile")
    parser.add_argument("--compile", choices=("model", "blocks", "regions"), default="model")
    parser.add_argument("--after-other-code", action="store_true", help="as another program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mode", help="for torch.compile")
    parser.add_argument("--load-mega-cache", type=Path)
    parser.add_argument("--save-mega-cache", type=Path)
    return parser.parse_args()


def compiled(model: Any, options: argparse.Namespace) -> Any:
    if options.after_other_code:
        torch.compile(lambda x: x)(torch.ones(1))
    if options.step == "generate":
        model.forward = torch.compile(model.forward, mode=options.mode, fullgraph=True)
        return model
    if options.compile == "blocks":
        for block in blocks_of(model):
            block.compile(mode=options.mode)
        return model
    if options.compile == "regions":
        cls = type(blocks_of(model)[0])
        cls.forward = torch.compiler.nested_compile_region(cls.forward)
    return torch.compile(model, mode=options.mode)


def shard(model: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in (*blocks_of(model), model):
        fully_shard(module, mesh=mesh)


def compare(got: list[Any], expected: list[Any]) -> dict[str, Any]:
    whole = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in got]
    errors = [
        ((ours - theirs).norm() / (theirs.norm() + 1e-6)).item()
        for ours, theirs in zip(whole, expected, strict=True)
    ]
    return {
        "tensors_compared": len(errors),
        "relative_error": max(errors),
        "agrees_with_eager": all(error < 5e-3 for error in errors),
    }


def main() -> None:
    options = parse()
    train = options.step in ("training", "fsdp")

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # It is too coarse for the comparison.
    model, inputs = build(options.model, options.small)
    if options.edited:
        edit(model)
    model = model.train(train).to(options.device)
    inputs = {name: value.to(options.device) for name, value in inputs.items()}
    if options.model == "resnet" and train:
        # In float32, rounding flips a ReLU, and stock torch's gradients differ from eager by 3%.
        model, inputs = model.double(), {name: value.double() for name, value in inputs.items()}
    reference = copy.deepcopy(model)
    if options.step == "fsdp":
        shard(model)

    started = time.perf_counter()
    if options.load_mega_cache:
        torch.compiler.load_cache_artifacts(options.load_mega_cache.read_bytes())
    model = model if options.eager else compiled(model, options)
    got = step(model, inputs, options.step)
    if options.device == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if options.save_mega_cache:
        options.save_mega_cache.write_bytes(torch.compiler.save_cache_artifacts()[0])

    if log := device_log.path():
        before = len(device_log.read(log))
        step(model, inputs, options.step)
        findings = {"launches": device_log.work_in(device_log.read(log)[before:], {})}
    else:
        findings = compare(got, step(reference, inputs, options.step))
    traced = 0 if options.eager else torch._dynamo.utils.counters["stats"]["calls_captured"]
    if options.step != "fsdp" or torch.distributed.get_rank() == 0:
        report(first_step_seconds=seconds, peak_bytes=peak_bytes, calls_traced=traced, **findings)
    if options.step == "fsdp":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
