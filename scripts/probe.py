"""Imported by the programs that run on a `Machine`, to hand their findings back."""

import json
import os
import sys
from typing import Any


def report(**findings: Any) -> None:
    """Adds torch's counters, and cachekit's if it is loaded. Neither is imported for this."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        findings["torch"] = {**dynamo.counters["inductor"], **dynamo.counters["aot_autograd"]}
    if runtime := sys.modules.get("cachekit.runtime"):
        runtime.flush()
        findings["cachekit"] = runtime.stats()
    with open(os.environ["MACHINE_REPORT"], "w") as file:
        json.dump(findings, file)
