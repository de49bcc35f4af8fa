import sys
import types
import uuid

import pytest

import cachekit
from cachekit import plugin_manager
from tests.helpers import FILES, counters, key_of, load, save

KIND = cachekit.Kind("test", ())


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


def test_an_argument_with_a_default_is_passed_all_the_same():
    facts = plugin(
        cachekit_fingerprint=lambda kind, subject=None, own=1: {kind: f"{subject} {own}"}
    )
    assert plugin_manager.PluginManager([facts]).fingerprint(KIND, "it") == {"test": "it 1"}


def test_two_plugins_that_name_one_fact_both_count():
    def facts(*values):
        found = [plugin(cachekit_fingerprint=lambda v=v: {"x": v}) for v in values]
        return plugin_manager.PluginManager(found).fingerprint(KIND, None)["x"]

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
    monkeypatch.setattr(
        plugin_manager, "installed", lambda: plugin_manager.PluginManager().discover()
    )
    assert cachekit.enable(tmp_path / "store") is False
    sys.modules.pop("broken_plugin", None)
    (warning,) = said()
    assert "the plugin broken_plugin did not load" in warning
