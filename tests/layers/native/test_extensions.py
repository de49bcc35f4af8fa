"""Builds of `cpp_extension` and tvm-ffi for the CPU, with all that cachekit promises."""

import json
import subprocess
import sys

import pytest

from tests.helpers import evict
from tests.layers.native.projects import (
    answers,
    apart,
    build,
    made,
    returning,
    start,
    with_header,
)

GATE = {"CACHEKIT_REQUIRE_WARM": "1"}


def command(store, *arguments):
    words = [sys.executable, "-m", "cachekit", *arguments, "--url", store]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("jit", ["cpp_extension", "tvm_ffi"])
def test_an_empty_machine_runs_no_compiler_and_passes_the_gate(machine, jit, tmp_path):
    project = with_header(jit=jit)
    gated = build(machine(**GATE), project)
    assert "project (native) missed" in answers(gated)[0] and made(gated) == [[]]
    assert len(made(build(machine(forked=False, CACHEKIT_LABELS="job=a"), project))[0]) == 2
    reader = build(machine(forked=False, **GATE), project | {"folder": "else/where"})
    assert (answers(reader), made(reader), reader.warnings) == (["1"], [[]], [])
    assert reader.count("native", "hits") == 1
    (entry,) = json.loads(command(tmp_path / "store", "ls", "--label", "job=a", "--json"))
    assert (entry["name"], entry["kind"]) == ("project", "native") and entry["compile_seconds"] > 0


def test_an_edit_rebuilds_only_what_it_touches_and_is_shared(machine):
    def project(value):
        edited = with_header(value)
        edited["files"]["other.cpp"] = "int other() { return 0; }"
        return edited

    writer = build(machine(), *map(project, (1, 1, 2, 1)))
    assert answers(writer) == ["1", "1", "2", "1"]
    assert made(writer) == [["main.o", "other.o", "project.so"], [], ["main.o", "project.so"], []]
    reader = build(machine(), project(2), project(3))
    assert (answers(reader), made(reader)[0]) == (["2", "3"], [])


def test_stock_torch_does_not_take_a_served_library_for_its_own(machine):
    one, two = (
        {"files": {"main.cpp": returning("OF(V)")}, "cflags": [f"-DV={value}"]} for value in (1, 2)
    )
    build(machine(), two)
    assert made(build(disk := machine(), one, two))[1] == []
    assert answers(build(disk, one, CACHEKIT_DISABLE="1")) == ["1"]


def test_a_folder_that_stock_torch_has_filled_is_left_to_ninja(machine):
    build(disk := machine(), with_header(), CACHEKIT_DISABLE="1")
    assert build(disk, with_header(), **GATE).report["outcomes"] == [{"answer": "1", "made": []}]


def test_a_fleet_builds_once_and_ranks_share_a_folder(machine):
    slow = with_header()
    slow["files"]["v.h"] += "#include <regex>\n"
    first, second, third = (machine() for _ in range(3))
    third.env["HOME"] = second.env["HOME"]
    build(second, {"files": slow["files"], "cflags": ["-fno-such-flag"]})  # It writes the sources.
    started = [(one, start(one, slow)) for one in (first, second, third)]
    runs = [one.finish(process) for one, process in started]
    assert [answers(run) for run in runs] == [["1"]] * 3
    assert sorted(made(run)[0] for run in runs) == [[], [], ["main.o", "project.so"]]


def test_explain_names_the_header_the_flag_and_the_source(machine, tmp_path):
    build(machine(), with_header())
    edited = with_header()
    edited["files"]["main.cpp"] += "int more;"
    projects = apart([edited, with_header(cflags=["-DFAST"]), with_header(2)])
    source, flag, header = answers(build(machine(**GATE), *projects))
    assert "project2/v.h differs" in header
    assert "flags: none -> -DFAST" in flag and "source main.cpp differs" in source
    assert "project2/v.h differs" in " ".join(command(tmp_path / "store", "explain").split())


UNSHARED = {
    "the time of its build": {"files": {"main.cpp": returning("__DATE__")}},
    "has the assembler read a file": {
        "files": {"main.cpp": returning('"1"', 'asm(".incbin \\"@/data\\"");'), "data": "1"}
    },
    "the flag @": {"files": with_header()["files"] | {"flags": "-O1"}, "cflags": ["@@/flags"]},
    "to the shell": with_header(cflags=["-DW=`echo 1`"]),
    "precompiled": {"files": with_header()["files"] | {"v.h.gch": "none"}},
    "w.h has a precompiled": {
        "files": {"main.cpp": returning('"1"', '#include "w.h"'), "w.h": "", "w.h.gch/one": "none"}
    },
    "their dates decide": {
        "files": {"main.cpp": returning('"1"', '#include "a/a.h"\n#include "b/a.h"')}
        | dict.fromkeys(["a/a.h", "b/a.h"], '#pragma once\n#include "v.h"\n')
        | {"a/v.h": "", "b/v.h": "int b;"}
    },
    "does more than pass flags on": {
        "files": with_header()["files"] | {"g++": '#!/bin/sh\ntrue\nexec c++ "$@"\n'},
        "env": ["CXX=@/g++"],
    },
}


