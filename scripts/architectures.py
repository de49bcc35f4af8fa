"""Which small transformers start from a stored trace on an empty machine. Prints Markdown."""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.machines import Machine
from scripts.models import ARCHITECTURES

HEADER = """\
| model | calls traced: writer, reader | reader's compiler runs | agrees with eager | refusals |
|---|---|---|---|---|"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    models = parser.parse_args().models
    all_agree = True
    print(HEADER, flush=True)
    for model in models:
        with tempfile.TemporaryDirectory(prefix="cachekit-") as folder:
            settings = {"CACHEKIT_URL": f"{folder}/store", "CACHEKIT_TRACES": "1"}
            writer, reader = (
                Machine(Path(folder, name), settings).run(["workload.py", model, "inference"])
                for name in ("writer", "reader")
            )
        agrees = reader.report["agrees_with_eager"]
        all_agree = all_agree and agrees
        cells = (
            model,
            f"{writer.report['calls_traced']}, {reader.report['calls_traced']}",
            str(len(reader.compiler_runs)),
            "yes" if agrees else "NO",
            ", ".join(writer.count("trace", "skip_reasons")) or "none",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(not all_agree)


if __name__ == "__main__":
    sys.exit(main())
