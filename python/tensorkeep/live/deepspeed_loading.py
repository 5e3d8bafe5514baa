"""Plans the restore of a DeepSpeed engine. Its optimizer, scheduler and counters fit together or not at all."""

import collections
import inspect
import itertools
import sys
from typing import TYPE_CHECKING, Any

from ..errors import Unsupported
from ..state.decode import Deferred
from ..state.nodes import join, plain, tags_around
from . import deepspeed, module_loading, optimizers
from .handles import is_a

if TYPE_CHECKING:
    from .merge import Merger


def plan(engine: Any, node: Any, path: str, merger: "Merger") -> Deferred:
    if deepspeed.is_wrapped(engine) and deepspeed.is_accumulating(engine):
        raise Unsupported(
            f"cannot restore {path}: DeepSpeed holds gradients that would go into the next step\n"
            "hint: restore before training, or after an optimizer's step"
        )
    load_weights = module_loading.plan(engine.module, node, path, merger)
    if load_weights is None:
        return merger.refuse(engine, path, "its module's state dict is not a dict")
    load_training = None
    if engine.basic_optimizer is not None and not merger.starts_anew:
        saved = plain(tags_around(node).get("state", {}).get(deepspeed.ATTRIBUTE))
        if why := _misfit(engine, saved, merger):
            merger.mismatches.lack(join(path, "optimizer"), why)
            merger.mismatches.hint = merger.mismatches.hint or (
                "restore(strict=False) or start_from loads the weights, and the engine's optimizer starts with no state"
            )
        else:
            load_training = _plan_training(engine, saved, path, merger)

    def load() -> Any:
        optimizer = engine.optimizer
        # Stage 3 keeps some parameters whole between steps, and those are stale now.
        if release := getattr(getattr(optimizer, "parameter_offload", optimizer), "partition_all_parameters", None):
            release()
        for parameter in engine.module.parameters():
            # These are the copies of `zero_hpz_partition_size`. DeepSpeed drops only those of trained parameters.
            if hasattr(parameter, "ds_secondary_tensor"):
                parameter.ds_secondary_tensor = None
        load_weights()
        if load_training:
            load_training()
        elif deepspeed.is_wrapped(engine):
            # The next step would put the old master weights back.
            optimizer.refresh_fp32_params()
        if hasattr(optimizer, "checkpoint_event_epilogue"):
            optimizer.checkpoint_event_epilogue()
        return engine

    return load


def _misfit(engine: Any, saved: dict[str, Any] | None, merger: "Merger") -> str | None:
    if not saved:
        return "not in the checkpoint"
    if merger.ranks_differ and deepspeed.is_partitioned(engine):
        return (
            f"DeepSpeed has partitioned it, and it can be restored only on as many ranks as saved it ({merger.ranks})"
        )
    layout = merger.side_decoder().plan(saved["layout"], "")()
    for name, here in deepspeed.layout(engine).items():
        if (before := layout.get(name)) != here:
            if name == "parameters":
                before, here = next(pair for pair in itertools.zip_longest(before, here) if pair[0] != pair[1])
            return f"saved with {name} {before}, here {here}"
    return None


def _plan_training(engine: Any, saved: dict[str, Any], path: str, merger: "Merger") -> Deferred:
    steps: list[Deferred] = []
    if deepspeed.is_wrapped(engine):
        state = _borrow(deepspeed.optimizer_state(engine), saved["optimizer"], join(path, "optimizer"), merger)
        steps.append(lambda: _load_optimizer(engine, state()))
    for name, part in deepspeed.stateful_parts(engine).items():
        if name in saved:
            steps.append(merger.merge(part, saved[name], join(path, name), must_stay=True))
        else:
            merger.mismatches.lack(join(path, name), "not in the checkpoint")
    counters = merger.plan(saved["counters"], path)

    def load() -> None:
        for step in steps:
            step()
        if _has_cpu_kernel(engine):
            _replay_steps(engine.basic_optimizer)
        vars(engine).update(counters())
        if saved["is_at_step"]:
            # The script may now accumulate over another number of batches.
            engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()
        if type(scheduler := engine.lr_scheduler).__module__.startswith("deepspeed."):
            # Its state dict leaves this out, and `get_last_lr` fails without it.
            scheduler._last_lr = [group["lr"] for group in engine.optimizer.param_groups]

    return load


def _load_optimizer(engine: Any, saved: dict[str, Any]) -> None:
    optimizer = engine.optimizer
    live = optimizer.state_dict()
    state = live | saved
    if scaler := live.get("loss_scaler"):
        vars(scaler).update(saved["loss_scaler"])
        state["loss_scaler"] = scaler
    with optimizers.loading_exactly(optimizer.optimizer):
        if deepspeed.is_partitioned(engine):
            # It wants the state dicts of all ranks, and looks only at its own.
            optimizer.load_state_dict([state] * engine.dp_world_size, load_from_fp32_weights=True)
        else:
            optimizer.load_state_dict(state)


def _has_cpu_kernel(engine: Any) -> bool:
    kinds = ["DeepSpeedCPUAdam", *(["FusedAdam"] if engine.device.type == "cpu" else [])]
    return any(is_a(engine.basic_optimizer, "deepspeed.ops.adam", kind) for kind in kinds)


def _replay_steps(adam: Any) -> None:
    """That kernel keeps the powers of the betas as running products. After a load they would round otherwise."""
    torch = sys.modules["torch"]
    steps = max((int(state["step"]) for state in adam.state.values() if state), default=0)
    betas = max(beta for group in adam.param_groups for beta in group["betas"])
    # By then, one minus any such power is one.
    if betas**steps < 2**-30:
        return
    groups = [group | {"params": [torch.zeros(1, dtype=torch.float32, device="cpu")]} for group in adam.param_groups]
    for group in groups:
        group["params"][0].grad = torch.zeros_like(group["params"][0])
    before, step = (adam.param_groups, adam.state), inspect.unwrap(type(adam).step)
    adam.param_groups, adam.state = groups, collections.defaultdict(dict)
    try:
        for _ in range(steps):
            step(adam)
    finally:
        adam.param_groups, adam.state = before


def _borrow(live: Any, node: Any, path: str, merger: "Merger") -> Deferred:
    """Master weights and moments are read into the live ones, since a device may have no room for a second copy."""
    if type(node) is dict and isinstance(live, dict):
        entries = {key: _borrow(live.get(key), item, join(path, key), merger) for key, item in node.items()}
        return lambda: {key: entry() for key, entry in entries.items()}
    if type(node) is list and isinstance(live, list) and len(node) == len(live):
        items = [_borrow(one, node[index], join(path, index), merger) for index, one in enumerate(live)]
        return lambda: [item() for item in items]
    return merger.borrow(live, node, path)