def test_what_cannot_be_accounted_for_is_built_with_a_reason_and_not_shared(machine, tmp_path):
    log = tmp_path / "log"
    writer = build(machine(CACHEKIT_LOG=log), *apart(UNSHARED.values()))
    assert not any("Error" in answer for answer in answers(writer))
    assert [reason for reason in UNSHARED if reason not in log.read_text()] == []
    assert writer.count("native", "uploads") == 0 and writer.report["cachekit"]["faults"] == 0


def test_a_path_in_the_code_ties_a_build_to_its_place_unless_it_is_in_a_message(machine):
    used, logged = (
        {"files": {"main.cpp": returning(it)}} for it in ("__FILE__", "__FILE__ OF(__LINE__)")
    )
    build(machine(), *apart([used, logged]))
    reader = build(other := machine(), *apart([used, logged]))
    assert answers(reader)[0].startswith(str(other.root)) and made(reader)[1] == []


def test_a_header_that_changes_during_the_build_is_not_stored(machine):
    project = with_header(env=["PATH=@/:/usr/bin:/bin"])
    project["files"]["ninja"] = (
        '#!/bin/sh\n[ "$1" != -v ] || echo "#define V 2" > @/v.h\n'
        f'exec {sys.prefix}/bin/ninja "$@"\n'
    )
    run = build(machine(), project)
    assert answers(run) == ["2"] and "changed while it was built" in run.warnings[0]
    assert run.count("native", "uploads") == 0


def test_a_revoked_build_is_made_again_by_each_disk_that_has_it(machine, tmp_path):
    builder, reader = machine(), machine(CACHEKIT_MODE="read-only")
    for one in (builder, reader):
        build(one, with_header())
    evict(tmp_path / "store", "--kind", "native")
    assert "missed" in answers(build(builder, with_header(), **GATE))[0]
    for one in (reader, builder):
        assert made(build(one, with_header(), with_header())) == [["main.o", "project.so"], []]


def test_the_audit_passes_a_sound_entry_and_withdraws_a_wrong_one(machine):
    sound, poisoned = with_header(1), with_header(2, env=["PATH=@/:/usr/bin:/bin"])
    lying = poisoned | {"files": dict(poisoned["files"])}
    lying["files"]["ninja"] = (
        f'#!/bin/sh\n[ "$1" != -v ] || sed -i "s/-c /-O1 -c /" build.ninja\n'
        f'exec {sys.prefix}/bin/ninja "$@"\n'
    )
    poisoned["files"]["ninja"] = f'#!/bin/sh\nexec {sys.prefix}/bin/ninja "$@"\n'
    build(machine(), *apart([sound, lying]))
    audit = build(machine(CACHEKIT_AUDIT="1"), *apart([sound, poisoned]))
    assert audit.count("native", "bypass_reasons") == {"audited": 2}
    assert len(audit.warnings) == 1 and "its section .text" in audit.warnings[0]
    after = build(machine(), *apart([sound, poisoned]))
    assert (after.count("native", "hits"), after.count("native", "misses")) == (1, 1)


def test_native_counts_the_cpu(machine):
    projects = apart([with_header(cflags=["-march=native"]), with_header()])
    build(machine(), *projects)
    other = machine(forked=False)
    (other.root / "cpuinfo").write_text("flags: sse sse2\n")
    program = (
        "import runpy, sys; from cachekit_plugins.fingerprints import host\n"
        "host.CPU_INFO = '../cpuinfo'; runpy.run_path('cpp_projects.py')"
    )
    (other.root / "projects.json").write_text(json.dumps(projects))
    assert made(other.run(["-c", program, "../projects.json"])) == [["main.o", "project.so"], []]


def test_an_unknown_release_turns_its_layer_off_with_one_warning(machine):
    program = (
        "import sys, types, runpy\n"
        "sys.modules['tvm_ffi._version'] = version = types.ModuleType('_version')\n"
        "version.__version__, version.__version_tuple__ = '9.0.0', (9, 0, 0)\n"
        "runpy.run_path('cpp_projects.py')"
    )
    new = machine()
    (new.root / "projects.json").write_text(json.dumps([with_header(jit="tvm_ffi")]))
    run = new.run(["-c", program, "../projects.json"])
    assert answers(run) == ["1"] and run.count("native", "misses") == 0
    assert len(run.warnings) == 1 and "knows tvm_ffi 0.1, and this is 9.0.0" in run.warnings[0]
    gated = new.run(["-c", program, "../projects.json"], **GATE)
    assert "the layer tvm_ffi is off" in answers(gated)[0]
