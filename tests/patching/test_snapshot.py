import collections
import gc
import weakref

import pytest

from cachekit import Seams
from cachekit.patching import change_checks
from cachekit.patching.seams import ABSENT
from cachekit.patching.snapshot import Container, Item, Snapshot


@pytest.fixture(params=[True, False], ids=["version tags", "by identity"], autouse=True)
def way_of_checking(request, monkeypatch):
    if request.param and not change_checks._HAS_VERSION_TAGS:
        pytest.skip("this Python's dicts have no version tags")
    monkeypatch.setattr(change_checks, "_HAS_VERSION_TAGS", request.param)


def watching(contents):
    snapshot = Snapshot()
    snapshot.add(Container({"neighbour": 1}, ("module", "other")))
    snapshot.add(Container(contents, ("module", "table")))
    return snapshot


def changes(snapshot, *, by_the_program=True):
    snapshot.refresh(by_the_program=by_the_program)
    return {change.path[2:]: change.value for change in snapshot.changes()}


def by_torch(snapshot, change, *, is_import=False):
    snapshot.refresh(by_the_program=True)
    change()
    snapshot.refresh(by_the_program=False)
    snapshot.accept(is_import=is_import)


def foreign():
    pass


def test_an_entry_counts_until_it_is_put_back():
    snapshot = watching(table := {"a": len, "b": 1000, "c": 1})
    table.update(a=abs, c=True, d=4)
    del table["b"]
    assert changes(snapshot) == {("a",): abs, ("b",): ABSENT, ("c",): True, ("d",): 4}
    table.clear()
    table.update(b=int("1000"), a=len, c=1)
    assert changes(snapshot) == {}


def test_lists_count_by_their_items_and_their_order():
    snapshot = watching(passes := [len, abs])
    passes.insert(1, min)
    assert changes(snapshot) == {(Item(1),): min}
    passes[:] = [abs, len]
    assert changes(snapshot) == {("order",): [abs, len]}


def test_what_torch_does_counts_only_if_it_is_foreign_code():
    snapshot = watching(table := {"a": len})
    table["mine"] = abs
    by_torch(snapshot, lambda: table.update(a=min, cached=5, brought=foreign))
    assert changes(snapshot) == {("mine",): abs, ("brought",): foreign}


def test_clearing_a_cache_is_no_change_and_removing_an_imported_rule_is():
    snapshot = watching(table := {})
    by_torch(snapshot, lambda: table.update(rule=len), is_import=True)
    by_torch(snapshot, lambda: table.update(cached=abs))
    table.clear()
    assert changes(snapshot) == {("rule",): ABSENT}


def test_a_list_that_torch_and_the_program_both_add_to():
    snapshot = watching(patterns := collections.defaultdict(list))
    patterns["op"].append(foreign)
    before = changes(snapshot)
    by_torch(snapshot, lambda: patterns["op"].append(len))
    assert changes(snapshot) == before == {("op", Item(0)): foreign}


def test_what_torch_has_cached_is_not_kept_alive():
    snapshot = watching(table := {})
    by_torch(snapshot, lambda: table.update(cached=collections.deque()))
    cached = weakref.ref(table.pop("cached"))
    assert cached() is None and snapshot


def test_our_own_patches_show_what_they_have_wrapped():
    owner = type("Owner", (), {"method": lambda self: 1})
    (members,) = gc.get_referents(vars(owner))
    snapshot, seams = watching(members), Seams()
    seams.wrap(owner, "method", lambda original, self: 2)
    assert changes(snapshot) == {}
    seams.undo()
    owner.method = patch = lambda self: 3
    Seams().wrap(owner, "method", lambda original, self: 2)
    assert changes(snapshot) == {("method",): patch}


def test_a_function_that_a_compile_leaves_rebound_is_the_programs_doing():
    snapshot = watching(table := {"rule": len, "count": 1})
    snapshot.refresh(by_the_program=True)
    table.update(rule=abs, count=2)
    snapshot.refresh(by_the_program=False)
    snapshot.accept(is_import=False, is_over=True)
    assert changes(snapshot) == {("rule",): abs}
