"""Patches are data, and one that only measures time takes no cache with it."""

import re
import sys
import types

import pytest

from cachekit import Layer, Patches, plugin_manager
from cachekit.engine.attach import AttachedLayers
from scripts.machines import PROJECT


@pytest.fixture
def upstream(monkeypatch):
    module = types.ModuleType("upstream")
    exec("LIMIT = 1\nclass Tool:\n def run(self, n): return n", vars(module))
    monkeypatch.setitem(sys.modules, "upstream", module)
    return module


def test_a_patch_is_given_what_it_names_and_is_undone(new_cache, upstream):
    patches, cache = Patches(), new_cache()

    @patches.wrap("upstream:Tool.run", upstream="https://example.com/1")
    def run(cache, module, original, self, n):
        """Says
        why.

        This is for its maintainers.
        """
        return cache, module.LIMIT, original(self, n)

    patches.set("upstream:LIMIT")(lambda module: module.LIMIT + 1)
    patches.set("upstream:Tool", when=lambda cache, module: False)(lambda: None)
    layers = AttachedLayers(cache, [Layer("mine", patches=patches)])
    layers.attach()
    assert upstream.Tool().run(5) == (cache, 2, 5) and patches[0].reason == "Says why."
    layers.detach()
    assert (upstream.Tool().run(5), upstream.LIMIT) == (5, 1)


@pytest.mark.parametrize(
    ("target", "requires"), [("Gone.run", ""), ("Tool.gone", ""), ("Tool.run", "LIMIT Tool.gone")]
)
def test_a_missing_name_turns_the_layer_off(new_cache, upstream, said, target, requires):
    patches = Patches()
    patches.wrap(f"upstream:{target}", requires=requires)(lambda original, self, n: None)
    AttachedLayers(new_cache(), [Layer("mine", patches=patches)]).attach()
    assert upstream.Tool().run(5) == 5 and "has no gone" in said()[0].lower()


def test_doctor_lists_each_patch_with_its_layer_and_reason(machine):
    program = (
        "import contextlib, io, json, probe; from cachekit import cli\n"
        "with contextlib.redirect_stdout(out := io.StringIO()), contextlib.suppress(SystemExit):\n"
        "    cli.main(['doctor', '--patches', '--json'])\n"
        "probe.report(patches=json.loads(out.getvalue()))"
    )
    listed = machine().run(["-c", program]).report["patches"]
    assert {it["layer"] for it in listed} == {it.name for it in plugin_manager.installed().layers}
    assert [it for it in listed if not it["reason"].endswith(".") or ":" not in it["target"]] == []
    assert any(it["upstream"].startswith("https://github.com/pytorch/") for it in listed)


def test_no_built_in_layer_wraps_a_function_without_declaring_it():
    sources = (PROJECT / "plugins").rglob("*.py")
    assert [it.name for it in sources if re.search(r"\bseams\.wrap\(", it.read_text())] == []


def test_another_argument_on_a_build_takes_no_cache_of_torch_compile_along(machine):
    program = (
        "import torch, cachekit; from torch._inductor import cpp_builder\n"
        "def build(self, verbose=False): return stock(self)\n"
        "cachekit.disable(); stock = cpp_builder.CppBuilder.build\n"
        "cpp_builder.CppBuilder.build = build; cachekit.enable(); import pointwise"
    )
    machine().run(["-c", program])
    run = machine().run(["-c", program])
    assert set(run.report["cachekit"]["layers_off"]) == {"aoti"}
    assert run.compiler_runs == [] and run.count("aot", "hits") == run.count("cpp", "hits") == 1
