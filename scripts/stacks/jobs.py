"""Runs the named job, and compares it with eager. On a null GPU it reports its launches instead.

Each job is a function of `wrap`, which is `torch.compile` once and the identity once.
"""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import device_log  # type: ignore[import-not-found]
import models  # type: ignore[import-not-found]
import torch
from probe import report  # type: ignore[import-not-found]
from torch import nn
from torch._dynamo.utils import counters

Wrap = Callable[..., Any]


def _mlp() -> Any:
    return nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 8))


def _llama() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes))


def flux(wrap: Wrap) -> Any:
    model, inputs = models.build("flux", small=True)
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        block.forward = wrap(block.forward, fullgraph=True)
    return model.eval()(**inputs).sample


def generate(wrap: Wrap) -> Any:
    model = _llama().eval()
    model.forward = wrap(model.forward, fullgraph=True)
    prompt = torch.tensor([[5, 6, 7]])
    return model.generate(prompt, max_new_tokens=4, do_sample=False, cache_implementation="static")


def lora(wrap: Wrap) -> Any:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    tokens = torch.randint(96, (2, 8))
    wrap(model)(input_ids=tokens, labels=tokens).loss.backward()
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def flex(wrap: Wrap) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    query, key, value = (torch.randn(1, 2, 128, 16) for _ in range(3))
    return wrap(flex_attention)(query, key, value, lambda score, b, h, i, j: score - abs(i - j) / 8)


class _Cube(torch.autograd.Function):  # type: ignore[misc]
    """A function with a backward of its own."""

    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient * 3 * context.saved_tensors[0] ** 2


def function(wrap: Wrap) -> Any:
    x = torch.randn(8, 8, requires_grad=True)
    return torch.autograd.grad(wrap(lambda x: _Cube.apply(x).mean())(x), x)


def torchao(wrap: Wrap) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := _mlp(), Int8WeightOnlyConfig())
    return wrap(model)(torch.randn(4, 64))


def optimizer(wrap: Wrap) -> Any:
    model = _mlp()
    adam = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.01))
    schedule, step = torch.optim.lr_scheduler.LinearLR(adam), wrap(lambda: adam.step())
    for _ in range(3):
        adam.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        step()
        schedule.step()
    return list(model.parameters())


def lightning(wrap: Wrap) -> Any:
    from lightning import LightningModule, Trainer

    class Task(LightningModule):  # type: ignore[misc]
        """It logs its loss, which breaks the graph in several places."""

        def __init__(self) -> None:
            super().__init__()
            self.model = _mlp()

        def training_step(self, batch: Any, _: int) -> Any:
            self.log("loss", loss := self.model(batch).square().mean())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    task, batches = Task(), torch.utils.data.DataLoader(torch.randn(12, 64), 4)
    Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(wrap(task), batches)
    return list(task.parameters())


def freezing(wrap: Wrap) -> Any:
    with torch._inductor.config.patch(freezing=True):
        return wrap(_mlp().eval())(torch.randn(4, 64))


def aoti(wrap: Wrap) -> Any:
    model, x = _mlp().eval(), torch.randn(4, 64)
    if wrap is torch.compile:
        path, exported = f"{tempfile.mkdtemp()}/model.pt2", torch.export.export(model, (x,))
        torch._inductor.aoti_compile_and_package(exported, package_path=path)
        model = torch._inductor.aoti_load_package(path)
    return model(x)


def cond(wrap: Wrap) -> Any:
    return wrap(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(torch.randn(8))


def _on_gpu(wrap: Wrap, sizes: tuple[int, ...], **options: Any) -> Any:
    model = wrap(_mlp().cuda(), **options)
    for size in sizes:
        before = len(device_log.read(log)) if (log := device_log.path()) else 0
        model.zero_grad()
        model(torch.randn(size, 64).cuda()).mean().backward()
    gradients = [weight.grad for weight in model.parameters()]
    return device_log.work_in(device_log.read(log)[before:], {}) if log else gradients


def cuda_graphs(wrap: Wrap) -> Any:
    return _on_gpu(wrap, (8, 8, 8), mode="reduce-overhead")


def dynamic_shapes(wrap: Wrap) -> Any:
    return _on_gpu(wrap, (8, 12, 20), dynamic=True)


def main() -> None:
    job = globals()[sys.argv[1]]
    torch.set_grad_enabled(job not in (flux, flex, torchao, freezing, aoti))
    torch.manual_seed(0)
    got = job(torch.compile)
    traced = counters["stats"]["calls_captured"]
    report(calls_traced=traced, launches=got if device_log.path() else [])
    if not device_log.path():
        torch.manual_seed(0)
        torch.testing.assert_close(got, job(lambda code, **_: code), atol=1e-3, rtol=1e-3)


if __name__ == "__main__":
    main()
