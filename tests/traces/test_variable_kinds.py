"""The review of Dynamo's trackers, against the torch that is installed."""

import collections
import importlib
import pkgutil

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def kinds():
    package = importlib.import_module("torch._dynamo.variables")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return importlib.import_module("cachekit_plugins.traces.variable_kinds")


def test_each_class_of_this_torch_is_covered_or_refused(kinds):
    from cachekit_plugins.traces import trackers

    classes = [kind for kind in trackers.classes() if kind.__module__.startswith("torch.")]
    assert len(classes) > 200
    assert [kind.__name__ for kind in classes if kinds.review_of(kind) is None] == []


def test_no_class_is_filed_twice(kinds):
    names = collections.Counter(name for group in kinds.REVIEW for name in group.names.split())
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("name", "module"), [("NovelVariable", "torch._dynamo.variables.misc"), ("ListVariable", "own")]
)
def test_an_unknown_class_refuses_the_frame(kinds, name, module):
    with pytest.raises(kinds.UncacheableTrace, match=f"as a {name}"):
        kinds.cover_of(type(name, (), {"__module__": module}))
