"""Makes a virtual environment with the JITs, on top of the one that runs this.

Most of them pin a torch of their own and many GB of kernels, so they get only what the jobs import.
"""

import argparse
import subprocess
from pathlib import Path

from scripts.stacks.vllm_environment import create

_WITHOUT_REQUIREMENTS = (
    *("flashinfer-python==0.7.8", "sglang==1.0.1", "sgl-deep-gemm==0.2.5", "tilelang==0.1.16"),
    *("helion==1.5.1", "torch-c-dlpack-ext==0.1.5", "nvidia-cutlass-dsl==4.9.0", "vllm==0.33.0"),
    *(f"nvidia-cutlass-dsl-libs-{part}==4.9.0" for part in ("base", "core", "cu13")),
)
_OTHERS = (
    *("aiohttp", "cloudpickle", "deepspeed", "einops", "filecheck", "meteorjson>=3.13,<4"),
    *("ml-dtypes", "msgspec", "nvidia-ml-py", "portalocker", "psutil", "pybase64", "pyzmq"),
    *("scikit-learn", "tabulate", "z3-solver==4.15.4.0"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    install, _ = create(parser.parse_args().folder.resolve())
    subprocess.run([*install, "--no-deps", *_WITHOUT_REQUIREMENTS], check=True)
    subprocess.run([*install, "--no-warn-conflicts", *_OTHERS], check=True)


if __name__ == "__main__":
    main()
