"""Small C++ projects for `tests/programs/cpp_projects.py`."""

import json

PRELUDE = "#define TEXT(x) #x\n#define OF(x) TEXT(x)\n"


def returning(expression, before=""):
    return f'{PRELUDE}{before}\nextern "C" const char *answer() {{ return {expression}; }}\n'


def with_header(value=1, **fields):
    files = {"main.cpp": returning("OF(V)", '#include "v.h"'), "v.h": f"#define V {value}\n"}
    return {"files": files, **fields}


def start(machine, *projects, **env):
    (machine.root / "projects.json").write_text(json.dumps(projects))
    return machine.start(["cpp_projects.py", str(machine.root / "projects.json")], **env)


def build(machine, *projects, **env):
    return machine.finish(start(machine, *projects, **env))


def answers(run):
    return [outcome["answer"] for outcome in run.report["outcomes"]]


def made(run):
    return [outcome["made"] for outcome in run.report["outcomes"]]


def apart(projects):
    """Each in empty folders of its own."""
    return [{**project, "folder": f"project{number}"} for number, project in enumerate(projects)]
