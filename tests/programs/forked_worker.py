"""Uses the store, and then compiles in a forked child."""

import multiprocessing

import torch._dynamo  # noqa: F401 - this turns the cache on

from cachekit import runtime


def work():
    import pointwise  # noqa: F401 - it compiles
    from probe import report

    report(**{"parent had used the store": was_asked})


cache = runtime._process.cache
cache.load(cache.key("test", "absent", lambda: ["absent"]), dict)
was_asked = runtime.stats()["miss_reasons"] == {"absent": 1} and runtime.flush()
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
assert child.exitcode == 0
