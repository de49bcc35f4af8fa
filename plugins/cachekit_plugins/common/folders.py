"""Fetched files, written into the folders of Inductor and Triton on this machine."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping

_MARKER = ".cachekit-fetched-"


def write_file(path: str, content: bytes) -> None:
    """Afterwards `path` holds `content`, whatever it held before, and never a part of it."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == content:
            return
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # The temporary file lies outside the folder, since Inductor bundles all that it finds inside.
    temporary = f"{folder}.{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "xb") as new:
            new.write(content)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def distrust(kernel_folder: str, signer: str) -> None:
    """With a secret, empty a Triton folder that a job without this secret has fetched into."""
    if not signer:
        return
    with contextlib.suppress(FileNotFoundError):
        markers = {name for name in os.listdir(kernel_folder) if name.startswith(_MARKER)}
        if markers - {_MARKER + signer}:
            shutil.rmtree(kernel_folder, ignore_errors=True)
            os.makedirs(kernel_folder, exist_ok=True)


def mark_fetched(kernel_folder: str, signer: str) -> None:
    write_file(os.path.join(kernel_folder, _MARKER + signer), b"")


def write_kernel_files(
    kernel_folder: str, signer: str, files: Mapping[str, bytes]
) -> dict[str, str]:
    """Returns the path of each file."""
    if any(os.path.basename(name) != name for name in files):
        raise ValueError("a kernel's file name is a path")
    distrust(kernel_folder, signer)
    mark_fetched(kernel_folder, signer)
    paths = {name: os.path.join(kernel_folder, name) for name in files}
    for name, path in paths.items():
        write_file(path, files[name])
    return paths


def write_kernel_group(
    kernel_folder: str, signer: str, files: Mapping[str, bytes]
) -> dict[str, str]:
    """Write all stages of one compile, and last the list by which Triton finds them."""
    (metadata,) = (name for name in files if name.endswith(".json"))
    paths = write_kernel_files(kernel_folder, signer, files)
    listing = json.dumps({"child_paths": paths}).encode()
    write_file(os.path.join(kernel_folder, f"__grp__{metadata}"), listing)
    return paths


def read_files(paths: Mapping[str, str]) -> dict[str, bytes]:
    files = {}
    for name, path in paths.items():
        with open(path, "rb") as file:
            files[name] = file.read()
    return files
