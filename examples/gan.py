"""A GAN: two models, two optimizers, an average of the generator, and a history, all resumed together.

Usage: python examples/gan.py [STORE]
"""

import sys

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim import Adam, swa_utils

import tensorkeep

STEPS = 600
CENTRE = torch.tensor([2.0, -1.0])


def network(outputs):
    return nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()


torch.manual_seed(0)
generator, critic = network(2), network(1)
generator_optimizer, critic_optimizer = (Adam(one.parameters(), 0.002, (0.5, 0.99)) for one in (generator, critic))
average = swa_utils.AveragedModel(generator, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))
fixed_noise, history = torch.randn(500, 2), []

store = sys.argv[1] if len(sys.argv) > 1 else None
state = {
    "generator": generator,
    "critic": critic,
    "average": average,
    "optimizers": [generator_optimizer, critic_optimizer],
    "fixed_noise": fixed_noise,
    "history": history,
}

# A GAN has no loss to rank by, so this keeps a checkpoint every 200 steps to compare by eye.
with tensorkeep.Checkpointer(store, "gan", state=state, every=100, keep=tensorkeep.Keep(every_steps=200)) as ckpt:
    ckpt.restore()
    for step in range(ckpt.step + 1, STEPS + 1):
        real, fake = CENTRE + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 2))
        descend(critic_optimizer, softplus(-critic(real)) + softplus(critic(fake.detach())))
        descend(generator_optimizer, softplus(-critic(fake)))
        average.update_parameters(generator)
        if step % 100 == 0:
            history.append((step, average(fixed_noise).mean(0).dist(CENTRE).item()))
        ckpt.tick(step)

for step, distance in history:
    print(f"step {step}: the samples' mean is {distance:.4f} from the data's")
