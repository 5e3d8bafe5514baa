"""A `Checkpointer` under Ray Train. When a worker dies, Ray starts all of them again, and they resume exactly.

Usage: python examples/ray_train.py [STORE]
"""

import sys

import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model
from torch import nn

import tensorkeep

STEPS = 60


def train_loop_per_worker(config):
    torch.manual_seed(0)
    model = prepare_model(nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(ray.train.get_context().get_world_rank())
    batches = tensorkeep.Batches(torch.utils.data.DataLoader(torch.randn(256, 2), batch_size=16, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "data": batches}

    with tensorkeep.Checkpointer(config["store"], "ray", state=state, every=10) as ckpt:
        ckpt.restore()
        print(f"{ckpt.step} steps are done")
        for step in range(ckpt.step + 1, STEPS + 1):
            points = next(batches)
            loss = nn.functional.mse_loss(model(points), points.prod(1, True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ckpt.tick(step, {"loss": loss.item()})


def train(store):
    trainer = TorchTrainer(
        train_loop_per_worker,
        # This is an absolute path or a URL, so it means the same in each worker.
        train_loop_config={"store": store.location},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=3)),
    )
    trainer.fit()
    return store.get("ray")


if __name__ == "__main__":
    last = train(tensorkeep.Store(sys.argv[1] if len(sys.argv) > 1 else None))
    print(f"the loss at step {last.step} is {last.metrics['loss']:.6f}")
