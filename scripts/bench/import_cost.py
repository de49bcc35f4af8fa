"""How long `import torch` takes with cachekit configured, and where it is not installed."""

import sysconfig
import tempfile
import venv
from pathlib import Path

from scripts.machines import Machine

# The last act of `import torch` is to load its extensions. That is timed apart as well, since the
# whole import varies from run to run by far more than this part takes.
_PROGRAM = """
import sys, time, probe
started = time.perf_counter()
import torch
imported = time.perf_counter()
torch._import_device_backends()
ended = time.perf_counter()
probe.report(seconds=[ended - started, ended - imported], loaded="cachekit.runtime" in sys.modules)
"""


def _linked_environment(root: Path, *, with_cachekit: bool) -> str:
    venv.create(root)
    (packages,) = root.glob("lib/python*/site-packages")
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if with_cachekit or "cachekit" not in item.name:
            (packages / item.name).symlink_to(item)
    return str(root / "bin" / "python")


def measure(pairs: int) -> dict[str, list[list[float]]]:
    seconds: dict[str, list[list[float]]] = {"configured": [], "not installed": []}
    with tempfile.TemporaryDirectory(prefix="cachekit-") as folder:
        machines = {}
        for number, name in enumerate(seconds):
            root = Path(folder, str(number))
            python = _linked_environment(root / "venv", with_cachekit=name == "configured")
            machines[name] = Machine(root, {"CACHEKIT_URL": str(root / "store")}, python)
        for _ in range(pairs):
            for name, machine in machines.items():
                report = machine.run(["-c", _PROGRAM], TORCH_DEVICE_BACKEND_AUTOLOAD="0").report
                if report["loaded"] != (name == "configured"):
                    raise RuntimeError(f"the environment is not as its name says: {name}")
                seconds[name].append(report["seconds"])
    return seconds
