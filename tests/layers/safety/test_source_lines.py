"""Entries quote no line of a model's source."""

import pickle

import pytest

from cachekit_plugins.layers.safety import source_lines
from tests.helpers import assert_warm, stored_bytes

FRAME = '  File "/a b/model.py", line 3, in forward\n'


@pytest.mark.parametrize(
    "text",
    [
        f"{FRAME}    secret = 1  # secret\n{FRAME}    secret()\n",
        f"{FRAME}    secret(é)",
        f"{FRAME}    secret(\n        secret,\n    )\n    ^^^^\n",
        f"Found from :\n {FRAME}    secret\nkept\n",
        f"{FRAME}{FRAME}    secret\n",
        "def f():\n    # File: /model.py:3 in forward, code: secret, code: secret\n    kept = 1",
        "# Annotation: {} File: /model.py:3 in forward, code: secret\nkept",
        "\ud800\n    // File: /model.py:3 in <lambda>, code: secret",
        "kept " * 30_000 + f"\n{FRAME}    secret\n",
    ],
    ids=range(9),
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_quoted_lines_are_blanked_and_the_rest_is_kept(text, protocol):
    weights = f"{FRAME}    bytes of a tensor".encode()
    content = [text, {"nested": pickle.dumps(text)}, bytearray(weights) if protocol > 2 else 0]
    found, nested, kept = pickle.loads(source_lines.blanked(pickle.dumps(content, protocol)))

    assert "secret" not in found and kept == content[2]
    assert [found.count(it) for it in ("kept", "model.py")] == [
        text.count(it) for it in ("kept", "model.py")
    ]
    assert protocol == 2 or pickle.loads(nested["nested"]) == found


def assert_nothing_is_quoted(make, store, *arguments):
    make(CACHEKIT_TRACES=1).play("remarks", *arguments)
    stored = stored_bytes(store)
    assert b"remarks.py" in stored and b"# private" not in stored and b".sin() *" not in stored
    assert_warm(make().play("remarks", *arguments))


def test_on_a_cpu(machine, tmp_path):
    assert_nothing_is_quoted(machine, tmp_path / "store", "cpu", "default")


def test_with_cuda_graphs(null_machine, tmp_path):
    assert_nothing_is_quoted(null_machine, tmp_path / "store", "cuda", "reduce-overhead")
