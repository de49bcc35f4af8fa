"""Runs small programs on a new machine. In a program, <<a|b>> is a before the edit and b after."""

import json
import re


def version(source, side):
    return re.sub(r"<<(.*?)\|(.*?)>>", lambda found: found[1 + side], source, flags=re.DOTALL)


def play(machine, cases, *, may_raise=False, **env):
    new = machine(**{"CACHEKIT_TRACES": 1, "OMP_NUM_THREADS": 1, **env})
    (new.root / "work" / "cases.json").write_text(json.dumps(cases))
    run = new.play("trace_cases", "cases.json")
    assert run.report["cachekit"]["layers_off"] == {}
    for (name, _), result in zip(cases, run.report["results"], strict=True):
        assert may_raise or "error" not in result, f"{name}: {result['error']}"
    return run


def was_served(result):
    return result["traced"] == 0 and result["trace"].get("hits", 0) > 0
