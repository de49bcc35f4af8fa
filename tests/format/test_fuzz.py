import pytest

from scripts import fuzz


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_a_short_fuzz_finds_nothing(target):
    assert fuzz.run(target, range(2000)) == []
