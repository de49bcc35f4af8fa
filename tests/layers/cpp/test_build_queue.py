import threading

import pytest

from cachekit_plugins.layers.cpp.build_queue import BuildQueue

pytestmark = pytest.mark.compiles


def test_builds_start_together_and_are_counted_in_rounds():
    from torch._inductor import config

    queue, started = BuildQueue(), []
    for _ in range(5):
        queue.add(lambda: started.append((queue.rounds, queue.starting)))
    other = threading.Thread(target=queue.add, args=[lambda: started.append("another thread's")])
    other.start()
    other.join()
    assert started == []

    with config.patch(compile_threads=2):
        queue.start_all()
        queue.start_all()
    assert started == [(3, 1)] * 5 and queue.starting == 0
