"""A function that saves and resumes as RITM's trainer does."""

import torch
from work import await_stop, did


def main(config):
    weights = {"weight": torch.zeros(2)}
    if config.resume_exp:
        (path,) = config.CHECKPOINTS_PATH.glob(f"{config.resume_prefix}*.pth")
        weights = torch.load(path)["state_dict"]
    for epoch in range(config.start_epoch, 4):
        await_stop(epoch)
        weights["weight"] = weights["weight"] * 10 + torch.tensor([epoch, config.batch_size])
        torch.save({"state_dict": weights}, config.CHECKPOINTS_PATH / f"{epoch:03d}.pth")
        did(f"epoch {epoch} of {config.exp_name}: {weights['weight'].tolist()}")
