"""Gradients that wait for an optimizer's step, as they do while they accumulate.

Most loops leave the last step's gradients in place until the next begins. Those are used up, and are not saved.
"""

import sys
from typing import Any

_MARK = "_tensorkeep_version_at_step"


class StepWatcher:
    """Marks one gradient at each step of an optimizer. If that one is unchanged at a save, all are used up."""

    def __init__(self, optimizer: Any) -> None:
        # Accelerate's optimizer has no hooks of its own.
        optimizer = self._optimizer = (
            vars(optimizer).get("optimizer", optimizer) if _lacks_hooks(optimizer) else optimizer
        )
        self._witness: Any = None
        self._can_tell = not _lacks_hooks(optimizer)
        self._hook = optimizer.register_step_post_hook(self._note_step) if self._can_tell else None
        # What is there before training begins is left from a trial pass.
        self._note_step()

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _parameters(self) -> list[Any]:
        return [one for group in self._optimizer.param_groups for one in group["params"]]

    def _note_step(self, *_: object) -> None:
        if sys.modules["torch"].compiler.is_compiling():
            self._can_tell = False
            return
        if self._witness is None or self._witness.grad is None:
            self._witness = next((one for one in self._parameters() if one.grad is not None), None)
        if self._witness is not None:
            setattr(self._witness.grad, _MARK, self._witness.grad._version)

    def pending(self) -> dict[int, Any]:
        """By each parameter's position in the optimizer."""
        witness: Any = None if self._witness is None else self._witness.grad
        if not self._can_tell or (witness is not None and getattr(witness, _MARK, None) == witness._version):
            return {}
        gradients = {index: one.grad for index, one in enumerate(self._parameters()) if one.grad is not None}
        return gradients if any(map(_is_not_zero, gradients.values())) else {}


def _lacks_hooks(optimizer: Any) -> bool:
    return "_optimizer_step_post_hooks" not in getattr(optimizer, "__dict__", ())


def _is_not_zero(gradient: Any) -> bool:
    local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return bool((local._values() if local.is_sparse else local).any())


def restore(optimizer: Any, gradients: dict[int, Any]) -> bool:
    """Returns whether they fit."""
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    if not all(index < len(parameters) and parameters[index].shape == one.shape for index, one in gradients.items()):
        return False
    for index, parameter in enumerate(parameters):
        gradient = gradients.get(index)
        parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)
    return True
