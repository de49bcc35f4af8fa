"""Inputs that a compiler does not report by itself. Each pair is a writer's and a reader's."""

import pytest

from cachekit_plugins.layers.native import source_text
from tests.layers.native.projects import answers, apart, build, made, returning, with_header

USER = "#define V user\n"
CALLS = {"main.cpp": returning("f()", 'extern "C" const char *f();')}


def pair(files, edit=None, **fields):
    fields = {"jit": "tvm_ffi", **fields}
    return {"files": files, **fields}, {"files": files | (edit or {}), **fields}


def optional(name):
    return {"main.cpp": returning("OF(V)", f"#if __has_include({name})\n#include {name}\n#endif")}


def archive(value):
    return f'const char *f() {{ return "{value}"; }}'


def exporting(names):
    return f"{{global: {names}; local: *;}};"


def using(directives, files):
    return {"main.cpp": returning("OF(V)", directives), **files}


API, ONE, TWO = '#pragma once\n#include "v.h"\n', "#define V 1\n", "#undef V\n#define V 2\n"
FAST = returning(
    "OF(V)", '#pragma GCC optimize("Ofast")\n#if __FAST_MATH__\n#include "v.h"\n#endif'
).replace('extern "C"', "")
HEADER, EDITED = with_header(1)["files"], with_header(2)["files"]
PAIRS = {
    "probe by a flag": pair(optional("N"), {"u.h": USER}, cflags=["-D", 'N=\\"u.h\\"']),
    "probe by a made name": pair(optional("OF(A.h)"), {"u.h": USER}, cflags=["-DA=u"]),
    "probe with a space": pair(optional('"my u.h"'), {"my u.h": USER}),
    "probe in a parent": pair(optional("<../u.h>") | {"i/x": ""}, {"u.h": USER}, cflags=["-I@/i"]),
    "depfile of the preprocessor": pair(HEADER, EDITED, cflags=["-Wp,-MMD,deps.d"]),
    "depfile in one word": pair(HEADER, EDITED, cflags=["-MD", "-MFdeps.d"]),
    "script by a search": pair(
        HEADER | {"e.map": exporting("answer")},
        {"e.map": exporting("other")},
        ldflags=["-L@/", "-Wl,--version-script=e.map"],
    ),
    "script in a script": pair(
        CALLS | {"top": "INCLUDE e", "e": "INPUT(-lf)", "libf.a": archive(1), "libg.a": archive(2)},
        {"e": "INPUT(-lg)"},
        ldflags=["-L@/", "-l:top"],
    ),
    "folder that the driver derives": pair(
        CALLS | {"lib64/libf.a": archive(1)},
        {"lib/libf.a": archive(2)},
        ldflags=["-lf"],
        env=["LIBRARY_PATH=@/lib64"],
    ),
    "system header's parent": pair(
        {"main.cpp": returning("OF(V)", "#include <a.h>"), "i/a.h": "#include OF(../v.h)\n"}
        | {"v.h": HEADER["v.h"]},
        {"v.h": EDITED["v.h"]},
        cflags=["-isystem @/i"],
    ),
    "home in a wrapper": pair(
        {"main.cpp": returning("OF(V)", "#include <v.h>"), "late/v.h": HEADER["v.h"]}
        | {"g++": '#!/bin/sh\nexec c++ -I ~/early "$@"\n'},
        {"early/v.h": EDITED["v.h"]},
        cflags=["-I@/late"],
        env=["CXX=@/g++", "HOME=@/"],
    ),
    "directive in a raw string": pair({"main.cpp": returning('R"(\n#include "@/k.h")"')}),
    "path near a line": pair({"main.cpp": returning("__FILE__", "#define L __LINE__")}),
    "path in a package": pair({"site-packages/p/main.cpp": returning("__FILE__")}),
    "path by a flag": pair({"main.cpp": returning("HERE")}, cflags=["-DHERE=__FILE__"]),
    "path by a macro": pair(
        {"main.cpp": returning("HERE", '#include "h.h"'), "h.h": "#define HERE __FILE__\n"}
    ),
    "path by a source_location": pair(
        {"main.cpp": returning("L::current().file_name()", "#include <source_location>")},
        cflags=["-std=c++20", "-DL=std::source_location"],
    ),
    "folder with two names": pair(
        using('#include "now/a.h"\n#if 0\n#include "1/a.h"\n#endif', {"now": "-> 1"})
        | {"1/a.h": API, "1/v.h": ONE, "2/a.h": API, "2/v.h": TWO},
        {"now": "-> 2"},
    ),
    "made name of a named file": pair(
        using('#include OF(N)\n#if 0\n#include "late/v.h"\n#endif', {"late/v.h": ONE}),
        {"early/v.h": TWO},
        cflags=["-DN=v.h", "-I@/early", "-I@/late"],
    ),
    "macro by a pragma": pair({"main.c": FAST, "v.h": ONE}, {"v.h": TWO}),
    "own folder that is a system one": pair(
        using("#include <v.h>", {"sdk": "-> 1", "1/v.h": ONE, "2/v.h": ONE, "own/v.h": TWO}),
        {"sdk": "-> 2"},
        cflags=["-I@/sdk", "-I@/own", "-isystem @/1"],
    ),
    "linked system header": pair(
        using("#include <a.h>", {"include/a.h": API, "include/v.h": ONE}),
        {"include/a.h": "-> ../s/a.h", "s/a.h": API, "s/v.h": TWO},
        cflags=["-isystem @/include"],
    ),
    "specs": pair(
        using("", {"lib/x": ""}), {"lib/specs": "*cpp:\n-DV=2\n\n"}, env=["LIBRARY_PATH=@/lib"]
    ),
    "library in a subfolder": pair(
        CALLS | {"b/x/libf.a": archive(1)},
        {"a/x/libf.a": archive(2)},
        ldflags=["-L@/a", "-L@/b", "-l:x/libf.a"],
    ),
}


