"""The audit compiles what would have hit, and compares."""

import pytest

from cachekit import SettingsError
from cachekit.admin import listing
from cachekit.admin.target import Target
from cachekit.config import settings
from cachekit_plugins.layers.graphs import audit, audit_text
from tests.helpers import evict
from tests.layers.graphs.graph_programs import with_pass
from tests.write_and_read import STALE_TRACE, run_cases, served_by, version

WITH_CODE = "torch._inductor.config.fallback_by_default = False\n"
# The user vouches for a module, and is wrong: what it returns comes from a file.
UNSEEN = """
import unseen
open('number', 'w').write('<<2|3>>')
# file unseen
def number(): return int(open('number').read())"""
SOURCES = {
    "late pass": with_pass("unseen.number()") + UNSEEN,
    "joint pass": WITH_CODE + with_pass("unseen.number()", "joint_custom_post_pass") + UNSEEN,
    "unchanged": "n = nn.Linear(4, 4)\nf = lambda x: n(x).tanh()\nrun = gradient",
    "first seen at another size": """
OPTIONS = {'dynamic': True}
f = lambda x: x.cos()
def run(f): return f(torch.ones(<<5|900>>))""",
    "trace": STALE_TRACE,
}


def cases(side, *names):
    return [(name, version(SOURCES[name], side)) for name in names or SOURCES]


def stored_keys(url):
    rows = listing.rows(Target.open(str(url)), listing.Selection())
    return {row.key for row in rows if row.kind in ("trace", "aot", "fx")}


def test_it_finds_a_pass_that_changed_unseen_and_withdraws_the_entries(machine, server):
    def run(*arguments, **env):
        return run_cases(
            machine, cases(*arguments), CACHEKIT_URL=server.url, CACHEKIT_VOUCH_FOR="unseen", **env
        )

    run(0)
    written = stored_keys(server.url)
    strictly = {"CACHEKIT_MODE": "read-only", "CACHEKIT_STRICT": 1, "may_raise": True}
    strict = run(1, "late pass", "unchanged", CACHEKIT_AUDIT=1, **strictly).report["results"]
    assert "audit: the stored fx entry" in strict[0]["error"] and "error" not in strict[1]
    assert stored_keys(server.url) == written

    audited = run(1, CACHEKIT_AUDIT=1)
    results = dict(zip(SOURCES, audited.report["results"], strict=True))
    assert all(
        result["got"] == result["eager"] and not served_by(result) for result in results.values()
    )
    assert [result["faults"] for result in results.values()] == [1, 1, 0, 0, 1]
    for kind, count in {"trace": 1, "aot": 1, "fx": 2}.items():
        assert results["unchanged"][kind]["bypass_reasons"] == {"audited": count}
    late, joint, trace = audited.warnings
    for warning in (late, joint):
        stored, _, fresh = warning.partition("stored: ")[2].partition("; compiled now: ")
        assert "audit" in warning and ", 2)" in stored and ", 3)" in fresh
    assert "audit: the stored trace entry" in trace

    after = run(1).report["results"]
    assert all(result["got"] == result["eager"] for result in after)
    assert [served_by(result) for result in after[2:]] == ["trace", "trace", "aot"]


@pytest.mark.parametrize("way", ["audit", "evict"])
def test_a_wrong_entry_does_not_come_back_from_any_disk(machine, server, way):
    def factor(disk, number):
        return disk.play("unseen_change", number).report["factor"]

    env = {"CACHEKIT_URL": server.url, "CACHEKIT_VOUCH_FOR": "__main__", "CACHEKIT_TRACES": 1}
    builder, reader = machine(**env), machine(**env, CACHEKIT_MODE="read-only")
    assert factor(builder, 2) == factor(reader, 3) == factor(builder, 3) == 2
    if way == "audit":
        assert factor(machine(**env, CACHEKIT_AUDIT=1), 3) == 3
    else:
        evict(server.url, "--all")
    assert factor(reader, 3) == factor(builder, 3) == factor(machine(**env), 3) == 3


def test_nor_does_it_from_a_precompiled_package(machine, tmp_path):
    builder = machine(CACHEKIT_VOUCH_FOR="__main__", TORCH_CACHING_PRECOMPILE=1, forked=False)
    assert [builder.play("unseen_change", it).report["factor"] for it in (2, 3)] == [2, 2]
    evict(tmp_path / "store", "--all")
    assert builder.play("unseen_change", 3).report["factor"] == 3


def test_a_fraction_is_a_share_of_processes(new_cache):
    def is_audited(cache):
        cache.state(audit._Audits).is_attached = True
        first, again = audit.is_wanted(cache), audit.is_wanted(cache)
        assert first == again
        return first

    shares = [sum(is_audited(new_cache(audit=share)) for _ in range(60)) for share in (0, 0.5, 1)]
    assert shares[0] == 0 and 5 < shares[1] < 55 and shares[2] == 60


@pytest.mark.parametrize(
    ("typed", "share"), [("1", 1), ("on", 1), ("0", 0), (" '0.01' ", 0.01), ("5%", 0.05)]
)
def test_the_setting_as_typed(typed, share):
    assert settings.load({"CACHEKIT_AUDIT": typed, "CACHEKIT_URL": "."}).audit == share


@pytest.mark.parametrize("typed", ["2", "-0.1", "nan", "0,01", "often"])
def test_a_share_that_is_none_is_refused(typed):
    with pytest.raises(SettingsError, match=r"audit: .* fraction from 0 to 1"):
        settings.load({}, {"audit": typed})


def test_paths_names_and_remarks_are_no_difference():
    code = "# kernel path: {0}\n#include <a.h>\nload('{0}', {1}, {2})  # at {0}\nx = {1} * {3}"
    first = audit_text.lines_of(code.format("/a/k.py", "s77", "s27", 2))
    assert first == audit_text.lines_of(code.format("/b/j.py", "s3", "s9", 2))
    assert first != audit_text.lines_of(code.format("/a/k.py", "s77", "s77", 2))
    other = audit_text.lines_of(code.format("/a/k.py", "s77", "s27", 3))
    assert audit_text.first_differences(first, other) == (
        "stored: x = s0 * 2; compiled now: x = s0 * 3"
    )
