import sys
import types

import pytest

import cachekit
from cachekit.engine.attach import AttachedLayers
from tests.helpers import counters


def test_a_layer_that_does_not_fit_takes_those_that_need_it_along(
    new_cache, tmp_path, monkeypatch, said
):
    for name in ("early", "late"):
        (tmp_path / f"upstream_{name}.py").write_text("def one(): return 1\ndef two(): return 2\n")
        monkeypatch.delitem(sys.modules, f"upstream_{name}", raising=False)
    monkeypatch.syspath_prepend(tmp_path)

    def patch(name):
        return lambda cache, module, seams: seams.wrap(module, name, lambda original: "patched")

    layers = AttachedLayers(
        new_cache(),
        [
            cachekit.Layer("keys", {"upstream_late": patch("renamed")}),
            cachekit.Layer("graphs", {"upstream_early": patch("one")}, needs=["keys"]),
            cachekit.Layer("other", {"upstream_early": patch("two")}),
        ],
    )
    layers.attach()
    import upstream_early

    assert upstream_early.one() == "patched"
    import upstream_late  # noqa: F401

    assert (upstream_early.one(), upstream_early.two()) == (1, "patched")
    (warning,) = said()
    assert "turned off keys, graphs" in warning and "has no renamed" in warning
    layers.detach()
    assert upstream_early.two() == 2


@pytest.fixture
def attach(new_cache, monkeypatch):
    """Attaches layers that each add their name to the result of `upstream.run`."""
    upstream = types.ModuleType("upstream")
    upstream.run = lambda: []
    monkeypatch.setitem(sys.modules, "upstream", upstream)

    def layer(name, **more):
        def wrap(cache, module, seams):
            seams.wrap(module, "run", lambda original: [*original(), name])

        return cachekit.Layer(name, {"upstream": wrap}, **more)

    def make(*more, **settings):
        layers = [
            layer("graph_keys", group="graphs"),
            layer("graphs", needs=["graph_keys"], group="graphs"),
            layer("traces", needs=["graphs"]),
            layer("hashing", group="speedups"),
            layer("gc", group="speedups"),
        ]
        cache = new_cache(**settings)
        attached = AttachedLayers(cache, [*layers, *more])
        attached.attach()
        return cache, attached, upstream.run

    return make


@pytest.mark.parametrize(
    ("typed", "left"),
    [
        ("graph_keys", ["hashing", "gc"]),
        (" Graph-Keys, gc,", ["hashing"]),
        ("graphs", ["graph_keys", "hashing", "gc"]),
        (["speedups", "traces"], ["graph_keys", "graphs"]),
    ],
)
def test_a_disabled_layer_takes_those_that_need_it_along(attach, said, typed, left):
    _, attached, run = attach(disable_layers=typed)
    assert run() == left and said() == []
    assert len(attached.turned_off) == 5 - len(left) and attached.disabled == set(
        attached.turned_off
    )


def test_an_unknown_layer_gets_the_nearest_name(attach, said):
    _, _, run = attach(disable_layers="hashng,gc")
    assert run() == ["graph_keys", "graphs", "traces", "hashing"]
    (warning,) = said()
    assert "there is no layer 'hashng' (did you mean hashing?)" in warning


@pytest.mark.parametrize("strict", [False, True])
def test_a_refusal_in_a_wrapper_costs_one_artifact(attach, said, strict):
    def refuse(original):
        raise cachekit.Refused("it holds a socket")

    refusing = cachekit.Layer(
        "picky", {"upstream": lambda _, m, seams: seams.wrap(m, "run", refuse)}
    )
    cache, attached, run = attach(refusing, strict=strict)
    if strict:
        with pytest.raises(cachekit.Refused):
            run()
    else:
        assert len(run()) == 5 and attached.turned_off == {}
        assert counters(cache)["skip_reasons"] == {"refused": 1} and "a socket" in said()[0]
