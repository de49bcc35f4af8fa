"""Turn the cache on in the way that the first argument names; compile here and in a worker."""

import importlib.util
import os
import sys

way, url = sys.argv[1:]
if way == "enable-before":
    import cachekit

    cachekit.enable(url)

from torch._inductor import config  # noqa: E402
from torch._inductor.async_compile import AsyncCompile  # noqa: E402

if way == "config":
    config.fx_graph_remote_cache = True
if importlib.util.find_spec("triton"):
    # Started first: a worker then cannot have learnt the settings from its environment.
    AsyncCompile.process_pool().submit(os.getpid).result()
if way == "enable-after":
    import cachekit

    cachekit.enable(url)

import matmul  # noqa: E402
from probe import report  # noqa: E402

matmul.step()
in_worker = None
if importlib.util.find_spec("triton"):
    import hand_written

    in_worker = AsyncCompile.process_pool().submit(hand_written.build, "90").result()
report(in_worker=in_worker)
