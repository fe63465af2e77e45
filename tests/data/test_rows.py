import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from onward.data.collate import Collation, can_gather, gather
from tests.loop.workload import digest

USUAL = Collation(default_collate, None, batched=True)


def test_a_gather_is_what_collating_gives_or_is_left_to_it():
    whole = TensorDataset(torch.randn(9, 2, 3), torch.arange(9))
    for dataset in (whole, Subset(whole, [7, 1, 4, 0])):
        assert can_gather(dataset, USUAL)
        expected = default_collate([dataset[key] for key in (3, 0, 3)])
        assert digest(gather(dataset, [3, 0, 3])) == digest(expected)
    for keys in ([99], [-1], [[0, 1]], ["a"], [0.5]):
        assert gather(whole, keys) is None
    assert not can_gather(whole, Collation(list, None, batched=True))
