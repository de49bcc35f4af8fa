"""Judges a gated job by its records. A job without a cache leaves none, and may well exit 0."""

import json
from collections.abc import Iterator
from pathlib import Path

from cachekit.errors import SettingsError
from cachekit.reporting import record_files


def problems(pattern: str) -> Iterator[str]:
    if "://" in pattern:
        raise SettingsError("check reads files, since a store holds the runs of other jobs too")
    paths = record_files.matching(pattern)
    if not paths:
        yield f"{pattern}: there is no record, so the job did not use the cache."
    for path in paths:
        try:
            record = json.loads(Path(path).read_bytes())
            yield from (f"{path}: {failure}" for failure in record["gate"]["failures"])
            if not record["gate"]["on"]:
                yield f"{path}: the job ran without CACHEKIT_REQUIRE_WARM."
            elif not record["hits"] and not record["gate"]["failures"]:
                yield f"{path}: the job loaded nothing from the cache. Was its disk empty?"
        except (OSError, ValueError, KeyError, TypeError) as error:
            yield f"{path}: it is not the record of a run of this release ({error!r})."
