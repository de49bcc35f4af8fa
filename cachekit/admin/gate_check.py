"""Judges a gated job by its records. A job without a cache leaves none, and may well exit 0."""

import glob
import json
from collections.abc import Iterator
from pathlib import Path


def problems(pattern: str) -> Iterator[str]:
    paths = glob.glob(glob.escape(pattern).replace("{rank}", "*").replace("{pid}", "*"))
    if not paths:
        yield f"{pattern}: there is no record, so the job did not use the cache."
    for path in sorted(paths):
        try:
            record = json.loads(Path(path).read_bytes())
            yield from (f"{path}: {failure}" for failure in record["gate"]["failures"])
            if not record["gate"]["on"]:
                yield f"{path}: the job ran without CACHEKIT_REQUIRE_WARM."
            elif not record["hits"] and not record["gate"]["failures"]:
                yield f"{path}: the job loaded nothing from the cache. Was its disk empty?"
        except (OSError, ValueError, KeyError, TypeError) as error:
            yield f"{path}: it is not the record of a run of this release ({error!r})."
