import sys
import types
import uuid

import pytest

import cachekit
from cachekit import plugins
from cachekit.layer import AttachedLayers
from cachekit.seams import SeamMismatch, Seams
from tests.helpers import FILES, counters, key_of, load, save


def plugin(**hooks):
    module = types.ModuleType(f"plugin_{uuid.uuid4().hex}")
    vars(module).update({name: cachekit.hookimpl(hook) for name, hook in hooks.items()})
    return module


def fail():
    raise RuntimeError("the plugin is broken")


def test_a_plugins_facts_are_part_of_the_key(new_cache):
    def with_driver(version):
        facts = plugin(cachekit_fingerprint=lambda kind: {"driver": version})
        return new_cache(extra_plugins=[facts])

    save(with_driver("1"))
    assert load(with_driver("2")) is None
    assert load(with_driver("1")) == FILES


def test_two_plugins_that_name_one_fact_both_count():
    def facts(*values):
        found = [plugin(cachekit_fingerprint=lambda v=v: {"x": v}) for v in values]
        return plugins.Plugins(found).fingerprint("test", None)["x"]

    assert len({facts("a", "b"), facts("a", "c"), facts("c", "b")}) == 3


def test_facts_that_fail_force_a_miss_and_never_a_weaker_key(new_cache, said):
    cache = new_cache(extra_plugins=[plugin(cachekit_fingerprint=lambda: fail())])
    assert key_of(cache) is None and key_of(cache) is None
    assert counters(cache)["miss_reasons"] == {"no_key_facts": 2}
    (warning,) = said()
    assert "the plugin is broken" in warning


@pytest.mark.parametrize(
    ("verdict", "reason"),
    [(lambda header: header["name"] != "example", "vetoed"), (lambda: fail(), "refused")],
)
def test_a_plugin_can_veto_an_upload(new_cache, verdict, reason):
    approver = plugin(cachekit_should_store=lambda: True)
    cache = new_cache(extra_plugins=[plugin(cachekit_should_store=verdict), approver])
    save(cache)
    assert counters(cache)["skip_reasons"] == {reason: 1}
    assert load(new_cache()) is None


def test_a_broken_observer_does_not_blind_the_others(new_cache, said):
    seen = []
    observer = plugin(cachekit_event=lambda event: seen.append((event.type, event.reason)))
    cache = new_cache(extra_plugins=[observer, plugin(cachekit_event=lambda: fail())])
    load(cache), save(cache), load(cache)
    assert seen == [("miss", "absent"), ("upload", ""), ("hit", "")]
    assert len(said()) == 1


@pytest.mark.parametrize(
    "source",
    [
        "raise ImportError('no such thing')",
        "import cachekit\n@cachekit.hookimpl\ndef cachekit_strp(obj): ...",
    ],
    ids=["import error", "misspelt hook"],
)
def test_a_plugin_that_does_not_load_turns_the_cache_off(tmp_path, monkeypatch, said, source):
    (tmp_path / "broken_plugin.py").write_text(source)
    metadata = tmp_path / "broken_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: broken-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[cachekit]\nbroken = broken_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(plugins, "installed", lambda: plugins.Plugins().discover())
    assert cachekit.enable(tmp_path / "store") is False
    sys.modules.pop("broken_plugin", None)
    (warning,) = said()
    assert "the plugin broken_plugin did not load" in warning


class Target:
    def method(self, value, scale=1):
        return value * scale

    @staticmethod
    def static(value):
        return value

    @classmethod
    def on_class(cls, value):
        return cls, value


def test_seams_wrap_each_kind_of_method_and_undo_it():
    before = dict(vars(Target))
    seams = Seams()
    seams.wrap(Target, "method", lambda original, self, value, **k: original(self, value + 1, **k))
    seams.wrap(Target, "static", lambda original, value: original(value + 1))
    seams.wrap(Target, "on_class", lambda original, cls, value: original(cls, value + 1))
    kept = Target.static
    assert (Target().method(1, scale=3), Target.static(1), Target.on_class(1)) == (
        6,
        2,
        (Target, 2),
    )
    seams.undo()
    assert dict(vars(Target)) == before
    assert kept(1) == 1


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("gone", lambda original: None),
        ("method", lambda original, self, value: None),
        ("method", lambda original, self, number, *args: None),
    ],
)
def test_a_seam_that_does_not_fit_is_refused(name, wrapper):
    with pytest.raises(SeamMismatch, match=name):
        Seams().wrap(Target, name, wrapper)


def test_a_wrapper_that_fails_by_itself_does_not_fail_the_call():
    failures = []
    seams = Seams(failures.append)
    seams.wrap(Target, "static", lambda original, value: original(value).renamed_field)
    seams.wrap(Target, "method", lambda original, *arguments: original(*arguments))
    try:
        assert Target.static(1) == 1
        with pytest.raises(TypeError):
            Target().method(None)  # The target's own error is the caller's.
    finally:
        seams.undo()
    assert [type(failure) for failure in failures] == [AttributeError]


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
