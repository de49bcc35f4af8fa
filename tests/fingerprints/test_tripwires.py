import inspect

import pytest

from cachekit_plugins.fingerprints import tripwires


def closure():
    held = 5
    return lambda a, b=2: (a, b, held)


def every_kind(a, /, b, c=3, *rest, d, e=5, **more):
    return a, b, c, rest, d, e, more


def generator(a, *, b=1):
    yield a + b


class Child(list):
    def count(self, item):
        return super().count(item) + 1


@pytest.fixture
def heard():
    calls = []
    yield calls
    tripwires.stop_listening(calls.append)


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (closure(), lambda f: f(1)),
        (every_kind, lambda f: f(1, 2, 9, 8, d=4, a="by name")),
        (generator, lambda f: list(f(1, b=4))),
        (Child.count, lambda f: f(Child([1]), 1)),
    ],
)
def test_a_watched_function_looks_and_acts_the_same_and_is_reported_once(function, call, heard):
    def looks():
        return (
            inspect.signature(function),
            inspect.getsource(function),
            inspect.isgeneratorfunction(function),
        )

    code, expected, looked = function.__code__, call(function), looks()
    tripwires.listen(function, heard.append)
    assert looks() == looked and heard == [] and tripwires.real_code(function) is code
    assert call(function) == call(function) == expected
    assert heard == [function] and function.__code__ is code


def test_one_that_is_never_called_gets_its_code_back(heard):
    code = every_kind.__code__
    tripwires.listen(every_kind, heard.append)
    with tripwires.lifted():
        assert every_kind.__code__ is code
    assert every_kind.__code__ is not code
    tripwires.stop_listening(heard.append)
    assert every_kind.__code__ is code and heard == []


def test_an_object_is_reported_at_its_own_first_read(heard):
    class Options:
        size = 3

    watched, other = Options(), Options()
    tripwires.listen(watched, heard.append)
    assert other.size == 3 and not isinstance(watched, int) and heard == []
    assert watched.size == 3 and heard == [watched] and "__getattribute__" not in vars(Options)
