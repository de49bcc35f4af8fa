import resource

import pytest

from cachekit_plugins.layers.speedups.frame_stack import call_with_room

CALLS = 200


def leaf():
    pass


# Its frame is larger than its caller's, so at some depth it is the first that does not fit.
leaf.__code__ = leaf.__code__.replace(co_stacksize=64)


def page_faults_at(depth):
    if depth:
        return page_faults_at(depth - 1)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(CALLS):
        leaf()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def most_page_faults():
    return max(page_faults_at(depth) for depth in range(600))


def test_no_depth_of_the_stack_costs_a_page_for_each_call():
    if most_page_faults() < CALLS:
        pytest.skip("this Python keeps the chunks of its frame stack")
    assert call_with_room(most_page_faults) < CALLS / 2
