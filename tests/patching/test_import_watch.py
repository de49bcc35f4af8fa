import sys

import pytest

from cachekit.patching import import_watch


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """The name of a module that passes for a compiler. It lists each time that it is run."""
    name = f"triton_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text("import sys\nsys.runs.append(__name__)\nWHOLE = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "runs", [], raising=False)
    return name


def test_one_callback_runs_before_the_import_and_one_after(compiler):
    import_watch.before_compiler_import(lambda: sys.runs.append("before"))
    import_watch.when_imported(compiler, lambda module: sys.runs.append(module.WHOLE))
    __import__(compiler)
    assert sys.runs == ["before", compiler, True]


def test_a_plugin_may_import_the_compiler_that_is_about_to_be_imported(compiler):
    seen = []
    import_watch.before_compiler_import(lambda: seen.append(__import__(compiler)))
    assert [__import__(compiler)] == seen and seen[0].WHOLE and sys.runs == [compiler]
