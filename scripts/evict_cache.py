#!/usr/bin/env python3
"""`cachekit evict`."""

import sys

from cachekit.cli import main

if __name__ == "__main__":
    main(["evict", *sys.argv[1:]])
