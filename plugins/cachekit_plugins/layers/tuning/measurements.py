"""What the results of benchmarks have in common: their kind, and the form of their entries."""

import json
import sys
from typing import Any

from cachekit import Files, Kind, Stage
from cachekit_plugins.layers.safety import rank_sync

_FILE = "value.json"


def kind(name: str, stage: Stage, *depends_on: str, is_long: bool = False) -> Kind:
    def may_wait() -> bool:
        if stage is Stage.CHOOSING and not rank_sync.may_wait():
            return False
        # The benchmark would wait for queued work too, but with the lease that a peer may need.
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            for index in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
                torch.cuda.synchronize(index)
        return True

    return Kind(
        name,
        depends_on,
        stage,
        may_wait,
        is_explained=is_long,
        is_for_gpu=is_long or stage is Stage.TUNING,
        may_take_hours=is_long,
    )


TIMING = kind("timing", Stage.CHOOSING, "torch", "gpu", "cpu_speed")


def encode(value: object) -> Files:
    return {_FILE: json.dumps(value).encode()}


def decode(files: Files) -> Any:
    return json.loads(files[_FILE])
