#!/usr/bin/env python3
"""`cachekit ls`; or, given first, `show`, `stats` or `explain`."""

import sys

from cachekit.cli import main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    main(
        arguments
        if arguments[:1] in (["ls"], ["show"], ["stats"], ["explain"])
        else ["ls", *arguments]
    )
