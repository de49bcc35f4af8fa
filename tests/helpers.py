"""Shorthand for using a `Cache` directly, and for judging a machine's run."""

import importlib.metadata
import re
import sys

import pytest
from packaging.version import Version

from cachekit import Layer, hookimpl
from cachekit.admin.inspection import open_entry, recent_misses
from cachekit.admin.target import Target
from cachekit.cli import main

FILES = {"kernel.bin": b"\x7fELF" + bytes(range(256)) * 4}
TORCH = Version(importlib.metadata.version("torch")).release[:2]
# This is the name of the graph in `programs/served.py`. Python 3.10's code does not know its class.
SERVED = "Sequential.forward" if sys.version_info >= (3, 11) else "forward"


def key_of(cache, name="example"):
    return cache.key("test", name, lambda: [name])


def save(cache, name="example", files=FILES, seconds=1.0):
    cache.save(key_of(cache, name), lambda: files, seconds)
    return cache.flush()


def load(cache, name="example"):
    return cache.load(key_of(cache, name), dict)


def save_variant(cache, guards):
    cache.save(key_of(cache).for_guards(guards), lambda: {"guards": guards.encode()}, 1.0)
    return cache.flush()


def load_variant(cache, guards):
    with cache.lookup("test") as lookup:
        found = lookup.find_variant(key_of(cache), lambda e: e.files["guards"] == guards.encode())
    return found and found.files["guards"].decode()


def counters(cache):
    return cache.session.reporter.counters.snapshot()


def graph_counts(run):
    """torch's own (AOTAutograd hits, FX hits, misses of either)."""
    counts = run.report["torch"]
    misses = counts.get("autograd_cache_miss", 0) + counts.get("fxgraph_cache_miss", 0)
    return counts.get("autograd_cache_hit", 0), counts.get("fxgraph_cache_hit", 0), misses


def by_kind(run, counter):
    """For the graphs and their C++. How many ISA probes torch runs depends on the host's CPU."""
    return [run.count(kind, counter) for kind in ("aot", "fx", "cpp")]


def assert_warm(run):
    aot_hits, fx_hits, misses = graph_counts(run)
    assert run.compiler_runs == []
    assert aot_hits > 0 and fx_hits > 0 and misses == 0, run.report
    assert run.warnings == []
    assert "_config_module.py" not in run.stderr  # torch's warning that we read an old setting.


def latest_causes(url, kind=""):
    misses = recent_misses(Target.open(str(url)), 32 if kind else 1)
    return next(
        explanation for explanation in misses if f":{kind}" in explanation.miss.key
    ).causes()


def evict(url, *options):
    with pytest.raises(SystemExit, match="0"):
        main(["evict", "--url", str(url), "--yes", *options])


def stored_bytes(url):
    """The files of all entries, one after the other."""
    target = Target.open(str(url))
    entries = [open_entry(target, key).entry for key in target.keys()]  # noqa: SIM118
    return b"".join(file for entry in entries for file in entry.files.values())


def declaring(kind):
    """A plugin whose only layer declares this kind."""

    class Plugin:
        @hookimpl
        def cachekit_layers(self):
            return [Layer(kind.name, kinds=[kind])]

    return Plugin()


def documented_user(name, page):
    """The command with which a page of the manual makes a Redis user."""
    return (
        re.search(rf"ACL SETUSER {name} .*", page.replace("\\\n", " "))[0].replace("'", "").split()
    )
