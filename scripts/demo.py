"""Compile GPT-2 on one empty "machine", then start it warm on a second one."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from cachekit.util.messages import redact_url
from scripts.machines import Machine, Run
from scripts.nullgpu import build, device_log

_MACHINES = {"a": "Machine A: empty folders", "b": "Machine B: empty folders, the same script"}
_NOT_EXECUTED = """\
This is a null GPU. Real Triton kernels are compiled, loaded, tuned and launched, but
no kernel is executed: there are no results, and the tuning's timings are made up."""


def run_machine(title: str, machine: Machine, arguments: list[str]) -> Run:
    print(f"\n{title}", flush=True)
    terminal = sys.stdout.isatty()

    def tick(seconds: float, compiler_runs: int) -> None:
        if terminal or (int(seconds) and int(seconds) % 10 == 0):
            line = f"  working: {seconds:.0f} s, {compiler_runs} compiler runs"
            print(line, end="\r" if terminal else "\n", flush=True)

    run = machine.finish(machine.start(["workload.py", "gpt2", "inference", *arguments]), tick=tick)
    print(f"  first step         {run.report['first_step_seconds']:.1f} s".ljust(50))
    print(f"  compiler runs      {len(run.compiler_runs)}")
    return run


def on_the_cpu(title: str, root: Path, settings: dict[str, str]) -> tuple[Run, object]:
    """With what the two machines must have in common."""
    run = run_machine(title, Machine(root, settings), [])
    agrees = run.report["agrees_with_eager"]
    verdict = "yes" if agrees else "NO"
    print(f"  agrees with eager  {verdict} (relative error {run.report['relative_error']:.0e})")
    return run, agrees


def on_a_null_gpu(title: str, root: Path, settings: dict[str, str]) -> tuple[Run, object]:
    log = root / "gpu.log"
    machine = Machine(root, {**settings, **build.environment(), "NULLGPU_LOG": str(log)})
    run = run_machine(title, machine, ["--device", "cuda"])
    events = device_log.read(log)
    # A kernel's last launch is with the binary that won its tuning.
    binaries = {event["name"]: event["cubin"] for event in events if event["event"] == "launch"}
    print(f"  benchmark timings  {sum(event['event'] == 'timing' for event in events)}")
    print(f"  Triton kernels     {len(binaries)} loaded and launched, none executed")
    return run, binaries


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--null-gpu", action="store_true", help="show the Triton path")
    null_gpu = parser.parse_args().null_gpu
    if null_gpu and (reason := build.why_unavailable()):
        parser.exit(1, f"The null GPU {reason}.\n")
    play, runs, outcomes = on_a_null_gpu if null_gpu else on_the_cpu, [], []
    with tempfile.TemporaryDirectory(prefix="cachekit-demo-") as folder:
        root = Path(folder)
        settings = {k: v for k, v in os.environ.items() if k.startswith("CACHEKIT_") and v.strip()}
        url = settings.setdefault("CACHEKIT_URL", str(root / "store"))
        if ":" not in url:  # Each machine has a home and a working folder of its own.
            settings["CACHEKIT_URL"] = os.path.abspath(os.path.expanduser(url))
        print(f"A 6-layer GPT-2 with random weights. The store is {redact_url(url)}")
        if null_gpu:
            print(_NOT_EXECUTED)
        for name, title in _MACHINES.items():
            run, outcome = play(title, root / name, settings)
            print("".join(f"  {message}\n" for message in run.messages), end="")
            runs.append(run)
            outcomes.append(outcome)

    first, second = runs
    if not outcomes[0] or outcomes[0] != outcomes[1]:
        wrong = "B launched other binaries than A" if null_gpu else "A result differs from eager"
        print(f"\n{wrong}.")
        return 1
    if second.compiler_runs:
        print("\nMachine B had to compile. The messages above say why.")
        return 1
    if first.compiler_runs:
        ratio = first.report["first_step_seconds"] / second.report["first_step_seconds"]
        print(f"\nMachine B ran no compiler, and reached its first step {ratio:.1f} times sooner.")
    else:
        print("\nThe store already held this model, so neither machine ran a compiler.")
    if null_gpu:
        print("It launched the very binaries that machine A did. No kernel was executed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
