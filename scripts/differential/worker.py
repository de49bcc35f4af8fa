"""One machine's part in the run: each program in a fork of its own, with empty folders."""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import cachekit
from scripts.differential import programs, states
from scripts.probe import report

_LONGEST_PROGRAM_SECONDS = 600
_JOB = json.loads(sys.argv[1])
_CHOSEN = programs.choose(_JOB["programs"], _JOB["seed"])


def play(number: int) -> dict[str, Any]:
    what, before, after = states.pair(number, _JOB["seed"])
    state, name = after if _JOB["changed"] else before, programs.name_of(_CHOSEN[number])
    torch.compiler.config.cache_key_tag = name  # So that only its own writer can serve it.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        cachekit.enable(traces=state.traces)
        try:
            outcome: object = programs.run(_CHOSEN[number], state)
        except Exception as error:  # noqa: BLE001 - stock torch must then raise it too
            outcome = f"raises {type(error).__name__}"
        cachekit.flush()
    return {"name": f"{name} ({what})", "outcome": outcome, "stats": cachekit.stats()}


def main() -> None:
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.fallback_by_default = not _JOB["codegen"]
    # Once, what each first compile would set up.
    with torch.compiler.config.patch(cache_key_tag=str(Path.cwd())):
        torch.compile(lambda x: x.sin())(torch.ones(2))
    cachekit.flush()
    gc.freeze()  # Or each fork would go through all of torch's objects, and copy their pages.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        pending = [pool.apply_async(play, [number]) for number in range(len(_CHOSEN))]
        report(results=[task.get(_LONGEST_PROGRAM_SECONDS) for task in pending])


if __name__ == "__main__":
    main()
