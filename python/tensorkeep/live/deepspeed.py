"""What a DeepSpeed engine holds, and which of its set-ups can be saved.

An engine is saved as its module. All else is in an attribute of that node, so `load` and exports show only weights.
"""

import sys
from collections.abc import Iterator
from typing import Any

from ..errors import Unsupported
from .handles import is_a, is_module

ATTRIBUTE = "deepspeed"

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")

_PARTITIONED = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer")
_REPLICATED = ("FP16_Optimizer", "FP16_UnfusedOptimizer")

_GROUPS = ("round_robin_bit16_groups", "bf16_groups", "fp16_groups")
_MASTER_WEIGHTS = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat_partition")
"""What those call their parameters, in the order in which they flatten them, and this rank's parts of the result."""

_OF_THE_SCRIPT = ("clip_grad", "ds_version", "param_slice_mappings", "universal_checkpoint_info", "zero_stage")
"""These entries of an optimizer's state dict follow from the config. A restore takes them from the live one."""

_OF_LOSS_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

_REFUSED = {
    "pipeline_parallelism": "pipeline parallelism",
    "has_moe_layers": "DeepSpeed's MoE layers",
    "zenflow": "ZenFlow",
    "super_offload": "SuperOffload",
    "zero_elastic_checkpoint": "elastic_checkpoint",
    "zero_quantized_weights": "quantized weights",
    "zero_quantized_nontrainable_weights": "quantized weights",
    "zero_quantized_gradients": "quantized gradients",
    "fp16_master_weights_and_gradients": "fp16 master weights",
    "bf16_master_weights_and_gradients": "bf16 master weights",
    "curriculum_learning_enabled": "curriculum learning",
    "random_ltd_enabled": "random layerwise token dropping",
    "pld_enabled": "progressive layer dropping",
    "is_deepcompile_enabled": "DeepCompile",
}
"""By the engine's attribute or method that tells whether it is in use."""


def is_engine(obj: object) -> bool:
    return is_a(obj, "deepspeed.runtime.engine", "DeepSpeedEngine")


