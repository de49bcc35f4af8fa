import importlib.util

import pytest

from scripts.machines import PROJECT, Machine
from scripts.nullgpu import build

SECRET = "the fleet's own secret"


@pytest.fixture(scope="module")
def plain_replica(need, tmp_path_factory):
    """Makes empty machines whose `vllm_job.py` first imports a plugin with this `source`."""
    need("vllm", importlib.util.find_spec("vllm"))

    def make(store, source="", devices="90", **env):
        root = tmp_path_factory.mktemp("replica") / "machine"
        gpu = build.environment(devices) | {"NULLGPU_LOG": str(root / "gpu.log")}
        settings = {"CACHEKIT_URL": str(store), "CACHEKIT_SECRET": SECRET, "CACHEKIT_TIMEOUT": "30"}
        machine = Machine(
            root, gpu | settings | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "PLUGIN": "plugin"} | env
        )
        machine.copy_in(PROJECT / "scripts/stacks/vllm_job.py")
        (root / "work" / "plugin.py").write_text(source)
        return machine

    return make
