"""The models that `workload.py` runs. All but `distilgpt2` have random weights."""

from typing import Any

import torch

PRETRAINED = "distilbert/distilgpt2"
GRAPH_BREAKS = 24
# Further transformers, only ever in a small configuration: the model's class, by its type.
ARCHITECTURES = {
    **dict.fromkeys(("bert", "roberta", "distilbert", "albert"), "AutoModelForMaskedLM"),
    **dict.fromkeys(("t5", "bart"), "AutoModelForSeq2SeqLM"),
    **dict.fromkeys(("mistral", "qwen2", "gemma2", "gpt_neox", "opt"), "AutoModelForCausalLM"),
    "vit": "AutoModelForImageClassification",
}
NAMES = ("gpt2", "llama", "llama-32", "flux", "resnet", "breaks", "distilgpt2", *ARCHITECTURES)
_TOKENS = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}


def build(name: str, small: bool) -> tuple[Any, dict[str, Any]]:
    """The model, and the arguments of its `forward`."""
    if name == "resnet":
        from torchvision.models import resnet

        model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1] if small else [2, 2, 2, 2], 10)
        return model, {"x": torch.randn(4, 3, 64, 64)}
    if name == "breaks":
        return _with_graph_breaks(), {"x": torch.randn(16, 64)}
    if name == "flux":
        return _flux(small)
    if name in ARCHITECTURES:
        return _architecture(name)
    return _language_model(name, small), {"input_ids": torch.randint(1000, (1, 64))}


def blocks_of(model: Any) -> Any:
    return max((it for it in model.modules() if isinstance(it, torch.nn.ModuleList)), key=len)


def edit(model: Any) -> None:
    """Changes the activation of the last block."""
    slots = [
        (module, name)
        for module in model.modules()
        for name in ("act", "act_fn", "relu")
        if hasattr(module, name)
    ]
    setattr(*slots[-1], torch.nn.Softsign())


def _language_model(name: str, small: bool) -> Any:
    import transformers

    if name == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    layers, width = (1, 64) if small else (6, 256)
    if name.startswith("llama"):
        layers = 32 if name == "llama-32" else layers
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
        config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **_TOKENS)
        return transformers.LlamaForCausalLM(config)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=4, **dropout, **_TOKENS)
    return transformers.GPT2LMHeadModel(config)


def _flux(small: bool) -> tuple[Any, dict[str, Any]]:
    from diffusers import FluxTransformer2DModel

    layers = 2 if small else 4
    depth = {"num_layers": layers, "num_single_layers": layers, "num_attention_heads": 2}
    widths = {"attention_head_dim": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = FluxTransformer2DModel(in_channels=4, axes_dims_rope=(2, 2, 4), **depth, **widths)
    shapes = {
        "hidden_states": (1, 9, 4),
        "encoder_hidden_states": (1, 5, 16),
        "pooled_projections": (1, 16),
        "timestep": (1,),
        "img_ids": (9, 3),
        "txt_ids": (5, 3),
    }
    return model, {name: torch.rand(shape) for name, shape in shapes.items()}


def _architecture(name: str) -> tuple[Any, dict[str, Any]]:
    import transformers

    small = {
        **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 1),
        **dict.fromkeys(("hidden_size", "word_embed_proj_dim", "image_size"), 64),
        **dict.fromkeys(("intermediate_size", "hidden_dim", "ffn_dim", "d_ff"), 128),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 128),
        **dict.fromkeys(("num_attention_heads", "decoder_attention_heads"), 4),
        **{"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 1000},
    }
    usual = transformers.AutoConfig.for_model(name)
    chosen = {field: value for field, value in small.items() if hasattr(usual, field)}
    config = transformers.AutoConfig.for_model(name, **chosen)
    model = getattr(transformers, ARCHITECTURES[name]).from_config(config)
    if name == "vit":
        return model, {"pixel_values": torch.randn(1, 3, 64, 64)}
    names = ["input_ids", "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]
    return model, {candidate: torch.randint(5, 1000, (1, 16)) for candidate in names}


def _with_graph_breaks() -> Any:
    """Each block has another width, so no two graphs are the same."""
    widths = range(64, 64 + 8 * (GRAPH_BREAKS + 2), 8)
    lines = "".join(
        f"    x = self.blocks[{n}](x)\n    torch._dynamo.graph_break()\n"
        for n in range(GRAPH_BREAKS)
    )
    # Written out, since Dynamo gives up on a frame that breaks inside a loop.
    scope = {"torch": torch, "__name__": __name__}
    exec(f"def forward(self, x):\n{lines}    return self.act(self.blocks[-1](x))", scope)
    model = type("Breaks", (torch.nn.Module,), {"forward": scope["forward"]})()
    model.blocks = torch.nn.ModuleList(
        torch.nn.Sequential(torch.nn.Linear(width, width + 8), torch.nn.LayerNorm(width + 8))
        for width in widths[:-1]
    )
    model.act = torch.nn.GELU()
    return model
