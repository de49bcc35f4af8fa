"""`cachekit` and `python -m cachekit`."""

import gc


def run() -> None:
    # A short command is mostly imports, which make many objects and no garbage.
    gc.set_threshold(500_000)
    from cachekit.cli import main

    main()


if __name__ == "__main__":
    run()
