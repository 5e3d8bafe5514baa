"""The state that is measured: distilgpt2 after a few real AdamW steps, with both moments."""

import itertools
from contextlib import nullcontext
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
CACHE = ROOT / "build" / "workload.pt"
MODEL = "distilbert/distilgpt2"
STEPS = 12
TOKENS_PER_STEP = 128


class Training:
    """Fine-tunes on the text of the licence, which every checkout has."""

    def __init__(self):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        text = " ".join((ROOT / "LICENSE").read_text().split())
        self.begin(model, torch.tensor(AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.encode(text).ids))

    def begin(self, model, tokens, batch_size=1):
        self.model, self.optimizer = model.train(), torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        size = batch_size * TOKENS_PER_STEP
        self.batches = itertools.cycle(tokens.unfold(0, size, size).view(-1, batch_size, TOKENS_PER_STEP))

    def step(self, guard=nullcontext):
        batch = next(self.batches)
        self.model(batch, labels=batch).loss.backward()
        with guard():
            self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self):
        """A flat dict of the live tensors. Tied weights are there once, since not every peer can store a tie."""
        state = {}
        for name, parameter in self.model.named_parameters():
            state[name] = parameter.detach()
            state |= {f"{name}.{key}": tensor for key, tensor in self.optimizer.state[parameter].items()}
        return state


def load(dtype=torch.float32):
    if not CACHE.exists():
        training = Training()
        for _ in range(STEPS):
            training.step()
        CACHE.parent.mkdir(exist_ok=True)
        torch.save(training.state(), CACHE.with_suffix(".part"))
        CACHE.with_suffix(".part").rename(CACHE)
    return {name: tensor.to(dtype) for name, tensor in torch.load(CACHE).items()}


def weights_of(state):
    return {name: tensor for name, tensor in state.items() if name.endswith((".weight", ".bias"))}


def one_percent_of(state):
    """The tensors that change when 99% of the bytes are frozen."""
    budget, changed = size_of(state.values()) // 100, []
    for tensor in sorted(state.values(), key=lambda tensor: -tensor.nbytes):
        if tensor.nbytes <= budget:
            budget -= tensor.nbytes
            changed.append(tensor)
    return changed


def disturb(tensors):
    """Changes last bits, so that a save has nothing in common with the one before, as after a step."""
    for tensor in tensors:
        tensor.view(-1).view(torch.uint8)[::4096] += 1


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)
