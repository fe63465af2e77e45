"""A training that meets a bad sample, a NaN and a full memory in its second epoch."""

import torch

import onward

POISONOUS, NONFINITE, TOO_LARGE = 5, 6, 7  # steps


class Samples:
    epoch = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if self.epoch and index == 3:
            raise OSError("unreadable")
        return torch.full((2,), index / 16)


def train(run):
    model, samples = run.prepare(torch.nn.Linear(2, 1)), Samples()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = run.loader(samples, batch_size=4)
    run.track(model=model, optimizer=optimizer)

    def loss_fn(batch):
        if run.step == TOO_LARGE and len(batch) > 2:
            raise MemoryError
        return model(batch).square().mean() * (torch.nan if run.step == NONFINITE else 1)

    for samples.epoch in run.epochs(2):
        for batch in loader:
            run.update(optimizer, loss_fn, batch)
    return model.weight.tolist()


if __name__ == "__main__":
    print("weights", train(onward.start(device="cpu")))
