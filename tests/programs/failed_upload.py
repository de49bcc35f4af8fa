"""A child, started in the way that the first argument names, uploads to a store that is down."""

import multiprocessing
import sys

from children import save
from probe import report

import cachekit


def upload(answers):
    cachekit.enable(sys.argv[2])
    save("child")
    answers.put([cachekit.flush(), cachekit.flush()])


if __name__ == "__main__":
    cachekit.enable(sys.argv[2])
    context = multiprocessing.get_context(sys.argv[1])
    answers = context.Queue()
    context.Process(target=upload, args=[answers]).start()
    report(flushes=answers.get(timeout=120))
