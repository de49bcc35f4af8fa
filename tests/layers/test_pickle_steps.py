import pickle

import pytest
import torch

from cachekit_plugins.layers.graphs.relocation import Relocation


def held(index):
    devices = [torch.device("cuda", index), torch.device("cuda", index), torch.device("cuda", 5)]
    return [*devices, f"on cuda:{index}", ("cuda", 2), 2, torch.device("cpu", 2), b"cuda:2"]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_only_the_writers_gpu_moves(protocol):
    assert pickle.loads(Relocation(2, 11).of_pickle(pickle.dumps(held(2), protocol))) == held(11)


def test_nested_pickles_move_and_outer_texts_can_stay():
    relocation, outer = Relocation(2, 0), pickle.dumps(["cuda:2", pickle.dumps(held(2))])
    text, inner = pickle.loads(relocation.of_pickle(outer, relocation.of_pickle, with_texts=False))
    assert text == "cuda:2" and pickle.loads(inner) == held(0)
