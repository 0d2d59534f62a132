"""A GAN that learns a ring of points: two optimizers in one step, and averaged weights."""

import torch
import torch.nn.functional as F
from torch import nn

from onward import Trainer, TrainingConf, TrainState, WeightAverage, setup


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def fakes(model, count):
    return model["generator"](torch.randn(count, 8, device=device))


def discriminator_loss(model, real):
    judge, fake = model["discriminator"], fakes(model, len(real)).detach()
    return F.softplus(-judge(real)).mean() + F.softplus(judge(fake)).mean()


def generator_loss(model, real):
    # This passes through the discriminator, but moves the generator's parameters only.
    return F.softplus(-model["discriminator"](fakes(model, len(real)))).mean()


conf = TrainingConf(max_steps=1200, batch_size=128, print_stats_freq=400)
device = setup(conf)

ring = 2 * F.normalize(torch.randn(4096, 2)) + 0.05 * torch.randn(4096, 2)
model = nn.ModuleDict({"discriminator": mlp(2, 1), "generator": mlp(8, 2)}).to(device)
optimizers = {
    name: torch.optim.Adam(part.parameters(), lr=2e-3, betas=(0.5, 0.99))
    for name, part in model.items()
}
state = TrainState(model, optimizers, average=WeightAverage(model, decay=0.99))
losses = {"discriminator": discriminator_loss, "generator": generator_loss}
Trainer(state, losses, ring, conf, run_dir="runs/gan").fit()

with torch.no_grad(), state.average.applied():
    print(f"mean radius {fakes(model, 2000).norm(dim=1).mean():.3f}")
