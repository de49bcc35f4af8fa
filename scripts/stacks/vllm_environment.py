"""Makes a virtual environment with vLLM, on top of the one that runs this.

vLLM pins its own torch and several GB of kernel libraries, none of which the null GPU can use. So
it gets our torch, and only the rest of what it requires.
"""

import argparse
import importlib.metadata
import subprocess
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

_LEFT_OUT = (
    *("torch", "pynvvideocodec", "flashinfer", "apache-tvm", "tilelang", "nvidia-", "quack"),
    *("tokenspeed", "humming", "fastsafetensors", "instanttensor"),
)


def create(folder: Path) -> tuple[list[str], Path]:
    """Return the command that installs into the new environment, and the folder of its packages."""
    venv.create(folder, with_pip=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    ours = sysconfig.get_path("purelib")
    (packages / "underlying.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
    return [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet"], packages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("release")
    options = parser.parse_args()
    install, packages = create(options.folder.resolve())
    subprocess.run([*install, "--no-deps", f"vllm=={options.release}"], check=True)
    (vllm,) = importlib.metadata.distributions(name="vllm", path=[str(packages)])
    wanted = [
        str(requirement)
        for requirement in map(Requirement, vllm.requires or ())
        if not requirement.name.lower().startswith(_LEFT_OUT)
        and (not requirement.marker or requirement.marker.evaluate({"extra": ""}))
    ]
    subprocess.run([*install, "--no-warn-conflicts", *wanted], check=True)


if __name__ == "__main__":
    main()
