import collections

import numpy
import pytest
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from onward.data.collate import Collation
from tests.loop.workload import digest

USUAL = Collation(default_collate, None, batched=True)
Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "sample",
    [
        (torch.ones(2, 3), torch.tensor(4)),
        (torch.ones(2), 3, 0.5, "name", numpy.ones(2), {"inner": torch.ones(1)}, (1, 2)),
        Pair(torch.ones(2), 1),
        [torch.ones(2), 1],
        (),
    ],
)
def test_samples_are_joined_as_torch_joins_them(sample):
    joined, expected = USUAL.join([sample] * 3), default_collate([sample] * 3)

    assert type(joined) is type(expected)
    assert digest(list(joined)) == digest(list(expected))


def test_samples_of_unequal_length_get_torchs_error():
    with pytest.raises(RuntimeError, match="equal size"):
        USUAL.join([(torch.ones(1), 1), (torch.ones(1),)])


def test_a_scripts_own_rule_for_tensors_is_followed(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: torch.cat(rows))

    assert USUAL.join([(torch.ones(1),), (torch.ones(2),)])[0].shape == (3,)
