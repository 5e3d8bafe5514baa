"""Compares a run that stops with one that does not, within one process."""

import torch

from tensorkeep import Checkpointer


def step_once(state):
    model, optimizer = state["model"], state["optimizer"]
    inputs = torch.randn(6, 4)

    def loss():
        optimizer.zero_grad()
        value = model(inputs).float().square().mean()
        value.backward()
        return value

    optimizer.step(loss)


def assert_resumes(store, make, step=step_once, stops=(1, 4), steps=8, make_later=None):
    """`make` builds the objects to register. Whatever `step` returns must come out the same, as must the model."""
    torch.manual_seed(0)
    whole = make()
    expected = [step(whole) for _ in range(steps)]
    seen = []
    for seed, last in enumerate([*stops, steps]):
        torch.manual_seed(seed)
        state = make_later() if seed and make_later else make()
        with Checkpointer(store, "run", state=state) as ckpt:
            ckpt.restore()
            for number in range(ckpt.step + 1, last + 1):
                seen.append(step(state))
                ckpt.tick(number)
    assert seen == expected
    torch.testing.assert_close(state["model"].state_dict(), whole["model"].state_dict(), rtol=0, atol=0)
    return state, whole
