"""The entry of one benchmark's result."""

import json
from typing import Any

from cachekit import Files

_FILE = "value.json"


def encode(value: object) -> Files:
    return {_FILE: json.dumps(value).encode()}


def decode(files: Files) -> Any:
    return json.loads(files[_FILE])
