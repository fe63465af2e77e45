"""A `Trainer` with statistics, a monitor and a schedule."""

from task import Samples, loss_of, network, optimizer_and_scheduler
from torch.utils.data import DataLoader
from work import did, did_step

import onward

run = onward.start()


class Regressor(onward.Actor):
    def __call__(self, batch):
        if self.net.training:
            did_step(run.step, batch[0])
        return loss_of(self.net, batch), {"input": batch[1].mean()}


actor = Regressor(network())
loaders = {"train": DataLoader(Samples(), 6, shuffle=True), "val": DataLoader(Samples(7), 4)}
trainer = onward.Trainer(
    actor, loaders, *optimizer_and_scheduler(actor.net), monitor="val/loss:min", early_stop=5
)
trainer.train(3)
did(f"epochs in the statistics: {list(trainer.stats['val']['loss'].epochs)}")
