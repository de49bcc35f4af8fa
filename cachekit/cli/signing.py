"""The command that makes a secret."""

import os
import secrets
import shlex
from typing import Annotated

import typer

from cachekit.cli import options, output
from cachekit.config import parsing
from cachekit.errors import CachekitError


def secret(file: Annotated[str, typer.Argument(metavar="FILE", help="A new file.")]) -> None:
    """Make a file with a new secret, with which jobs sign their entries."""
    path = options.parsed("FILE", parsing.file_path, file)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
            new.write(f"{secrets.token_hex(32)}\n")
    except OSError as error:  # An existing secret is never replaced: its entries would be lost.
        raise CachekitError(f"cannot create {path or repr(file)}: {error.strerror}") from None
    output.line(f"export CACHEKIT_SECRET_FILE={shlex.quote(path)}")
