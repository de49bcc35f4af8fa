"""`cachekit` and `python -m cachekit`."""

import atexit
import gc


def run() -> None:
    # A short command is mostly imports, which make many objects and no garbage.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    from cachekit.cli import main

    main()


if __name__ == "__main__":
    run()
