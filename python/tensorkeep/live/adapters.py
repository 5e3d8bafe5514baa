"""Weights that a module's `load_state_dict` does not take back: PEFT's adapters, and bitsandbytes' 4-bit layers."""

import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..state.decode import Deferred
from ..state.nodes import join
from .handles import is_a

if TYPE_CHECKING:
    from .merge import Merger

_PEFT_PREFIX = "base_model.model."


def plan_peft_adapter(module: Any, saved: dict[Any, Any], live: Any, path: str, merger: "Merger") -> Deferred | None:
    """`None` unless `saved` is an adapter as PEFT writes it: without the base model, and without the adapter's name."""
    peft = sys.modules.get("peft")
    model = next((part for part in module.modules() if isinstance(getattr(part, "peft_config", 0), dict)), None)
    if not (peft and model and model.peft_config) or all(name in live for name in saved):
        return None
    active = getattr(model, "active_adapter", None)
    adapter = active if isinstance(active, str) else next(iter(model.peft_config))
    own = peft.get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    wanted = {name.removeprefix(_PEFT_PREFIX): name for name in own}
    found = {str(name).removeprefix(_PEFT_PREFIX): name for name in saved}
    if not any(name in found for name, key in wanted.items() if key not in live):
        return None
    # An adapter may come with the embeddings, which it names as the model does.
    targets = {
        name.removeprefix(_PEFT_PREFIX): (name, one) for name, one in [*model.state_dict().items(), *own.items()]
    }
    entries = {}
    for name in wanted | found:
        where = join(path, found.get(name, name))
        stored = merger.describe_node(saved[found[name]]) if name in found else None
        if name not in found:
            merger.mismatches.lack(where, "not in the adapter")
        elif name not in targets:
            merger.mismatches.leave(where, "saved, but not in the module")
        elif stored and stored[1] != tuple(targets[name][1].shape):
            merger.mismatches.lack(where, f"saved {stored[1]}, here {tuple(targets[name][1].shape)}")
        else:
            entries[targets[name][0]] = merger.plan(saved[found[name]], where)
    merger.mismatches.count_module(len(wanted), len(entries))
    _check_scaling(model.peft_config[adapter], path, merger)

    def load() -> Any:
        peft.set_peft_model_state_dict(model, own | {key: entry() for key, entry in entries.items()}, adapter)
        return module

    return load


def _check_scaling(config: Any, path: str, merger: "Merger") -> None:
    """These settings change what the same weights compute."""
    with contextlib.suppress(OSError, ValueError):
        source = Path(merger.label)
        saved = json.loads(((source if source.is_dir() else source.parent) / "adapter_config.json").read_bytes())
        for name in ("lora_alpha", "use_rslora", "alpha_pattern"):
            if saved.get(name, here := getattr(config, name, None)) != here:
                merger.mismatches.leave(join(path, name), f"saved {saved[name]}, here {here}")
                merger.mismatches.hint = "give the LoraConfig what the adapter was trained with"


def is_quantization_state(key: str) -> bool:
    """It is text in a tensor, so its length depends on the numbers in it."""
    return ".quant_state.bitsandbytes__" in key


def load_quantization_state(module: Any, state: dict[str, Any]) -> set[str]:
    """A 4-bit layer writes its scales beside its weight, and never reads them. Returns the keys that this has used."""
    used: set[str] = set()
    for key in filter(is_quantization_state, state):
        weight_name = key.partition(".quant_state.")[0]
        layer = module.get_submodule(weight_name.rpartition(".")[0])
        if is_a(layer.weight, "bitsandbytes.nn", "Params4bit"):
            parts = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
            keys = [name for name in (key, *(f"{weight_name}.{part}" for part in parts)) if name in state]
            quantization = type(layer.weight.quant_state)
            saved = {name.removeprefix(f"{weight_name}."): state[name] for name in keys}
            layer.quant_state = layer.weight.quant_state = quantization.from_dict(saved, device=layer.weight.device)
            used.update(keys)
    return used
