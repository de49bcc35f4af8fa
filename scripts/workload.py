"""One compiled step of a real model with random weights, checked against eager.

An ordinary user's script: it does not know of cachekit.
"""

import argparse
import copy
import time
from typing import Any

import torch
from probe import report  # type: ignore[import-not-found]

MODELS = ("gpt2", "llama", "resnet")


def build(name: str, small: bool) -> tuple[Any, Any]:
    if name == "resnet":
        from torchvision.models import resnet

        model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1] if small else [2, 2, 2, 2], 10)
        return model, torch.randn(4, 3, 64, 64)

    import transformers

    layers, width = (1, 64) if small else (6, 256)
    common = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if name == "gpt2":
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=4, **dropout, **common)
        )
    else:
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(
                num_hidden_layers=layers,
                hidden_size=width,
                intermediate_size=2 * width,
                num_attention_heads=4,
                **common,
            )
        )
    return model, torch.randint(1000, (1, 64))


def step(model: Any, inputs: Any, train: bool) -> list[Any]:
    """The output, and after it the gradients."""
    with torch.set_grad_enabled(train):
        output = model(inputs)
        output = getattr(output, "logits", output)
        if train:
            output.square().mean().backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return [output.detach(), *gradients]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("step", choices=("inference", "training"))
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    train = options.step == "training"

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # It is too coarse for the comparison below.
    model, inputs = build(options.model, options.small)
    model, inputs = model.train(train).to(options.device), inputs.to(options.device)
    if options.model == "resnet" and train:
        # In float32, rounding flips a ReLU, and stock torch's gradients differ from eager by 3%.
        model, inputs = model.double(), inputs.double()
    reference = copy.deepcopy(model)

    started = time.perf_counter()
    got = [tensor.cpu() for tensor in step(torch.compile(model), inputs, train)]
    seconds = time.perf_counter() - started

    expected = [tensor.cpu() for tensor in step(reference, inputs, train)]
    errors = [
        ((ours - theirs).norm() / (theirs.norm() + 1e-6)).item()
        for ours, theirs in zip(got, expected, strict=True)
    ]
    report(
        first_step_seconds=seconds,
        tensors_compared=len(errors),
        relative_error=max(errors),
        agrees_with_eager=all(error < 5e-3 for error in errors),
    )


if __name__ == "__main__":
    main()
