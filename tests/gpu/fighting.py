"""Programs that change their state in the ways that are hardest on a snapshot."""

import torch
from gpu_support import assert_same
from torch import nn

from tensorkeep import Checkpointer, Conflict


class Program:
    """`train` is queued late just before a save, and `fight` runs straight after it."""

    optimizer_options = {"foreach": True}  # noqa: RUF012
    stream = 0
    breaks_overlap = False
    """Whether it changes an optimizer's tensors outside a step."""

    def __init__(self, gpu):
        torch.manual_seed(0)
        self.gpu, self.model = gpu, self.network().to(gpu.place)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, **self.optimizer_options)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.batch = torch.randn(4, 3, 4, 4, device=gpu.place)

    def network(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(48, 33), nn.Tanh(), nn.Linear(33, 5))

    def warm_up(self):
        Program.train(self)

    def train(self):
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

    def fight(self):
        self.train()

    def tensors(self, state=None):
        state = state or {name: one.state_dict() if name != "other" else one for name, one in self.state.items()}
        return [dict(state["model"]), state["optimizer"]["state"], state.get("other", [])]

    def copy_of_tensors(self):
        return torch.utils._pytree.tree_map(torch.clone, self.tensors())


class Foreach(Program):
    pass


class Fused(Program):
    optimizer_options = {"fused": True}  # noqa: RUF012


class DataWrites(Program):
    breaks_overlap = True

    def fight(self):
        for parameter in self.model.parameters():
            parameter.data.mul_(0.9)


class EmaSwap(Program):
    breaks_overlap = True

    def __init__(self, gpu):
        super().__init__(gpu)
        self.state["other"] = [parameter.detach() / 2 for parameter in self.model.parameters()]

    def fight(self):
        for parameter, average in zip(self.model.parameters(), self.state["other"], strict=True):
            weights = parameter.detach().clone()
            parameter.data.copy_(average)
            average.copy_(weights)


class Replaced(Program):
    """Each tensor gets other memory, and the old is freed."""

    def fight(self):
        moments = [one for state in self.optimizer.state.values() for one in state.values()]
        for tensor in (*self.model.parameters(), *moments):
            tensor.data = tensor.data + 1
            torch.full_like(tensor, 7)


class Resized(Program):
    """As FSDP frees and gathers its parameters."""

    breaks_overlap = True

    def fight(self):
        for parameter in self.model.parameters():
            weights = parameter.detach().clone()
            self.gpu.free_storage(parameter)
            parameter.untyped_storage().resize_(weights.nbytes)
            parameter.data.copy_(weights * 0.9)


class BatchNorm(Program):
    """Its forward pass writes. Its first weight is strided."""

    def network(self):
        layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 5))
        return layers.to(memory_format=torch.channels_last)


class SideStream(Program):
    """No other stream ever waits for the one that it trains on."""

    stream = 1

    def warm_up(self):
        super().warm_up()
        self.gpu.finish()

    def fight(self):
        self.gpu.queue(self.train, self.stream)


class Graph(Program):
    """A replay calls no hook, and counts no version."""

    def __init__(self, gpu):
        self.optimizer_options = {"fused": True, "capturable": gpu.is_real}
        super().__init__(gpu)

    def warm_up(self):
        if not self.gpu.is_real:
            step = type(self.optimizer).step.__wrapped__
            self.optimizer.step = lambda: step(self.optimizer)
            return Program.train(self)
        self.gpu.finish()
        self.gpu.queue(lambda: Program.train(self), 1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            Program.train(self)
        self.train = graph.replay


class Compiled(Program):
    def warm_up(self):
        super().warm_up()
        compile = torch.compile if self.gpu.is_real else lambda work: torch.compile(work, backend="eager")
        self.optimizer.step = compile(self.optimizer.step)
        self.train()

    def network(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(48, 33, bias=False))

    breaks_overlap = True


PROGRAMS = [Foreach, Fused, DataWrites, EmaSwap, Replaced, Resized, BatchNorm, SideStream, Graph, Compiled]

WAYS = {"spare": ("auto", 1 << 30), "some spare": ("auto", 8000), "full": ("auto", 0), "overlap": ("overlap", 0)}
"""`snapshot`, and the room on the device."""


def fight(kind, way, gpu, store, saves):
    """Checks that each checkpoint is the state at its call, and returns the steps whose saves failed."""
    snapshot, room = WAYS[way]
    gpu.leave_room(room)
    program, expected, lost = kind(gpu), {}, []
    with Checkpointer(store, "run", state=program.state, snapshot=snapshot, keep="all", rng=False) as ckpt:
        program.warm_up()
        for step in range(1, saves + 1):
            gpu.queue(program.train, program.stream)
            gpu.queue(lambda step=step: expected.update({step: program.copy_of_tensors()}), program.stream)
            pending = ckpt.save(step)
            program.fight()
            try:
                pending.result()
            except Conflict:
                lost.append(step)
        gpu.finish()
    assert [one.step for one in reversed(store.checkpoints("run"))] == [step for step in expected if step not in lost]
    for step in expected.keys() - lost:
        assert_same(program.tensors(store.load(f"run@{step}", device="cpu")), expected[step])
    return lost
