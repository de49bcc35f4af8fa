import torch

from cachekit_plugins.fingerprints.aliasing import facts

BUFFER = torch.zeros(12)


def test_inputs_with_storages_of_their_own_add_nothing_to_a_key():
    assert facts([BUFFER[2:], torch.zeros(3), 4, torch.empty(0), torch.empty(0)]) == {}


def test_sharing_overlap_and_its_offsets_each_count():
    others = [BUFFER[4:8], BUFFER[3:7], BUFFER[2:6], torch.zeros(4)]
    assert len({str(facts([BUFFER[:4], other])) for other in others}) == len(others)


def test_slices_that_do_not_overlap_may_move():
    assert facts([BUFFER[:4], BUFFER[4:8]]) == facts([BUFFER[8:], BUFFER[:4]]) != {}
