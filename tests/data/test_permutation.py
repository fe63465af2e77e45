import numpy
from hypothesis import given
from hypothesis import strategies as st

from onward.data.order import shuffled, shuffled_from

counts = st.one_of(st.integers(0, 70), st.integers(4090, 4100), st.integers(4097, 20_000))
seeds = st.integers(0, 2**63 + 10**6)


@given(counts, seeds, st.data())
def test_every_sample_comes_once_and_any_stretch_can_be_computed_alone(count, seed, data):
    whole = shuffled(count, seed, 0, count)
    assert sorted(whole) == list(range(count))
    start = data.draw(st.integers(0, count))
    stop = data.draw(st.integers(start, count + 5))
    assert shuffled(count, seed, start, stop) == whole[start:stop]
    assert list(shuffled_from(count, seed, start)) == whole[start:]


def test_a_place_in_a_vast_data_set_needs_none_before_it():
    found = shuffled(10**12, 1, 10**12 - 100, 10**12)
    assert len(set(found)) == 100
    assert max(found) < 10**12


def test_neighbouring_seeds_give_unrelated_orders():
    for count in (1000, 10_000):
        orders = [range(count), *(shuffled(count, seed, 0, count) for seed in range(4))]
        assert numpy.abs(numpy.corrcoef(orders) - numpy.eye(5)).max() < 4 / count**0.5
