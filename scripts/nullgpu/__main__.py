"""`python -m scripts.nullgpu COMMAND...` runs a command on a null GPU."""

import argparse
import os

from scripts.nullgpu import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="90", help="an architecture for each, as in 90,90")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command")
    if reason := build.why_unavailable():
        parser.exit(1, f"The null GPU {reason}.\n")
    environment = {**os.environ, **build.environment(options.devices)}
    os.execvpe(options.command[0], options.command, environment)


main()
