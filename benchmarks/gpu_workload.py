"""Training on a GPU, from random weights, so that nothing is downloaded."""

from contextlib import nullcontext

import torch
import workload

IS_REAL = torch.cuda.is_available()
PLACE = torch.device("cuda", 0) if IS_REAL else torch.device("cpu")


def synchronize():
    """The program's own stream. A drain goes on meanwhile."""
    if IS_REAL:
        torch.cuda.current_stream().synchronize()


def sums_of(state):
    return [tensor.view(-1).view(torch.int32).sum().item() for tensor in state.values()]


class _Training(workload.Training):
    def begin(self, model):
        self.model = model.train()
        self.optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-4, fused=True)
        for _ in range(6):
            self.step()

    def step(self, guard=nullcontext):
        """It reads its loss, as a loop that logs does."""
        with torch.autocast("cuda", torch.bfloat16, enabled=IS_REAL):
            loss = self.loss()
        loss.backward()
        with guard():
            self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()

    def state(self):
        state = {}
        for name, parameter in self.model.named_parameters():
            moments = self.optimizer.state.get(parameter, {})
            state |= {name: parameter.detach()} | {f"{name}.{key}": tensor for key, tensor in moments.items()}
        return state

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer}


class Pretraining(_Training):
    """GPT-2 large learns the bytes of the licence: 9.3 GB of fp32 weights and AdamW state."""

    def __init__(self):
        import transformers

        sizes = {"n_embd": 1280, "n_layer": 36, "n_head": 20}
        small = {"n_embd": 256, "n_layer": 2, "n_head": 4, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
        self._shape = (4, 1024) if IS_REAL else (1, 32)
        torch.manual_seed(0)
        with PLACE:
            self._text = torch.tensor(list((workload.ROOT / "LICENSE").read_bytes()))
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**(sizes if IS_REAL else small)))
        self.begin(model)

    def loss(self):
        rows, length = self._shape
        starts = torch.randint(len(self._text) - length, (rows, 1), device=PLACE)
        batch = self._text[starts + torch.arange(length, device=PLACE)]
        return self.model(batch, labels=batch).loss


class Lora(_Training):
    """8.6 GB of frozen bf16 layers, each with an adapter of rank 8."""

    def __init__(self):
        layers, self._width = (64, 8192) if IS_REAL else (4, 2048)
        with PLACE:
            model = torch.nn.Sequential(*(_Adapted(self._width, 8 if IS_REAL else 1) for _ in range(layers)))
        self.begin(model)

    def loss(self):
        return self.model(torch.randn(64 if IS_REAL else 1, self._width, device=PLACE)).square().mean()


class _Adapted(torch.nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.weight = torch.nn.Parameter((torch.randn(width, width) / width**0.5).bfloat16(), requires_grad=False)
        self.down, self.up = torch.nn.Linear(width, rank, bias=False), torch.nn.Linear(rank, width, bias=False)

    def forward(self, x):
        return torch.tanh(x.bfloat16() @ self.weight + self.up(self.down(x))).float()
