"""What a script chooses, and may choose otherwise at a resume: rates, and which parameters train."""

import copy
import operator
from collections import Counter
from typing import Any

from ..state import changes
from . import handles

_NUMBERS = (bool, int, float)


def _is_setting(value: Any) -> bool:
    return type(value) in _NUMBERS or (isinstance(value, tuple | list) and all(type(one) in _NUMBERS for one in value))


def _is_scheduler(obj: object) -> bool:
    is_alike = type(obj).__name__.endswith("Scheduler") and handles.is_optimizer(getattr(obj, "optimizer", None))
    return is_alike or handles.is_a(obj, "torch.optim.lr_scheduler", "LRScheduler")


def of(obj: Any) -> dict[str, Any]:
    """The numbers of an optimizer's groups, or of a scheduler. The learning rate is that before any schedule."""
    if _is_scheduler(obj):
        own = {name: sorted(one) if isinstance(one, Counter) else one for name, one in vars(obj).items()}
        names = (name for name in own if _is_setting(own[name]) and not name.startswith(("_", "last_", "base_")))
        return {name: copy.copy(own[name]) for name in names}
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
        f"\n  {name}: the saved {in_force[name]} is used, not this script's {chosen[name]}"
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
    return f"{path} keeps its saved settings{''.join(lines)}\nhint: to use the new value, {way} after restore()"


class Switches:
    """What a script may switch in a module: which parameters train, which layers it has, and their modes."""

    def __init__(self, module: Any) -> None:
        self._parameters = dict(module.named_parameters())
        parts = dict(module.named_modules())
        self._layers = {name: part for name, part in parts.items() if _has_modes(part)}
        self._children = {name: (part, dict(part._modules)) for name, part in parts.items() if part._modules}
        self._attributes = {name: _numbers_on(one) for name, one in self._parameters.items() if vars(one)}
        self.first_trainable, self._first_modes = self.trainable(), self._modes()

    def trainable(self) -> bytes:
        return bytes([one.requires_grad for one in self._parameters.values()])

    def first_unlike(self, trainable: bytes) -> tuple[str, bool] | None:
        """The first parameter whose `requires_grad` is not as in `trainable`, and what it is there."""
        now = self.trainable()
        if len(now) != len(trainable) or now == trainable:
            return None
        return next((name, bool(b)) for name, a, b in zip(self._parameters, now, trainable, strict=True) if a != b)

    def first_replaced(self) -> str | None:
        for name, (parent, before) in self._children.items():
            if type(now := parent._modules) is dict and not all(map(operator.is_, now.values(), before.values())):
                # A new layer of the same class, or a wrapper around the old one, loads the same state.
                kinds = ((key, layer, now.get(key, layer)) for key, layer in before.items())
                for key, old, new in kinds:
                    if type(new) is not type(old) and not (
                        new is not None and any(part is old for part in new.modules())
                    ):
                        return f"{name}.{key}".lstrip(".")
        return None

    def first_changed_on_parameter(self) -> str | None:
        for name, parameter in self._parameters.items():
            for attribute, value in _numbers_on(parameter).items() if vars(parameter) else ():
                if self._attributes.get(name, {}).get(attribute) != value:
                    return f"{name}/{attribute}"
        return None

    def _modes(self) -> list[bool]:
        return [layer.training for layer in self._layers.values()]

    def first_in_own_mode(self, module: Any) -> str | None:
        """A layer that has been put into evaluation mode by itself. Scripts switch whole models all the time."""
        modes = zip(self._layers, self._first_modes, self._modes(), strict=True)
        return next((name for name, first, now in modes if first and not now and module.training), None)


def _has_modes(layer: Any) -> bool:
    return handles.is_a(layer, "torch.nn.modules.batchnorm", "_NormBase") or handles.is_a(layer, "torch.nn", "Dropout")


def _numbers_on(parameter: Any) -> dict[str, Any]:
    public = ((name, one) for name, one in vars(parameter).items() if not name.startswith(("_", "ds_")))
    return {name: changes.fingerprint(one) for name, one in public if type(one).__name__ in ("int", "float", "Tensor")}
