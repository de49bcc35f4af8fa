import shlex
import shutil

import pytest

from cachekit_plugins.fingerprints import compilers

GXX = shutil.which("g++")


@pytest.fixture
def script(tmp_path):
    def write(body, name="g++"):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
        return str(folder / name)

    return write


def test_what_only_passes_the_flags_on_is_plain_and_is_not_run(script, tmp_path):
    log = tmp_path / "log"
    logging = script(f'echo "g++ $*" >> {shlex.quote(str(log))}\nexec {GXX} "$@" -O0')
    for command in ("g++", GXX, "c++", "/no/such/compiler", logging, "g++ -pipe"):
        assert compilers.facts(command) == {"compiler": "gcc"}
    assert not log.exists()


def test_each_way_of_adding_a_flag_counts(script, tmp_path, monkeypatch):
    (header := tmp_path / "forced.h").write_text("#define A 1")
    from_a_variable = script(f'exec {GXX} "$@" $EXTRA')
    forcing = script(f'exec {GXX} -include {header} "$@"')
    commands = ["g++", "g++ -ffast-math", script(f'exec {GXX} "$@" -ffinite-math-only'), forcing]
    found = [compilers.facts(command) for command in (*commands, from_a_variable)]
    header.write_text("#define A 22")
    monkeypatch.setenv("EXTRA", "-ffast-math")
    found += map(compilers.facts, (from_a_variable, forcing))
    assert len({facts["compiler"] for facts in found}) == len(found)


def test_a_wrapper_that_stands_first_on_the_path_counts(script, monkeypatch):
    wrapper = script(f'exec {GXX} "$@" -ffinite-math-only')
    monkeypatch.setenv("PATH", wrapper.removesuffix("/g++"), prepend=":")
    assert compilers.facts("g++") != {"compiler": "gcc"}


def test_a_search_path_counts_by_what_it_hides(tmp_path, monkeypatch):
    def facts_with(name, text):
        (folder := tmp_path / f"{name}{text}").mkdir()
        (folder / name).write_text(text)
        monkeypatch.setenv("CPATH", str(folder))
        return compilers.facts("g++")

    assert facts_with("of_another_library.h", "a") == {"compiler": "gcc"}
    assert {"compiler": "gcc"} != facts_with("math.h", "a") != facts_with("math.h", "b")
