"""A lease lives only while its holder gets on with the work."""

import ctypes
import itertools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachekit import Kind, Stage
from cachekit.engine import progress

STALL = 0.9
BURN = "import time\nend = time.time() + {}\nwhile time.time() < end: pass"


@pytest.fixture(autouse=True)
def short_stall(monkeypatch):
    monkeypatch.setattr(progress, "STALL_SECONDS", STALL)
    monkeypatch.setattr(progress, "_CPU_TICKS", 3)


def spin_natively(released, _):
    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))

    def unlock():
        released.wait()
        libc.pthread_spin_unlock(ctypes.byref(lock))

    threading.Thread(target=unlock, daemon=True).start()
    libc.pthread_spin_lock(ctypes.byref(lock))


def spin_in_python(released, folder):
    while not released.is_set() and not (folder / "never").exists():
        pass


def poll(released, folder):
    while not released.is_set() and not list(folder.glob("never")):
        time.sleep(0.01)


def wait_for_an_idle_child(released, _):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        released.wait()


def wait(released, _):
    released.wait()


def hold_while_another_waits(new_cache, stage, work):
    """Return whether the other one got the holder's result. It lets the work end if it did not."""
    holder, other, released = new_cache(), new_cache(wait=60), threading.Event()
    kind = Kind("work", (), stage)

    def wait_for_the_holder():
        with other.claim(kind, "it", tuple) as claim:
            released.set()
            return claim.hit

    with ThreadPoolExecutor(1) as pool:
        with holder.claim(kind, "it", tuple) as claim:
            waiter = pool.submit(wait_for_the_holder)
            work(released)
            claim.store(dict)
        return waiter.result()


@pytest.mark.parametrize(
    ("stage", "block"),
    [*zip(Stage, [wait, spin_natively, spin_in_python, poll, wait_for_an_idle_child], strict=True)],
)
def test_a_holder_that_is_blocked_on_its_waiter_lets_go(new_cache, tmp_path, said, stage, block):
    assert not hold_while_another_waits(new_cache, stage, lambda it: block(it, tmp_path))
    assert not any("timed out" in line for line in said())


def test_a_busy_child_from_before_is_no_progress(new_cache, said):
    with subprocess.Popen([sys.executable, "-c", BURN.format(120)]) as loader:
        try:
            assert not hold_while_another_waits(new_cache, Stage.COMPILING, threading.Event.wait)
        finally:
            loader.kill()
    assert not any("timed out" in line for line in said())


def run_a_compiler(seconds):
    subprocess.run(["sh", "-c", '"$0" -c "$1"; true', sys.executable, BURN.format(seconds)])


def compute_in_python(seconds):
    import sympy

    x, end, numbers = sympy.Symbol("x"), time.monotonic() + seconds, random.Random(0)
    while time.monotonic() < end:
        sympy.simplify(sympy.sin(numbers.randrange(9) * x) / (x + numbers.random()))


def compute_natively(seconds):
    end = time.monotonic() + seconds
    # No line of Python runs in between, and each block of memory is new.
    blocks = map(bytearray(b"x").__mul__, itertools.repeat(2**26))
    all(zip(blocks, itertools.takewhile(end.__gt__, iter(time.monotonic, 0)), strict=False))


@pytest.mark.parametrize("work", [run_a_compiler, compute_in_python, compute_natively])
def test_slow_and_honest_work_keeps_its_lease(new_cache, work):
    assert hold_while_another_waits(new_cache, Stage.BUILDING, lambda _: work(4 * STALL))