def check_supported(obj: Any, path: str) -> None:
    """Refuses an engine that has not been tried, and the parts of one."""
    if "deepspeed" not in sys.modules:
        return
    if is_engine(obj):
        for what in _untried(obj):
            raise Unsupported(
                f"cannot save {path}: a DeepSpeed engine with {what} is not supported\n"
                "hint: call the engine's save_checkpoint, and record its files with tensorkeep.track"
            )
    elif is_a(obj, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
        raise part_refusal(path, f"is a {type(obj).__name__}")
    elif is_module(obj) and any(map(is_engine, obj.modules())):
        raise part_refusal(path, "holds a DeepSpeedEngine")
    elif is_module(obj) and has_partitions(obj):
        raise part_refusal(path, "has parameters that ZeRO stage 3 has partitioned")


def part_refusal(path: str, what: str) -> Unsupported:
    return Unsupported(
        f"cannot save {path}: it {what}\n"
        "hint: register only the DeepSpeed engine, which brings its module, optimizer and scheduler"
    )


def _untried(engine: Any) -> Iterator[str]:
    if type(engine).__name__ == "DeepSpeedHybridEngine":
        yield "hybrid_engine"
    for name, what in _REFUSED.items():
        # The engine passes unknown names on to its module.
        if name in vars(engine) or hasattr(type(engine), name):
            value = getattr(engine, name)
            yield from [what] if (value() if callable(value) else value) else []
    if engine.mp_world_size > 1 or getattr(engine, "sequence_parallel_size", 1) > 1:
        yield "tensor or sequence parallelism"
    if any(one and one.device == "nvme" for one in (engine.zero_offload_optimizer(), engine.zero_offload_param())):
        yield "NVMe offload"
    backends = getattr(getattr(engine._config, "quantization_config", None), "__dict__", {}).values()
    if any(getattr(one, "enabled", False) for one in backends):
        yield "quantized training"
    if getattr(engine.optimizer, "offloaded_states", None):
        yield "states that offload_states has moved"
    if is_wrapped(engine) and (kind := type(engine.optimizer).__name__) not in _PARTITIONED + _REPLICATED:
        yield f"a {kind}"


def is_wrapped(engine: Any) -> bool:
    """Whether an optimizer of DeepSpeed's, with master weights, is around the torch optimizer."""
    return engine.basic_optimizer is not None and engine.optimizer is not engine.basic_optimizer


def is_partitioned(engine: Any) -> bool:
    """Whether each rank has its own part of the optimizer's state."""
    return is_wrapped(engine) and type(engine.optimizer).__name__ in _PARTITIONED


def is_accumulating(engine: Any) -> bool:
    """Whether gradients wait for the optimizer's next step."""
    if getattr(engine, "_unmanaged_backward_count", 0):
        return True
    # Accelerate tells the engine which backward pass is the last.
    if (is_boundary := engine._is_gradient_accumulation_boundary) is not None:
        return not is_boundary
    is_managed = not hasattr(type(engine), "managed_gradient_accumulation") or engine.managed_gradient_accumulation()
    return bool(is_managed and engine.micro_steps % engine.gradient_accumulation_steps())


def inexact(engine: Any) -> Iterator[tuple[str, str]]:
    """Each reason why a resume from now may not be exact, with the way out."""
    if is_wrapped(engine) and is_accumulating(engine):
        hint = "tick only after an optimizer's step"
        yield "is in the middle of DeepSpeed's gradient accumulation, whose gradients are not saved", hint
    uses_autocast = hasattr(type(engine), "torch_autocast_enabled") and engine.torch_autocast_enabled()
    if uses_autocast and getattr(engine.optimizer, "persistent_parameters", None):
        hint = "set stage3_param_persistence_threshold to 0"
        yield "rounds differently in an engine's first step, under ZeRO stage 3 with torch_autocast", hint


def has_partitions(module: Any) -> bool:
    return "deepspeed" in sys.modules and any(hasattr(one, "ds_id") for one in module.parameters())


def replacements(module: Any) -> Iterator[tuple[Any, str, Any]]:
    """The attributes with which the layers of a module under stage 3 seem to have whole parameters."""
    from ..state.flat_shards import Range, stand_in

    def whole(parameter: Any) -> Any:
        if not hasattr(parameter, "ds_id"):
            return parameter
        group, padded = parameter.ds_process_group or sys.modules["torch.distributed"].group.WORLD, parameter.ds_tensor
        start = group.rank() * padded.numel()
        local = padded.detach()[: max(0, parameter.ds_numel - start)]
        return stand_in(Range(local, start, id(parameter)), parameter.ds_shape, group.size())

    for layer in module.modules():
        yield layer, "_parameters", {name: whole(one) for name, one in layer._parameters.items()}


def stateful_parts(engine: Any) -> dict[str, Any]:
    """Those that are saved as if they were registered."""
    scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    parts = {
        "optimizer": None if is_wrapped(engine) else engine.basic_optimizer,
        "scheduler": engine.lr_scheduler,
        "scaler": scaler or vars(engine).get("torch_autocast_z0_gradscaler"),
    }
    return {name: part for name, part in parts.items() if part is not None}


def values(engine: Any) -> dict[str, Any]:
    """What is saved beside those."""
    counters = {name: getattr(engine, name) for name in _COUNTERS}
    found = {"layout": layout(engine), "counters": counters, "is_at_step": not is_accumulating(engine)}
    return found | ({"optimizer": optimizer_state(engine)} if is_wrapped(engine) else {})


def is_per_rank(engine: Any, part: str) -> bool:
    """A `GradScaler` looks for overflow only in its rank's partition."""
    return part in ("optimizer", "scaler") and is_partitioned(engine)


def layout(engine: Any) -> dict[str, Any]:
    """What must be the same for the flat state of DeepSpeed's optimizer to mean the same."""
    if not is_wrapped(engine):
        return {"ZeRO stage": 0, "wrapper": None}
    optimizer, names = engine.optimizer, {id(one): name for name, one in engine.module.named_parameters()}
    groups = next(vars(optimizer)[kind] for kind in _GROUPS if kind in vars(optimizer))
    masters = next((vars(optimizer)[kind] for kind in _MASTER_WEIGHTS if kind in vars(optimizer)), ())

    def describe(parameter: Any) -> str:
        name = names.get(id(parameter), "").replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")
        return f"{name} {tuple(getattr(parameter, 'ds_shape', parameter.shape))}"

    return {
        "ZeRO stage": int(engine.zero_optimization_stage()),
        "wrapper": type(optimizer).__name__,
        "optimizer": type(engine.basic_optimizer).__name__,
        "precision": "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32",
        "dynamic loss scale": bool(engine.fp16_enabled() and engine.dynamic_loss_scale()),
        "parameters": [f"{describe(one)} in group {number}" for number, group in enumerate(groups) for one in group],
        "partition sizes": [one.numel() for one in masters],
        "padding": [sum(group) for group in getattr(optimizer, "round_robin_bit16_padding", ())],
    }


def optimizer_state(engine: Any) -> dict[str, Any]:
    """The state dict of DeepSpeed's optimizer, as tensors and plain values."""
    state = {key: value for key, value in engine.optimizer.state_dict().items() if key not in _OF_THE_SCRIPT}
    if scaler := state.get("loss_scaler"):
        state["loss_scaler"] = {name: getattr(scaler, name) for name in _OF_LOSS_SCALER if hasattr(scaler, name)}
    return state
