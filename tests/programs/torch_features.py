"""torch's own cache features, one after another in one process. Reports the counters of each."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import torch
from probe import report
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import cachekit

archive = Path(sys.argv[1])
findings = {}


def function(x):
    return x.cos() + 1


def totals():
    """Without the ISA probes, whose number depends on the host's CPU."""
    kinds = [counts for kind, counts in cachekit.stats()["kinds"].items() if kind != "isa_probe"]
    return {total: sum(kind[total] for kind in kinds) for total in ("hits", "misses", "uploads")}


def run(name, context=None, **options):
    torch._dynamo.reset()
    counters.clear()
    before = totals()
    x = torch.randn(16)
    with context or contextlib.nullcontext():
        torch.testing.assert_close(torch.compile(function, options=options)(x), function(x))
    cachekit.flush()
    findings[name] = {
        "graph_hit": counters["aot_autograd"]["autograd_cache_hit"] == 1,
        **{total: count - before[total] for total, count in totals().items()},
    }


def move_cache_folder():
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])


if archive.exists():
    torch.compiler.load_cache_artifacts(archive.read_bytes())
    run("from the archive")
else:
    run("first")
    run("fresh_cache", fresh_cache())
    torch.compiler._cache.CacheArtifactManager.clear()
    folder = move_cache_folder()
    run("moved folder")
    archive.write_bytes(torch.compiler.save_cache_artifacts()[0])  # Of a hit in the store.
    findings["files"] = sorted({path.suffix or path.name for path in folder.glob("*/*")})
    findings["folders"] = sorted(path.name for path in folder.iterdir() if any(path.iterdir()))
    run("tag", torch.compiler.config.patch(cache_key_tag="v2"))
    run("disabled", torch.compiler.config.patch(force_disable_caches=True))
    move_cache_folder()
    run("switched off", fx_graph_remote_cache=False)
    findings["fx reasons"] = cachekit.stats()["kinds"]["fx"]["bypass_reasons"]
report(**findings)
