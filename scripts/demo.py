"""Compile GPT-2 on one empty "machine", then start it warm on a second one."""

import os
import sys
import tempfile
from pathlib import Path

from cachekit.messages import redact_url
from scripts.machines import Machine, Run


def run_machine(title: str, root: Path, settings: dict[str, str]) -> Run:
    print(f"\n{title}", flush=True)
    terminal = sys.stdout.isatty()

    def tick(seconds: float, compiler_runs: int) -> None:
        if terminal or (int(seconds) and int(seconds) % 10 == 0):
            line = f"  working: {seconds:.0f} s, {compiler_runs} compiler runs"
            print(line, end="\r" if terminal else "\n", flush=True)

    machine = Machine(root, settings)
    run = machine.finish(machine.start(["workload.py", "gpt2", "inference"]), tick=tick)
    verdict = "yes" if run.report["agrees_with_eager"] else "NO"
    print(f"  first step         {run.report['first_step_seconds']:.1f} s".ljust(50))
    print(f"  compiler runs      {len(run.compiler_runs)}")
    print(f"  agrees with eager  {verdict} (relative error {run.report['relative_error']:.0e})")
    for message in run.messages:
        print(f"  {message}")
    return run


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="cachekit-demo-") as folder:
        root = Path(folder)
        settings = {k: v for k, v in os.environ.items() if k.startswith("CACHEKIT_") and v.strip()}
        url = settings.setdefault("CACHEKIT_URL", str(root / "store"))
        if ":" not in url:  # Each machine has a home and a working folder of its own.
            settings["CACHEKIT_URL"] = os.path.abspath(os.path.expanduser(url))
        print(f"A 6-layer GPT-2 with random weights. The store is {redact_url(url)}")
        first = run_machine("Machine A: empty folders", root / "a", settings)
        second = run_machine("Machine B: empty folders, the same script", root / "b", settings)

    if not (first.report["agrees_with_eager"] and second.report["agrees_with_eager"]):
        print("\nA compiled result differs from eager.")
        return 1
    if second.compiler_runs:
        print("\nMachine B had to compile. The messages above say why.")
        return 1
    if first.compiler_runs:
        ratio = first.report["first_step_seconds"] / second.report["first_step_seconds"]
        print(f"\nMachine B ran no compiler, and reached its first step {ratio:.1f} times sooner.")
    else:
        print("\nThe store already held this model, so neither machine ran a compiler.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
