"""Installs the lowest version that pyproject.toml allows of each dependency, and runs the tests.

It runs those that need no torch. Pass `--python` to try another Python too.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path

from scripts.machines import PROJECT

_EXTRAS = ("s3", "gcs", "azure")
_TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis", "fakeredis[lua]", "prometheus-client")
_TESTS = (
    *("tests/cli", "tests/config", "tests/engine", "tests/format/test_entry.py", "tests/reporting"),
    *("tests/storage", "tests/stores", "tests/test_plugin_manager.py"),
)


def lowest() -> list[str]:
    """Return a pin for the floor of each dependency, and of those of the stores' extras."""
    pins = []
    for requirement in requires("inductor-cachekit") or ():
        package, _, marker = requirement.partition(";")
        extra = re.search(r"extra == .(\w+)", marker)
        if not extra or extra[1] in _EXTRAS:
            pins.append(package.replace(">=", "==") + ("" if extra or not marker else f";{marker}"))
    return pins


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    options, for_pytest = parser.parse_known_args()
    print("Installing", *lowest(), flush=True)
    with tempfile.TemporaryDirectory(prefix="cachekit-") as folder:
        subprocess.run([options.python, "-m", "venv", folder], check=True)
        python = str(Path(folder) / "bin" / "python")
        install = ["install", "--quiet", "--editable", str(PROJECT), *lowest(), *_TEST_TOOLS]
        subprocess.run([python, "-m", "pip", *install], check=True)
        pytest = ["-m", "pytest", "-q", "-n", "auto", "-m", "not compiles", *for_pytest, *_TESTS]
        return subprocess.run([python, *pytest], cwd=PROJECT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
