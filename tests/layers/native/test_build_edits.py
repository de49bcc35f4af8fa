"""Whatever is edited, a reader's answer is that of a cold build."""

import random

from tests.layers.native.projects import PRELUDE, answers, apart, build, made

MAIN = """
#include "own.h"
#include <system.h>
#include <linked.h>
#define NAMED <named.h>
#include NAMED
#if __has_include(<optional.h>)
#define OPTIONAL 1
#endif
#if __has_include("by_variable.h")
#include "by_variable.h"
#endif
extern "C" int from_archive(), from_object(), from_other();
extern "C" int sprintf(char *, const char *, ...);
extern "C" const char *answer() {
  static char text[200];
  sprintf(text, "%d %d %d %d %s", SOURCE, from_archive(), from_object(), from_other(), OF(
    OWN NESTED SYSTEM NEXT LINKED COMPUTED OPTIONAL BY_VARIABLE FORCED FLAG WRAPPED __AVX2__));
  return text;
}
"""
BASE = {
    "source": 1, "other source": 1, "own": 1, "nested": 1, "system": 1, "next": 1, "link target": 1,
    "computed": 1, "forced": 1, "flag": 1, "archive": 1, "object": 1,
    **dict.fromkeys([
        "shadow in an earlier folder", "shadow in a missing folder", "shadow beside its includer",
        "shadow of the computed", "shadow in CPATH", "optional", "CPLUS_INCLUDE_PATH", "wrapper",
        "opaque wrapper", "architecture", "shadow archive", "linker flag",
    ], 0),
}  # fmt: skip


def project(state):
    def define(name, knob):
        return f"#define {name} {state[knob]}{len(knob)}\n"

    def function(name, knob):
        return f"int {name}() {{ return {state[knob]}{len(knob)}; }}\n"

    files = {
        "src/main.cpp": PRELUDE + define("SOURCE", "source") + MAIN,
        "src/other.cpp": 'extern "C" ' + function("from_other", "other source"),
        "include/own.h": define("OWN", "own") + '#include "deep/../deep/nested.h"\n',
        "include/deep/nested.h": define("NESTED", "nested"),
        "include/named.h": define("COMPUTED", "computed"),
        "include/linked.h": "-> ../elsewhere/target.h",
        "elsewhere/target.h": define("LINKED", "link target"),
        "system/system.h": define("SYSTEM", "system") + "#include_next <system.h>\n",
        "later/system.h": define("NEXT", "next"),
        "early/unused.h": "",
        "cpath/unused.h": "",
        "forced.h": define("FORCED", "forced"),
        "lib/libmine.a": function("from_archive", "archive"),
        "prebuilt.o": function("from_object", "object") + "int spare() { return 77; }",
    }
    plain = '#!/bin/sh\nexec c++ "$@" -DWRAPPED={}\n'
    opaque = '#!/bin/sh\nV={}\nexec c++ "$@" -DWRAPPED=9$V\n'
    additions = {
        "shadow in an earlier folder": (
            "early/own.h",
            define("OWN", "shadow in an earlier folder"),
        ),
        "shadow in a missing folder": (
            "missing/own.h",
            define("OWN", "shadow in a missing folder"),
        ),
        "shadow beside its includer": ("src/own.h", "#define OWN beside\n"),
        "shadow of the computed": ("early/named.h", define("COMPUTED", "shadow of the computed")),
        "shadow in CPATH": ("cpath/system.h", define("SYSTEM", "shadow in CPATH")),
        "optional": ("later/optional.h", ""),
        "CPLUS_INCLUDE_PATH": ("var/by_variable.h", define("BY_VARIABLE", "CPLUS_INCLUDE_PATH")),
        "wrapper": ("wrapper/g++", plain.format(state["wrapper"])),
        "opaque wrapper": ("wrapper/g++", opaque.format(state["opaque wrapper"])),
        "shadow archive": ("lib0/libmine.a", function("from_archive", "shadow archive")),
    }
    files |= dict(file for knob, file in additions.items() if state[knob])
    cflags = [f"-I@/{folder}" for folder in ("missing", "early", "include")]
    cflags += ["-isystem @/system", "-isystem@/later", "-include @/forced.h"]
    cflags += [f"-DFLAG={state['flag']}", *(["-march=x86-64-v3"] if state["architecture"] else [])]
    ldflags = ["@/prebuilt.o", "-L@/lib0", "-L@/lib", "-lmine"]
    ldflags += ["-Wl,--defsym=from_archive=spare"] if state["linker flag"] else []
    env = ["CPATH=@/cpath", *(["CXX=@/wrapper/g++"] if "wrapper/g++" in files else [])]
    env += ["CPLUS_INCLUDE_PATH=@/var"] if state["CPLUS_INCLUDE_PATH"] else []
    return {"files": files, "cflags": cflags, "ldflags": ldflags, "env": env, "jit": "tvm_ffi"}


def test_each_edit_changes_the_answer_on_an_empty_machine(machine):
    edited = apart([project(BASE), *(project(BASE | {knob: 2}) for knob in BASE)])
    build(machine(), project(BASE))
    reader = build(machine(CACHEKIT_MODE="read-only"), *edited)
    cold = answers(build(machine(CACHEKIT_DISABLE_LAYERS="native"), *edited))
    assert answers(reader) == cold and len(set(cold)) == len(cold)
    assert not any("Error" in answer for answer in cold)
    assert made(reader)[0] == []


def test_random_edits_in_one_folder_and_between_machines(machine):
    rng, states = random.Random(24), [BASE]
    for _ in range(12):
        knobs = rng.sample([knob for knob in BASE if knob != "opaque wrapper"], rng.randint(1, 2))
        earlier = rng.choice(states)
        states.append(earlier | {knob: rng.choice([BASE[knob], 2, 3]) for knob in knobs})
    projects = list(map(project, states))
    cold = answers(build(machine(CACHEKIT_DISABLE_LAYERS="native"), *apart(projects)))
    assert len(set(cold)) > 6
    order = [*rng.sample(range(len(states)), 8), *rng.choices(range(len(states)), k=4)]
    writer = build(machine(), *(projects[number] for number in order))
    assert answers(writer) == [cold[number] for number in order]
    reader = build(machine(), *projects)
    assert answers(reader) == cold
    assert all(made(reader)[number] == [] for number in order)
