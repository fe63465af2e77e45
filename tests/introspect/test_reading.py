"""Which attributes a data set assigns as it is read."""

import functools

from onward.introspect.reading import assigned_by_reading


class Reader:
    def __init__(self):
        self.path = "rows"

    def read(self, key):
        self.files[key] = open(self.path)  # noqa: SIM115
        self.hits[key] += 1


class Data:
    def __getitem__(self, index):
        self.reads += 1
        self.turns = self.turns + 1
        if (shard := index // self.size) != self.shard:
            self.shard = shard
        sample = self.make()
        sample["image"] = self.transform(sample)
        sample[index] = self.weight
        sample.label = index
        return Reader().read(index), self.table, self.index

    @property
    def table(self):
        self._table = {}

    @functools.cached_property
    def index(self):
        return {}

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_assignments_are_followed_through_methods_but_no_counter_is_among_them():
    found = assigned_by_reading(frozenset([Data, Reader]))

    assert found == {"shard", "files", "_table", "index"}
