"""AOTInductor and freezing. The program compares each result with eager's."""

import pytest

from cachekit import Refused
from cachekit.format import entry
from cachekit_plugins.layers.cpp import aoti_weights


def builds(run):
    return [command for command in run.compiler_runs if " -o " in command]


def test_aotinductor_builds_nothing_for_any_weights_and_uploads_none(machine, tmp_path):
    writer = machine().play("deployed", "packaged", 256, 1)
    assert builds(writer) and writer.count("aoti", "uploads") == 1
    reader = machine().play("deployed", "packaged", 256, 1, 2)
    assert builds(reader) == reader.warnings == [] and reader.count("aoti", "hits") == 2

    (path,) = tmp_path.glob("store/*/cachekit+1+default+aoti+*")
    stored = entry.decode(path.read_bytes(), path.name.replace("+", ":"), None, 1 << 30)
    contents = b"".join(stored.files.values())
    values = b"".join(map(bytes.fromhex, writer.report["weights"]))
    assert len(contents) > 100_000
    assert not any(values[at : at + 8] in contents for at in range(0, len(values), 8))


def test_a_frozen_graph_builds_nothing_for_the_same_weights_and_is_right_for_others(machine):
    assert builds(machine().play("deployed", "frozen", 16, 1))
    assert builds(machine().play("deployed", "frozen", 16, 1)) == []
    assert machine().play("deployed", "frozen", 16, 2).count("fx", "hits") == 0


@pytest.mark.parametrize("weights", [b"", b"a few", b"many" + bytes(range(256)) * 8])
def test_a_library_takes_other_weights_of_the_same_size(tmp_path, weights):
    library, others = tmp_path / "model.so", weights[::-1]
    library.write_bytes(b"before" + weights + b"after")
    files = aoti_weights.without_weights(library, weights)
    aoti_weights.write_with_weights(library, files, others)
    assert library.read_bytes() == b"before" + others + b"after"
    with pytest.raises(ValueError, match="room for"):
        aoti_weights.write_with_weights(library, files, others + b"!")


def test_weights_that_could_lie_in_two_places_are_refused(tmp_path):
    (library := tmp_path / "model.so").write_bytes(b"before" + bytes(65))
    with pytest.raises(Refused):
        aoti_weights.without_weights(library, bytes(64))
