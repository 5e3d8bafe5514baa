"""What a script chooses, and may choose otherwise at a resume: rates, and which parameters train."""

from typing import Any

from . import handles

_NUMBERS = (bool, int, float)


def _is_setting(value: object) -> bool:
    return type(value) in _NUMBERS or (type(value) is tuple and all(type(one) in _NUMBERS for one in value))


def of(obj: Any) -> dict[str, Any]:
    """The numbers of an optimizer's groups, or of a scheduler. The learning rate is that before any schedule."""
    if handles.is_a(obj, "torch.optim.lr_scheduler", "LRScheduler"):
        return {
            name: one for name, one in vars(obj).items() if _is_setting(one) and name[0] != "_" and name != "last_epoch"
        }
    found: dict[str, Any] = {}
    for number, group in enumerate(obj.param_groups if handles.is_optimizer(obj) else ()):
        rate = group.get("initial_lr", group.get("lr"))
        values = group | {"lr": float(rate) if handles.is_a(rate, "torch", "Tensor") else rate}
        suffix = f" of group {number}" if len(obj.param_groups) > 1 or number else ""
        found |= {name + suffix: one for name, one in values.items() if _is_setting(one) and name != "initial_lr"}
    return found


def describe_overridden(path: str, obj: Any, chosen: dict[str, Any], chosen_before: dict[str, Any]) -> str | None:
    """A warning, if the script has new settings that the restore has just replaced with the saved ones."""
    in_force = of(obj)
    new = (name for name, value in chosen.items() if chosen_before.get(name, value) != value)
    lines = [
        f"\n  {name}: the saved {in_force[name]} is in force, not this script's {chosen[name]}"
        for name in new
        if in_force.get(name, chosen[name]) != chosen[name]
    ]
    if not lines:
        return None
    way = (
        "set it in its param_groups, and in a scheduler's base_lrs,"
        if handles.is_optimizer(obj)
        else "set its attribute"
    )
    return f"{path} goes on with its saved settings{''.join(lines)}\nhint: to use the new value, {way} after restore()"


class Switches:
    """Which of a module's parameters train, and which of its layers are in training mode."""

    def __init__(self, module: Any) -> None:
        self._parameters = dict(module.named_parameters())
        self._layers = {name: part for name, part in module.named_modules() if _has_modes(part)}
        self.first_trainable, self._first_modes = self.trainable(), self._modes()

    def trainable(self) -> bytes:
        return bytes([one.requires_grad for one in self._parameters.values()])

    def first_unlike(self, trainable: bytes) -> tuple[str, bool] | None:
        """The first parameter whose `requires_grad` is not as in `trainable`, and what it is there."""
        now = self.trainable()
        if len(now) != len(trainable) or now == trainable:
            return None
        return next((name, bool(b)) for name, a, b in zip(self._parameters, now, trainable, strict=True) if a != b)

    def _modes(self) -> list[bool]:
        return [layer.training for layer in self._layers.values()]

    def first_in_own_mode(self, module: Any) -> str | None:
        """A layer that has been put into evaluation mode by itself. Scripts switch whole models all the time."""
        modes = zip(self._layers, self._first_modes, self._modes(), strict=True)
        return next((name for name, first, now in modes if first and not now and module.training), None)


def _has_modes(layer: Any) -> bool:
    return handles.is_a(layer, "torch.nn.modules.batchnorm", "_NormBase")
