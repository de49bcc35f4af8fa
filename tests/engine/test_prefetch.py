"""Round trips are counted against a real server."""

import re

import pytest

from cachekit.admin import eviction
from cachekit.admin.target import Target
from cachekit.format import hints
from scripts.faulty_link import FaultyLink
from scripts.machines import PROJECT
from tests.helpers import FILES, counters, key_of, load, save
from tests.programs import round_trips

PROGRAM = hints.name("default", "needs", "program", "a")


def use_graph(cache, name, kernels=3):
    """As a layer does: loads the graph and its kernels, or else stores them. True on a hit."""
    key, names = key_of(cache, name), [f"{name} kernel {n}" for n in range(kernels)]
    with cache.lookup("test") as lookup:
        if lookup.find_variant(key, lambda _: True):
            return all(load(cache, kernel) == FILES for kernel in names)
    for kernel in names:
        cache.save(key_of(cache, kernel), lambda: FILES, 1.0)
    cache.save(key.for_guards(""), lambda: FILES, 1.0)
    return False


def run_program(cache, graphs):
    cache.session.prefetcher.start_program("a")
    hits = [use_graph(cache, name) for name in graphs]
    cache.flush()
    return hits


@pytest.mark.parametrize("kernels", [1, 100])
def test_a_graph_takes_two_round_trips_however_many_kernels(new_cache, server, kernels):
    writer = new_cache(server.url)
    assert not use_graph(writer, "graph", kernels) and writer.flush()
    with round_trips.of_readers() as trips:
        assert use_graph(new_cache(server.url), "graph", kernels)
    assert len(trips) == 2


def test_a_program_of_many_graphs_takes_two_in_all(new_cache, server):
    graphs = [f"graph {n}" for n in range(30)]
    assert not any(run_program(new_cache(server.url), graphs))
    with round_trips.of_readers() as trips:
        assert all(run_program(new_cache(server.url), graphs))
    assert len(trips) == 2


@pytest.mark.parametrize(("first", "most"), [(0, 2), (10, 14), (16, 2)])
def test_an_unknown_program_gets_the_graphs_that_followed_last_time(new_cache, server, first, most):
    graphs = [f"graph {n}" for n in range(40)]
    writer = new_cache(server.url)
    assert not any(use_graph(writer, name) for name in graphs) and writer.flush()
    reader = new_cache(server.url, mode="read-only")
    with round_trips.of_readers() as trips:
        assert all(use_graph(reader, name) for name in graphs[first:])
    assert 2 <= len(trips) <= most


def test_only_a_known_program_is_announced(new_cache, server):
    announced = []
    for _ in range(2):
        prefetcher = (cache := new_cache(server.url)).session.prefetcher
        prefetcher.start_program("a", lambda: announced.append("known"))
        use_graph(cache, "graph")
        cache.flush()
    assert announced == ["known"]


def test_a_list_follows_its_program_under_the_documented_rights(new_cache, server, said):
    page = (PROJECT / "docs" / "deployment.md").read_text().replace("\\\n", "")
    rights = re.findall(r"\+\w+", re.search(r"ACL SETUSER writer .*", page)[0])
    server.client().execute_command("ACL SETUSER writer on >word ~cachekit:*", *rights)
    url = f"redis://writer:word@127.0.0.1:{server.port}"
    run_program(new_cache(url), ["kept", "old"])
    before = set(server.client().zrange(PROGRAM, 0, -1))
    assert run_program(new_cache(url), ["kept", "new"]) == [True, False]
    after = set(server.client().zrange(PROGRAM, 0, -1))
    assert (len(before), len(after), len(before & after)) == (8, 8, 4)
    assert said() == []


def test_a_forged_list_causes_no_hit(new_cache, server, said):
    other = new_cache(server.url, namespace="other")
    save(other, "secret")
    redis, key = server.client(), key_of(new_cache(server.url), "secret")
    redis.set(str(key), redis.get(str(key_of(other, "secret"))))
    redis.zadd(PROGRAM, dict.fromkeys([hints.manifest_member(key), "../x", "*", "", b"\xff"], 1))
    reader = new_cache(server.url)
    reader.session.prefetcher.start_program("a")
    assert load(reader, "secret") is None
    assert counters(reader)["miss_reasons"] == {"wrong_key": 1} and len(said()) == 1


def test_an_entry_that_was_mended_after_its_prefetch_hits(new_cache, server, said):
    run_program(writer := new_cache(server.url), ["graph"])
    redis, name = server.client(), str(key_of(writer, "graph kernel 0"))
    whole = redis.get(name)
    redis.set(name, whole[:-1])
    reader = new_cache(server.url)
    reader.session.prefetcher.start_program("a")
    reader.session.prefetcher.settle()
    redis.set(name, whole)
    assert use_graph(reader, "graph") and said() == []


def test_a_silent_store_costs_one_warning(new_cache, server, said):
    with FaultyLink(server.port, "silent") as link:
        reader = new_cache(link.url, timeout=0.2)
        assert run_program(reader, ["one", "two"]) == [False, False]
    assert counters(reader)["miss_reasons"] == {"store_unavailable": 2} and len(said()) == 1


def test_a_read_only_job_writes_no_list(new_cache, server):
    use_graph(writer := new_cache(server.url), "graph")
    writer.flush()
    assert run_program(new_cache(server.url, mode="read-only"), ["graph"]) == [True]
    assert not server.client().exists(PROGRAM)


def test_a_graphs_list_is_evicted_with_it(new_cache, server):
    use_graph(writer := new_cache(server.url), "graph")
    writer.flush()
    key = key_of(writer, "graph").for_guards("")
    assert server.client().exists(key.manifest)
    eviction.remove(Target.open(server.url), [str(key)])
    assert not server.client().exists(key.manifest)
