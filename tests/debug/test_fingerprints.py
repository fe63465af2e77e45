import types

import numpy
import torch

from onward.debug.fingerprints import fingerprint, fingerprints, untracked


def test_one_bit_of_any_kind_of_tensor_shows():
    for dtype in (torch.float32, torch.bfloat16, torch.complex64, torch.bool):
        one = torch.zeros(3, 2, dtype=dtype).t()
        other = one.clone()
        assert fingerprint(one) == fingerprint(other)
        other[1, 2] = 1
        assert fingerprint(one) != fingerprint(other)


def test_parts_are_named_by_their_paths_and_numbers_stay_readable():
    state = {"groups": [{"lr": 0.5, "step": torch.tensor(2.0)}], "none": torch.zeros(0)}
    found = fingerprints(state, "optimizer")
    assert found["optimizer/groups/0/lr"] == "0.5"
    assert found["optimizer/groups/0/step"] == "2.0"
    assert found["optimizer/none"].startswith("#")


def test_a_generator_changes_with_each_draw():
    generator = numpy.random.default_rng(0)
    before = fingerprint(generator)
    generator.random()
    assert fingerprint(generator) != before


class Broken:
    def state_dict(self):
        raise RuntimeError

    def load_state_dict(self, state):
        pass


def test_only_untracked_variables_that_could_hold_state_are_read():
    model, ema = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    variables = {"model": model, "ema": ema, "n": 1, "text": "a", "odd": Broken(), "torch": torch}
    frame = types.SimpleNamespace(f_globals=variables, f_locals={"data": torch.empty(1 << 23)})

    found = untracked([frame], {id(model)})

    assert {name: item.kind for name, item in found.items()} == {"ema": "stateful", "n": "counter"}
