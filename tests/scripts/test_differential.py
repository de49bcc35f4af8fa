import math

from scripts.differential import states
from scripts.differential.__main__ import agree


def test_only_rounding_is_forgiven():
    result = [["torch.float32 [2]", [1.0, math.nan]]]
    assert agree(result, [["torch.float32 [2]", [1.00001, math.nan]]])
    for other in ([["torch.float32 [2]", [1.01, math.nan]]], result * 2, "raises ValueError"):
        assert not agree(result, other)
    assert not agree(result, [["torch.bfloat16 [2]", [1.0, math.nan]]])


def test_every_reader_differs_from_its_writer_and_the_seed_decides_how():
    pairs = [states.pair(number, 0) for number in range(100)]
    assert all(writer != reader for _, writer, reader in pairs)
    assert {what for what, _, _ in pairs} == set(states.CHANGES)
    assert pairs == [states.pair(number, 0) for number in range(100)]
