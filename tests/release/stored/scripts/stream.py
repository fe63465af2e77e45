"""A stream that has a state, beside one that a resume has to replay."""

from task import prepare, sample
from work import did_step

import onward


class Counting:
    """Each pass goes on with the next 30 numbers."""

    taken = 0

    def __iter__(self):
        for _ in range(30 - self.taken % 30):
            self.taken += 1
            yield sample(self.taken)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class Replayed:
    def __iter__(self):
        return map(sample, range(30))


run = onward.start()
_, update = prepare(run)
train = run.loader(Counting(), batch_size=6)
extra = run.loader(Replayed(), batch_size=6, name="extra")

for _ in run.epochs(3):
    for batch, (indices, x) in zip(train, extra, strict=False):
        update(batch)
        run.log(extra=x.mean())
        did_step(run.step, batch[0] * 100 + indices)
