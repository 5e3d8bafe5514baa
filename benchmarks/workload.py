"""The state that is measured: distilgpt2 after a few real AdamW steps, with both moments."""

from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
CACHE = ROOT / "build" / "workload.pt"
STEPS = 12


def load():
    """A flat dict of tensors. Tied weights are there once, since not every peer can store a tie."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        torch.save(_train(), CACHE.with_suffix(".part"))
        CACHE.with_suffix(".part").rename(CACHE)
    return torch.load(CACHE)


def _train():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32).train()
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained("distilbert/distilgpt2").backend_tokenizer.encode(text).ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for batch in tokens[: STEPS * 128].view(STEPS, 1, 128):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {}
    for name, parameter in model.named_parameters():
        state[name] = parameter.detach()
        state |= {f"{name}.{key}": tensor for key, tensor in optimizer.state[parameter].items()}
    return state


def disturb(tensors):
    """Flips last bits, so that a save has nothing in common with the one before, as after a step."""
    for tensor in tensors:
        tensor.view(-1).view(torch.int32)[::1024] += 1


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)
