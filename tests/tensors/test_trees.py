import pytest
import torch

from onward.tensors.trees import Fingerprint


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("extra", [[], ["a name"]])
def test_a_batch_is_known_again_even_if_packed_anew(extra, inference):
    with torch.inference_mode(inference):
        batch = [torch.zeros(2), torch.zeros(2), *extra]
    fingerprint = Fingerprint(batch)
    assert fingerprint.matches(batch) and fingerprint.matches(tuple(batch))
    assert not fingerprint.matches([batch[1], batch[0], *extra])


@pytest.mark.parametrize("extra", [[], ["a name"]])
@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch[0].add_(1),
        lambda batch: batch.insert(0, batch.pop(0).clone()),
        lambda batch: batch.append(1),
        list.pop,
    ],
)
def test_a_batch_that_is_changed_in_place_is_another(change, extra):
    batch = [torch.zeros(2), torch.zeros(2), *extra]
    fingerprint = Fingerprint(batch)
    change(batch)
    assert not fingerprint.matches(batch)
