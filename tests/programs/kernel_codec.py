"""`cachekit.dumps` of compiled kernels into Redis, and `cachekit.loads` of them."""

import sys
import threading

import real_kernels
import redis
from probe import report
from torch._inductor import config

import cachekit

role, url = sys.argv[1:]
client = redis.Redis.from_url(url, protocol=2)
findings = {}

for factor, name in enumerate(["static", "not static", "new locks"]):
    if role == "write":
        with config.patch(use_static_triton_launcher=name != "not static"):
            kernel = real_kernels.compiled(factor=factor)
        if name == "new locks":  # As the next release of Triton or torch might add them.
            deep = kernel.compile_results[0]
            deep.kernel.extras = {"guards": [threading.Lock()]}
            deep.config.owner_lock = kernel.lock
            kernel.fn._brand_new_lock = threading.RLock()
        live = [kernel, kernel.fn, *(result.kernel for result in kernel.compile_results)]
        before = [dict(vars(part)) for part in live]
        with kernel.lock:  # As if another thread were inside it.
            client.set(name, cachekit.dumps(kernel))
        for part, fields in zip(live, before, strict=True):
            assert vars(part).keys() == fields.keys()
            assert all(vars(part)[field] is value for field, value in fields.items())
    else:
        kernel = cachekit.loads(client.get(name))
        if name == "new locks":
            deep = kernel.compile_results[0]
            assert real_kernels.works(deep.kernel.extras["guards"][0])
            assert real_kernels.works(kernel.fn._brand_new_lock)
            assert deep.config.owner_lock is kernel.lock
        assert kernel.fn.fn is None
        reloaded = kernel._reload_kernel().fn  # On demand, from the source that came along.
        assert callable(reloaded.fn) and reloaded.cache_key == kernel.fn.cache_key
        kernel = cachekit.loads(cachekit.dumps(kernel))  # It can travel on.
    findings[name] = real_kernels.describe(kernel)
report(**findings)
