"""The global random streams of Python, NumPy and torch. They are small, and are stored inline."""

import functools
import importlib
import logging
import random
import sys
from typing import Any

from ..state import libraries

log = logging.getLogger("tensorkeep")


def capture() -> dict[str, Any]:
    streams: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        streams["numpy"] = _without_arrays(numpy.random.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        streams["torch"] = bytes(torch.get_rng_state().tolist())
        if torch.cuda.is_initialized():
            streams["cuda"] = [bytes(state.tolist()) for state in torch.cuda.get_rng_state_all()]
        if others := _of_other_devices(torch):
            streams["devices"] = others
    return streams


def host_streams() -> tuple[Any, ...]:
    """The streams that a loader draws from. This is quick enough to call for each batch."""
    # An array here would keep `torch.load` from reading an export as it is.
    of_numpy = _without_arrays(sys.modules["numpy"].random.get_state(legacy=False))
    return random.getstate(), of_numpy, sys.modules["torch"].get_rng_state()


def set_host_streams(streams: tuple[Any, ...]) -> None:
    random.setstate(streams[0])
    sys.modules["numpy"].random.set_state(streams[1])
    sys.modules["torch"].set_rng_state(streams[2].cpu())


def _of_other_devices(torch: Any) -> dict[str, list[bytes]]:
    """Each kind of device has a module with CUDA's functions. A vendor's plug-in chooses the name of its own."""
    streams = {}
    for kind in ("mps", "xpu", "mtia", torch._C._get_privateuse1_backend_name()):
        module = vars(torch).get(kind)
        is_in_use = getattr(module, "is_initialized", None) or getattr(module, "is_available", None)
        try:
            if module and is_in_use and is_in_use():
                streams[kind] = [bytes(module.get_rng_state(one).tolist()) for one in range(module.device_count())]
        except (AttributeError, RuntimeError, TypeError):
            _warn_unsaved(kind)
    if "torch_xla" in sys.modules:
        _warn_unsaved("xla")
    return streams


@functools.cache
def _warn_unsaved(kind: str) -> None:
    log.warning(
        "the random streams of %s devices are not saved, so a resumed run draws other numbers there\n"
        "hint: register a Callback that gets and sets their state",
        kind,
    )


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

        torch.set_rng_state(_tensor(streams["torch"]))
        if "cuda" in streams:
            _restore_devices("cuda", streams["cuda"])
        for kind, states in streams.get("devices", {}).items():
            _restore_devices(kind, states)


def _restore_devices(kind: str, states: list[bytes]) -> None:
    module: Any = vars(sys.modules["torch"]).get(kind)
    here = module.device_count() if hasattr(module, "set_rng_state") else 0
    if here and hasattr(module, "init"):
        # Until then torch queues what is set, and applies an earlier `manual_seed` last.
        module.init()
    for device, state in enumerate(states[:here]):
        module.set_rng_state(_tensor(state), device)
    if len(states) != here:
        devices = "GPUs" if kind == "cuda" else f"{kind} devices"
        log.warning("random streams were saved for %d %s, but this process has %d", len(states), devices, here)


def _tensor(state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
