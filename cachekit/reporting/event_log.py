"""`CACHEKIT_LOG`: one line for each lookup, upload and fault."""

import json
import os
import sys
from datetime import datetime, timezone

from cachekit.api.events import Event
from cachekit.util.messages import error_text, warn_once


def format_line(event: Event) -> str:
    """Values are written as JSON, so a name can neither break the line nor drive a terminal."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    fields = {name: value for name, value in vars(event).items() if value and name != "type"}
    pairs = " ".join(f"{name}={json.dumps(value)}" for name, value in fields.items())
    return f"{now} cachekit[{os.getpid()}] {event.type} {pairs}\n"


def write(destination: str, event: Event) -> None:
    line = format_line(event)
    try:
        if destination in ("stderr", "stdout"):
            print(line, end="", file=getattr(sys, destination), flush=True)
        else:
            # One append for each line lets ranks, forks and compile workers share the file.
            with open(destination, "a") as file:
                file.write(line)
    except (OSError, ValueError) as error:
        warn_once("log", f"cannot write CACHEKIT_LOG to {destination} ({error_text(error)}).")
