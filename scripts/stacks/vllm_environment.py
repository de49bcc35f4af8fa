"""Makes a virtual environment with vLLM, on top of the one that runs this.

vLLM pins its own torch and several GB of kernel libraries, most of which the null GPU cannot use.
So it gets our torch, FlashInfer, and what it requires beside such libraries.
"""

import argparse
import importlib.metadata
import subprocess
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

_LEFT_OUT = (
    *("torch", "pynvvideocodec", "tilelang", "nvidia-", "quack", "tokenspeed", "humming"),
    *("fastsafetensors", "instanttensor"),
)
_NEEDS_CUTE = (
    "0.34."  # It imports CuTe DSL for any model, and the others only use it if it is there.
)
_FOR_FLASHINFER = ("nvidia-ml-py", "tabulate")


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
    required = [
        requirement
        for requirement in map(Requirement, vllm.requires or ())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""})
    ]
    # With their requirements, these would bring the rest of the kernel libraries.
    pins = {it.name: it.specifier for it in required}
    alone = [f"flashinfer-python{pins['flashinfer-python']}"]
    if options.release.startswith(_NEEDS_CUTE):
        parts = ("", "-libs-base", "-libs-core", "-libs-cu13")
        alone += [f"nvidia-cutlass-dsl{part}{pins['nvidia-cutlass-dsl']}" for part in parts]
        alone += [f"quack-kernels{pins['quack-kernels']}"]
    others = (it for it in required if not it.name.lower().startswith((*_LEFT_OUT, "flashinfer")))
    subprocess.run([*install, "--no-deps", *alone], check=True)
    subprocess.run(
        [*install, "--no-warn-conflicts", *map(str, others), *_FOR_FLASHINFER], check=True
    )


if __name__ == "__main__":
    main()