def test_a_reader_answers_as_a_cold_build_does(machine):
    written, read = (apart(projects) for projects in zip(*PAIRS.values(), strict=True))
    first, disk = answers(build(machine(), *written)), machine()
    served = answers(build(disk, *read))
    cold = answers(build(disk, *read, CACHEKIT_DISABLE="1", JOB_BUILDS="cold"))
    served = [answer.partition("Error")[0] for answer in served]
    assert dict(zip(PAIRS, served, strict=True)) == {
        name: answer.partition("Error")[0] for name, answer in zip(PAIRS, cold, strict=True)
    }
    assert not any("Error" in answer for answer in first)
    assert [name for name, one, two in zip(PAIRS, first, cold, strict=True) if one == two] == []


def test_harmless_flags_comments_and_commas_hit(machine):
    project = with_header(ldflags=["-Wl,-Bsymbolic"], cflags=["-I@/"], folder="run,lr=1")
    project["files"]["v.h"] += '// __DATE__, __FILE__, x.include "y"\n#define S "__TIME__"\n'
    build(machine(), project)
    assert made(build(machine(), project)) == [[]]


def test_a_library_that_is_loaded_by_its_path_ties_a_build_to_its_place(machine):
    files = CALLS | {"libf.so": "INPUT(libf.so.1)", "libf.so.1": archive(1)}
    project, _ = pair(files, ldflags=["-L@/", "-lf"])
    writer = machine()
    assert build(writer, project).count("native", "uploads") == 1
    (writer.root / "home/project/libf.so.1").unlink()
    assert answers(build(machine(), project)) == ["1"]


def test_an_edit_that_ends_the_sharing_is_built(machine):
    files = {"main.cpp": returning("OF(V)", "#include <v.h>"), "i/v.h": "#define V 1\n"}
    projects = pair(files, {"i/v.h": "#define V 2\n#define D __DATE__\n"}, cflags=["-isystem @/i"])
    assert answers(build(machine(), *projects)) == ["1", "2"]


@pytest.mark.parametrize(
    ("text", "probed"),
    [
        ("#if defined(__has_include) && __has_include( <a b.h> )", [("a b.h", False)]),
        ('#elif X || \\\n  __has_include_next("a.h") // __has_include(N)', [("a.h", True)]),
        ("#define MY_HAS_INCLUDE(x) __has_include(x)\n#if MY_HAS_INCLUDE(<a>)", [("a", False)]),
        ("#ifndef __has_include\n#define __has_include(x) 0\n#if CONFIG_HAS_INCLUDE_DIR", []),
        ("#define HAVE(x) __has_include(x)", None),
        ("#define HAVE __has_include", None),
        ("#define HAVE MY_HAS_INCLUDE", None),
        ('#if __has_include("defined_ops.h")', [("defined_ops.h", True)]),
        ('R"""(\na/*.bin\n)""";\n#if __has_include(<a>)\n/**/', [("a", False)]),
        ('#define HAS_IT __has_include("a.h")', None),
        ("#define MY_HAS_INCLUDE(x) __has_include(#x)", None),
        ("#if MY_HAS_INCLUDE(NAME)", None),
        ("#  if __has_embed(/* where? */ NAME)", None),
    ],
)
def test_a_probe_is_read_off_or_refused(text, probed):
    parsed = source_text.parse(text)
    assert (None if parsed.unaccounted else parsed.probed) == probed
