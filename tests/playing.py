"""Runs small programs on a new machine. In a program, <<a|b>> is a before the edit and b after."""

import json
import re


def version(source, side):
    return re.sub(r"<<(.*?)\|(.*?)>>", lambda found: found[1 + side], source, flags=re.DOTALL)


def play(machine, cases, *, may_raise=False, **env):
    new = machine(**{"CACHEKIT_TRACES": 1, "OMP_NUM_THREADS": 1, **env})
    (new.root / "work" / "cases.json").write_text(json.dumps(cases))
    run = new.play("cases", "cases.json")
    assert run.report["cachekit"]["layers_off"] == {}
    for (name, _), result in zip(cases, run.report["results"], strict=True):
        assert may_raise or "error" not in result, f"{name}: {result['error']}"
    return run


def before_and_after(machine, sources, **env):
    """A reader's results for each program, as it was and edited. All must agree with eager."""
    before, after = (
        [(name, version(source, side)) for name, source in sources.items()] for side in (0, 1)
    )
    writer = play(machine, before, PYTHONHASHSEED=1, **env)
    reading = {"CACHEKIT_MODE": "read-only", "CACHEKIT_EXPLAIN": 1, "PYTHONHASHSEED": 2}
    reader = play(machine, before + after, **reading, **env)
    print(reader.stderr)
    results = writer.report["results"] + reader.report["results"]
    named = list(zip([*sources] * 3, results, strict=True))
    assert [name for name, result in named if result["got"] != result["eager"]] == []
    assert [name for name, result in named if result["faults"]] == []
    count = len(sources)
    pairs = zip(results[count:], results[2 * count :], strict=False)
    return dict(zip(sources, pairs, strict=True))


def served_by(result):
    """The highest layer that hit without a miss, or None."""
    counts = ((kind, result[kind]) for kind in ("trace", "aot", "fx"))
    return next(
        (
            kind
            for kind, counted in counts
            if counted.get("hits") and not counted["misses"] + counted["bypasses"]
        ),
        None,
    )


def was_served(result):
    return result["traced"] == 0 and result["trace"].get("hits", 0) > 0
