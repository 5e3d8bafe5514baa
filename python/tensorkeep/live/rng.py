"""The global random streams of Python, NumPy and torch. They are small, and are stored inline."""

import importlib
import logging
import random
import sys
from typing import Any, cast

from ..state import libraries


def capture() -> dict[str, Any]:
    streams: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        streams["numpy"] = _without_arrays(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        streams["torch"] = bytes(torch.get_rng_state().tolist())
        if torch.cuda.is_initialized():
            streams["cuda"] = [bytes(state.tolist()) for state in torch.cuda.get_rng_state_all()]
    return streams


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(item) for key, item in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def restore(streams: dict[str, Any]) -> None:
    """A library that is not imported yet is imported for this, or it would seed itself afresh later."""
    random.setstate(streams["python"])
    if "numpy" in streams and libraries.is_installed("numpy"):
        importlib.import_module("numpy.random").set_state(streams["numpy"])
    if "torch" in streams and libraries.is_installed("torch"):
        import torch

        def tensor(state: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(state), dtype=torch.uint8)

        torch.set_rng_state(tensor(streams["torch"]))
        if "cuda" in streams:
            saved, here = len(streams["cuda"]), torch.cuda.device_count()
            if here:
                # Until then torch queues what is set, and applies an earlier `manual_seed` last.
                cast(Any, torch.cuda).init()
            for device, state in enumerate(streams["cuda"][:here]):
                torch.cuda.set_rng_state(tensor(state), device)
            if saved != here:
                logging.getLogger("tensorkeep").warning(
                    "random streams were saved for %d GPUs; here are %d", saved, here
                )
