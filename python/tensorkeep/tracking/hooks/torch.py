"""PyTorch."""

from ..hook import Hook

HOOKS = [
    Hook("torch.serialization:save", "save", "f", "torch", obj="obj"),
    Hook("torch.serialization:load", "load", "f", "torch"),
]
