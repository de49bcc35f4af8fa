import collections
import concurrent.futures
import multiprocessing
import socket
import threading
import types

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cachekit

Lock, RLock = type(threading.Lock()), type(threading.RLock())
SECRET = "0123456789abcdef"


class Node:
    pass


class Slotted:
    __slots__ = ("inner",)


def round_trip(obj):
    return cachekit.loads(cachekit.dumps(obj))


MAKERS = {
    "list": list,
    "dict": dict,
    "object": Node,
    "slots": Slotted,
    "lock": threading.Lock,
    "rlock": threading.RLock,
}


@st.composite
def object_graphs(draw):
    """Containers and locks, with edges drawn at random: so with sharing and with cycles."""
    nodes = [
        [],
        *(MAKERS[kind]() for kind in draw(st.lists(st.sampled_from(list(MAKERS)), max_size=12))),
    ]
    some = st.sampled_from(range(len(nodes)))
    for number, (parent, child, wrap) in enumerate(
        draw(st.lists(st.tuples(some, some, st.booleans()), max_size=30))
    ):
        owner, value = nodes[parent], (nodes[child], number) if wrap else nodes[child]
        if isinstance(owner, list):
            owner.append(value)
        elif isinstance(owner, dict):
            owner[f"key{number}"] = value
        elif isinstance(owner, Node | Slotted):
            setattr(owner, "inner" if isinstance(owner, Slotted) else f"field{number}", value)
    for node in nodes:
        if isinstance(node, Lock | RLock) and draw(st.booleans()):
            node.acquire()
    return nodes


def walk(root):
    """Every reachable object, and the shape of the graph with objects replaced by numbers."""
    found, numbers, shape = [root], {id(root): 0}, []
    for obj in found:
        if isinstance(obj, list | tuple):
            edges = list(enumerate(obj))
        elif isinstance(obj, Slotted):
            edges = [("inner", obj.inner)] if hasattr(obj, "inner") else []
        else:
            edges = list((obj if isinstance(obj, dict) else getattr(obj, "__dict__", {})).items())
        for _, child in edges:
            if numbers.setdefault(id(child), len(found)) == len(found):
                found.append(child)
        value = obj if isinstance(obj, int) else None
        shape.append((type(obj), value, [(name, numbers[id(child)]) for name, child in edges]))
    return found, shape


@given(object_graphs())
def test_any_graph_of_containers_and_locks_comes_back_in_the_same_shape(nodes):
    originals, shape = walk(nodes)
    locks = [obj for obj in originals if isinstance(obj, Lock | RLock)]
    states = [repr(lock) for lock in locks]

    blob = cachekit.dumps(nodes)
    copies, copied_shape = walk(cachekit.loads(blob))

    assert copied_shape == shape
    new_locks = [obj for obj in copies if isinstance(obj, Lock | RLock)]
    assert all(repr(lock).startswith("<unlocked") and lock not in locks for lock in new_locks)
    assert walk(nodes)[1] == shape and [repr(lock) for lock in locks] == states
    assert sum(msgpack.unpackb(blob)["header"]["stripped"].values()) == len(locks)


def test_what_is_built_on_a_lock_works():
    event = round_trip(threading.Event())
    threading.Thread(target=event.set).start()
    assert event.wait(60)


def test_a_named_tuple_made_at_run_time():
    copy = round_trip(collections.namedtuple("Metadata", "name lock")("a", threading.Lock()))
    assert copy.name == "a" and isinstance(copy.lock, Lock) and copy._asdict()


@pytest.fixture
def process_bound(tmp_path):
    with socket.socket() as endpoint, open(tmp_path / "file", "w") as file:
        yield {
            "socket": endpoint,
            "file": file,
            "pipe": multiprocessing.Pipe()[0],
            "future": concurrent.futures.Future(),
            "thread": threading.Thread(),
            "lambda": lambda: None,
            "generator": (n for n in range(3)),
            "module": types,
        }


@pytest.mark.parametrize(
    "name", ["socket", "file", "pipe", "future", "thread", "lambda", "generator", "module"]
)
def test_what_cannot_travel_is_refused_with_its_path(process_bound, name):
    root, slotted = Node(), Slotted()
    slotted.inner = process_bound[name]
    root.fine, root.results = threading.Lock(), [1, {"handle": slotted}]
    with pytest.raises(cachekit.Refused, match=r"^Node\.results\[1\]\['handle'\]\.inner: "):
        cachekit.dumps(root)


def test_endless_nesting_is_refused():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(cachekit.Refused, match="nested too deeply"):
        cachekit.dumps(nested)


def test_loads_names_what_is_wrong():
    blob = cachekit.dumps([1])
    with pytest.raises(cachekit.EntryError, match="cut short"):
        cachekit.loads(blob[:-1])
    with pytest.raises(TypeError, match="takes bytes, not str"):
        cachekit.loads("text")
    with pytest.raises(cachekit.EntryError, match="no installed plugin knows the rule 'other'"):
        round_trip(cachekit.Token("other"))


def test_with_a_secret_loads_takes_only_what_was_signed(monkeypatch):
    unsigned = cachekit.dumps([1])
    monkeypatch.setenv("CACHEKIT_SECRET", SECRET)
    assert round_trip([1]) == [1]
    with pytest.raises(cachekit.EntryError, match="not signed"):
        cachekit.loads(unsigned)
    monkeypatch.setenv("CACHEKIT_SECRET", "short")
    with pytest.raises(cachekit.SettingsError, match="at least 16 bytes"):
        cachekit.loads(unsigned)
