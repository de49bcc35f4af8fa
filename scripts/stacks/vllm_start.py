"""Times the start of vLLM's engine on a null GPU: an empty machine against vLLM's warm disk."""

import argparse
import statistics
import tempfile
from pathlib import Path

from scripts.delayed_link import DelayedLink
from scripts.machines import Machine
from scripts.nullgpu import build
from scripts.redis_server import RedisServer


def _machine(root: Path, url: str = "") -> Machine:
    machine = Machine(root, build.environment() | ({"CACHEKIT_URL": url} if url else {}))
    machine.copy_in(Path(__file__).parent / "vllm_job.py")
    return machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def seconds(machine: Machine, *, must_be_warm: bool = True) -> float:
        run = machine.run(["vllm_job.py", str(options.layers)])
        if must_be_warm and (run.report["traced"] or any(" -o " in c for c in run.compiler_runs)):
            raise RuntimeError(f"{machine.root.name} was not warm:\n{run.stderr}")
        return float(run.report["seconds"])

    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder, "redis")) as server:
        url = DelayedLink(server.port, 0.02).url
        stock = _machine(Path(folder, "stock"))
        print(f"stock vLLM, cold: {seconds(stock, must_be_warm=False):.1f} s", flush=True)
        cold = seconds(_machine(Path(folder, "writer"), url), must_be_warm=False)
        print(f"with cachekit, cold: {cold:.1f} s", flush=True)
        ratios = []
        for number in range(options.repeats):
            warm, empty = seconds(stock), seconds(_machine(Path(folder, f"reader{number}"), url))
            print(f"warm disk: {warm:.1f} s; empty machine: {empty:.1f} s", flush=True)
            ratios.append(empty / warm)
    print(f"empty machine / warm disk: {statistics.median(ratios):.2f}")


main()
