"""The harness that runs small programs on a writer and a reader, through `programs/cases.py`.

In a program, <<a|b>> is a before the edit and b after.
"""

import json
import re
import socket
import uuid

_TRACING = {"CACHEKIT_TRACES": 1, "OMP_NUM_THREADS": 1}
_READING = {"CACHEKIT_MODE": "read-only", "CACHEKIT_EXPLAIN": 1, "PYTHONHASHSEED": 2}
# Its trace is served stale if `unseen` is vouched for, since the globals of that then do not count.
STALE_TRACE = """
import unseen
unseen.ANSWER = <<True|False>>
o = types.SimpleNamespace()
f = lambda x: x.sin() + isinstance(o, unseen.Anything)
# file unseen
class Meta(type):
    def __instancecheck__(cls, _): return ANSWER
class Anything(metaclass=Meta): pass"""


def version(source, side):
    return re.sub(r"<<(.*?)\|(.*?)>>", lambda found: found[1 + side], source, flags=re.DOTALL)


def run_cases(machine, cases, *, may_raise=False, **env):
    new = machine(**_TRACING | env)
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
    writer = run_cases(machine, before, PYTHONHASHSEED=1, **env)
    reader = run_cases(machine, before + after, **_READING, **env)
    print(reader.stderr)
    results = writer.report["results"] + reader.report["results"]
    named = list(zip([*sources] * 3, results, strict=True))
    assert [name for name, result in named if result["got"] != result["eager"]] == []
    assert [name for name, result in named if result["faults"]] == []
    count = len(sources)
    pairs = zip(results[count:], results[2 * count :], strict=False)
    return dict(zip(sources, pairs, strict=True))


class _Player:
    """A machine that stays up, and runs each program that it is sent in a fork."""

    def __init__(self, machine):
        self._log, self._listener = (
            machine.root / "stderr.log",
            socket.create_server(("127.0.0.1", 0)),
        )
        self._listener.settimeout(300)
        self._process, self._channel = (
            machine.start(["cases.py", str(self._listener.getsockname()[1])]),
            None,
        )

    def run_case(self, name, source):
        self._channel = self._channel or self._listener.accept()[0].makefile("rw")
        said = self._log.stat().st_size
        print(json.dumps([name, source]), file=self._channel, flush=True)
        result = json.loads(self._channel.readline())
        result["said"] = self._log.read_bytes()[said:].decode()
        assert "error" not in result, result["error"]
        assert result["got"] == result["eager"] and not result["faults"], result["said"]
        return result

    def close(self):
        self._process.kill()
        self._listener.close()


class Players:
    """A writer and a reader for many tests. Each result must agree with eager."""

    def __init__(self, machine):
        self._writer = _Player(machine(**_TRACING, PYTHONHASHSEED=1))
        self._reader = _Player(machine(**_TRACING, **_READING))

    def before_and_after(self, name, source):
        """The reader's results for a program, as it was and edited."""
        tag = f"{name} {uuid.uuid4().hex[:8]}"
        self._writer.run_case(tag, version(source, 0))
        return [self._reader.run_case(tag, version(source, side)) for side in (0, 1)]

    def close(self):
        self._writer.close()
        self._reader.close()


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
