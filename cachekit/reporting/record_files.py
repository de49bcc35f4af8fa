"""The records of runs as JSON files, which `CACHEKIT_REPORT` names."""

import glob
import json
import re
from pathlib import Path

from cachekit.reporting.run_record import Record
from cachekit.util.messages import error_text, warn_once

_PLACEHOLDER = re.compile(r"\{(rank|pid|id)\}")


def write(pattern: str, record: Record) -> None:
    path = Path(_PLACEHOLDER.sub(lambda field: str(record[field[1]]), pattern))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Whoever polls for the file must never see half of it.
        temporary = path.with_name(f".{path.name}.{record['id']}")
        temporary.write_text(json.dumps(record, indent=2) + "\n")
        temporary.replace(path)
    except OSError as error:
        warn_once("report", f"cannot write CACHEKIT_REPORT to {path} ({error_text(error)}).")


def matching(pattern: str) -> list[str]:
    """A placeholder stands for any text, and a folder for all the JSON files below it."""
    paths = glob.glob(_PLACEHOLDER.sub("*", glob.escape(pattern)))
    return sorted(
        str(file)
        for path in map(Path, paths)
        for file in (path.rglob("*.json") if path.is_dir() else [path])
    )
