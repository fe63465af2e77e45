"""A GAN on scikit-learn's 8x8 digits: two networks, two optimizers, two updates in each step."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import onward

run = onward.start()

digits = torch.tensor(load_digits().data / 8 - 1).float()
generator = run.prepare(
    nn.Sequential(nn.Linear(16, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
)
critic = run.prepare(
    nn.Sequential(spectral_norm(nn.Linear(64, 128)), nn.LeakyReLU(0.2), nn.Linear(128, 1))
)
g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
c_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.999))
train = run.loader(digits, batch_size=64, shuffle=True, drop_last=True)
run.track(generator=generator, critic=critic, g_optimizer=g_optimizer, c_optimizer=c_optimizer)
fixed_noise = torch.randn(8, 16, device=run.device)


def fakes_like(real):
    return generator(torch.randn(len(real), 16, device=run.device))


def critic_loss(real):
    fake = fakes_like(real).detach()
    return F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean()


def generator_loss(real):
    return F.softplus(-critic(fakes_like(real))).mean()


for epoch in run.epochs(run.config.get("epochs", 30)):
    for real in train:
        run.update(c_optimizer, critic_loss, real)
        run.update(g_optimizer, generator_loss, real)
    generator.eval()
    with torch.no_grad():
        samples = generator(fixed_noise)
    generator.train()
    print(f"epoch {epoch + 1}: the samples' pixels vary by {samples.std(0).mean():.2f}")
