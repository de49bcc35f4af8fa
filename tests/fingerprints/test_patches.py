import functools

import pytest
import torch

from cachekit_plugins.fingerprints import patches


def test_an_untouched_torch_adds_nothing_to_a_key():
    import torch._inductor.compile_fx  # noqa: F401 - it patches torch in its own ways

    assert patches.facts() == {}


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (torch, "relu", lambda x: x),
        (torch, "sin", torch.cos),
        (torch.Tensor, "sin", torch.Tensor.cos),
        (
            torch.nn.functional,
            "gelu",
            functools.partial(torch.nn.functional.gelu, approximate="tanh"),
        ),
    ],
)
def test_a_replaced_function_counts_until_it_is_put_back(monkeypatch, owner, name, replacement):
    assert patches.facts() == {}
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        (fact,) = patches.facts()
        assert fact.endswith(f".{name}")
    assert patches.facts() == {}


def test_the_code_of_the_replacement_counts(monkeypatch):
    monkeypatch.setattr(torch, "relu", lambda x: x * 2)
    first = patches.facts()
    monkeypatch.setattr(torch, "relu", lambda x: x * 3)
    assert patches.facts() != first
