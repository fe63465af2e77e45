import random

import numpy
from hypothesis import given
from hypothesis import strategies as st

from onward.tensors.twister import numpy_seed, python_seed

draws = st.integers(0, 5000)


@given(st.integers(0, (1 << 64) - 1), draws)
def test_pythons_seed_is_found_after_any_draws(seed, count):
    generator = random.Random(seed)
    generator.getrandbits(32 * count)
    found = python_seed(generator, 10)
    assert random.Random(found).getstate() == random.Random(seed).getstate()


@given(st.integers(0, (1 << 32) - 1), draws)
def test_numpys_seed_is_found_after_any_draws(seed, count):
    generator = numpy.random.RandomState(seed)
    generator.bytes(4 * count)
    assert numpy_seed(generator, 10) == seed


def test_a_generator_that_was_given_no_seed_has_none():
    assert python_seed(random.Random(), 100) is None
    assert numpy_seed(numpy.random.RandomState(), 100) is None
