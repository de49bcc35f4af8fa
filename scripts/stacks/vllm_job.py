"""Starts vLLM's engine on a small model with dummy weights, and with no use of the network."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import device_log  # type: ignore[import-not-found]
from probe import report  # type: ignore[import-not-found]

OFFLINE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}

# Each has what it changes in the model's config, and in the engine's arguments.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({}, {}),
    "experts": (
        {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": 4},
        {"moe_backend": "triton"},
    ),
    "lora": ({}, {"enable_lora": True, "max_lora_rank": 8}),
    "fp8": ({}, {"quantization": "fp8"}),
    "flashinfer": ({}, {}),  # Its sampler builds kernels with nvcc.
    "transformers": ({}, {"model_impl": "transformers"}),
}


def start_as_replica(index: int) -> None:
    """`vllm serve --data-parallel-size` sets this in each engine, which then takes that GPU."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    def create_for_the_replica(*args: Any, **kwargs: Any) -> Any:
        config = create(*args, **kwargs)
        config.parallel_config.data_parallel_index = index
        config.parallel_config.data_parallel_rank_local = index
        return config

    EngineArgs.create_engine_config = create_for_the_replica


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int)
    parser.add_argument("--child", action="store_true", help="run the engine in a child process")
    parser.add_argument("--eager", action="store_true", help="without compiling")
    parser.add_argument("--ranks", type=int, default=1, help="of tensor parallelism")
    parser.add_argument("--variant", choices=VARIANTS, default="llama")
    parser.add_argument("--folder", type=Path, default=Path("llama"), help="of the model")
    parser.add_argument("--gpu", type=int, default=0, help="as for a data-parallel replica")
    options = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(options.child))
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = str(int(options.variant == "flashinfer"))
    from torch._dynamo.utils import counters
    from vllm import LLM

    changes, arguments = VARIANTS[options.variant]
    config = LLAMA | changes | {"num_hidden_layers": options.layers}
    options.folder.mkdir(exist_ok=True)
    (options.folder / "config.json").write_text(json.dumps(config))
    if options.gpu:
        start_as_replica(options.gpu)
    started = time.perf_counter()
    engine = LLM(
        str(options.folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=128,
        max_num_seqs=2,
        max_num_batched_tokens=128,
        kv_cache_memory_bytes=1 << 24,
        attention_backend="TRITON_ATTN",
        async_scheduling=False,
        tensor_parallel_size=options.ranks,
        disable_custom_all_reduce=True,
        enforce_eager=options.eager,
        compilation_config={"cudagraph_capture_sizes": [1, 2]},
        **arguments,
    )
    seconds, log = time.perf_counter() - started, device_log.path()
    before = len(device_log.read(log)) if log else 0
    engine.collective_rpc("execute_dummy_batch")
    events = device_log.read(log) if log else []
    report(
        first_step_seconds=seconds,
        calls_traced=counters["stats"]["calls_captured"],
        launches=device_log.work_in(events[before:], {}),
        contexts=sorted({event["device"] for event in events if event["event"] == "context"}),
    )


os.environ.update(OFFLINE)
# This module may change vLLM. It is imported out here, so that a spawned engine imports it too.
if plugin := os.environ.get("PLUGIN"):
    __import__(plugin)
if __name__ == "__main__":
    main()
