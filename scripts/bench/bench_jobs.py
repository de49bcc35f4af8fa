"""The jobs that the benchmark starts, and the rows that each one gets."""

from typing import NamedTuple

_USUAL = ("eager", "cold", "cachekit, cold", "stock warm disk", "cachekit, empty", "traces, empty")
_RIVALS = ("PyTorch's Redis", "Mega-Cache")
_EDITED = ("cold", "cachekit, cold", "cachekit, edited")
QUICK_ROWS = _USUAL


class Job(NamedTuple):
    """One column of the tables."""

    title: str
    command: str
    rows: tuple[str, ...] = _USUAL
    on_gpu: bool = False
    ranks: int = 1
    cold_repeats: int = 1
    needs_a_card: bool = False
    untraced_rows: tuple[str, ...] = ()  # Dynamo must not run in these, although traces are off.


def _job(title: str, arguments: str, *more_rows: str) -> Job:
    return Job(title, f"workload.py {arguments}", (*_USUAL, *more_rows))


def _on_gpu(job: Job, flags: str = "") -> Job:
    command = f"{job.command} --device=cuda {flags}"
    return job._replace(title=f"{job.title}, GPU", command=command, rows=_USUAL, on_gpu=True)


_GPT2 = _job("GPT-2", "gpt2 inference", *_RIVALS, "sampled", "traces, sampled")
_LLAMA = _job("Llama-32 training", "llama-32 training")
JOBS = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "generate": _job("`generate`", "llama generate"),
    "flux": _job("Flux", "flux inference"),
    "resnet": _job("ResNet", "resnet inference"),
    # Its cold runs are repeated, since they show most clearly what a miss costs.
    "breaks": _job("25 graphs", "breaks inference", "unknown program")._replace(cold_repeats=2),
    "fsdp": _job("FSDP2", "llama fsdp --compile=blocks")._replace(ranks=2),
    "gpt2-gpu": _on_gpu(_GPT2),
    "llama-gpu": _on_gpu(_LLAMA),
    "gpt2-autotune": _on_gpu(
        _GPT2._replace(title="GPT-2, `max-autotune`", needs_a_card=True), "--mode=max-autotune"
    ),
    "llama-autotune": _on_gpu(
        _LLAMA._replace(title="Llama-32, `max-autotune`", needs_a_card=True), "--mode=max-autotune"
    ),
    "vllm": Job(
        "vLLM", "vllm_job.py 32", _USUAL[:-1], on_gpu=True, untraced_rows=("cachekit, empty",)
    ),
    "edit": Job("whole model", "workload.py llama-32 inference", _EDITED),
    "edit-blocks": Job("each block", "workload.py llama-32 inference --compile=blocks", _EDITED),
    "edit-regions": Job("regions", "workload.py llama-32 inference --compile=regions", _EDITED),
}
