"""Shows that a package which is imported and not used costs a plain model no hit and no time.

Each package is imported before a small transformer is compiled and trained for one step.
"""

import argparse
import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path

from scripts.bench.tables import publish, table
from scripts.machines import PROJECT, Machine, Run

# A package that loads its parts lazily is imported by one that has code.
MODULES = (
    *("transformers.models.llama.modeling_llama", "diffusers.models.unets", "peft", "accelerate"),
    *("timm", "torchao.quantization", "torch_geometric", "lightning", "deepspeed"),
    *("liger_kernel.transformers", "tensordict", "einops.layers.torch"),
)
_PROGRAM = """
import importlib, sys, time, torch, probe
importlib.import_module(sys.argv[1])
model = torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
started = time.perf_counter()
torch.compile(model)(torch.ones(2, 4, 16)).sum().backward()
probe.report(seconds=time.perf_counter() - started)
"""
_OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1")
_LAYERS = ("trace", "aot", "fx", "cpp")
_COLUMNS = (
    *("package", "hits on an empty machine", "misses", "builds"),
    *("warm disk, first step", "stock's", "whole process / stock's"),
)


def _run(machine: Machine, module: str, **env: str) -> Run:
    return machine.finish(machine.start(["-c", _PROGRAM, module], **env))


def _row(module: str, root: Path, disks: tuple[Machine, Machine], repeats: int) -> list[str]:
    ours, stock = disks
    cached = {"CACHEKIT_URL": str(root / "store")}
    _run(ours, module, **cached, CACHEKIT_TRACES="1")
    reader = _run(Machine(root / module, _OFFLINE), module, **cached, CACHEKIT_TRACES="1")
    turns = [(_run(ours, module, **cached), _run(stock, module)) for _ in range(repeats)]
    if not all(run.report["torch"].get("autograd_cache_hit") for turn in turns for run in turn):
        raise RuntimeError(f"beside {module}, a warm disk has missed")
    first, whole = (
        [statistics.median(map(seconds, side)) for side in zip(*turns, strict=True)]
        for seconds in (lambda run: run.report["seconds"], lambda run: run.seconds)
    )
    stats = reader.report["cachekit"]
    return [
        module.partition(".")[0],
        ", ".join(f"`{kind}`" for kind in _LAYERS if reader.count(kind, "hits")),
        str(stats["misses"] + stats["bypasses"] + stats["skips"]),
        str(sum(" -o " in command for command in reader.compiler_runs)),
        *(f"{seconds:.1f} s" for seconds in first),
        f"{whole[0] / whole[1]:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of each start from a warm disk")
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    options = parser.parse_args()
    if missing := [it for it in MODULES if not importlib.util.find_spec(it.partition(".")[0])]:
        parser.error(f"{missing[0]} is not installed; `make idle-packages` installs each")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        disks = Machine(root / "ours", _OFFLINE), Machine(root / "stock", _OFFLINE)
        _run(disks[1], "torch")
        rows = []
        for module in MODULES:
            rows.append(_row(module, root, disks, options.repeats))
            print(*rows[-1], sep="; ", file=sys.stderr)
    print(text := table(list(_COLUMNS), rows))
    if options.publish:
        publish("idle-packages", text + "\n", PROJECT / "docs" / "support.md")


if __name__ == "__main__":
    main()
