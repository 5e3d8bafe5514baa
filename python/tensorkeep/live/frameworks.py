"""The state of Keras and Flax objects, which have no `state_dict`."""

import sys
from collections.abc import Callable
from typing import Any

from ..errors import Mismatch
from ..state.libraries import is_a
from ..state.nodes import join, plain

SaveAndLoad = tuple[Callable[[], Any], Callable[[Any], object]]


def is_keras_layer(obj: object) -> bool:
    return is_a(obj, "keras", "Layer")


def is_model(obj: object) -> bool:
    return is_keras_layer(obj) or is_a(obj, "flax.nnx", "Module")


def shapes_in(state: Any, path: str, describe: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """The shape of each array in a live state, or with `describe` in a saved one, by path."""
    inner = plain(state)
    if not isinstance(inner, dict | list):
        stored = describe(state) if describe else None
        # A random key has the shape of its data once it is stored.
        is_key = "key" in str(getattr(state, "dtype", ""))
        return {path: stored[1] if stored else None if describe or is_key else getattr(state, "shape", None)}
    items = inner.items() if isinstance(inner, dict) else enumerate(inner)
    return {name: shape for key, item in items for name, shape in shapes_in(item, join(path, key), describe).items()}


def save_and_load(obj: Any) -> SaveAndLoad | None:
    if is_keras_layer(obj) or is_a(obj, "keras", "Optimizer") or is_a(obj, "keras", "Metric"):
        return _of_variables(lambda: obj.variables, type(obj).__name__)
    if any(is_a(obj, "flax.nnx", name) for name in ("Module", "Optimizer", "Rngs", "Metric")):
        nnx = sys.modules["flax.nnx"]

        def load(saved: Any) -> None:
            state = nnx.state(obj)
            nnx.replace_by_pure_dict(state, saved)
            nnx.update(obj, state)

        return lambda: nnx.to_pure_dict(nnx.state(obj)), load
    return None


def keras_optimizer_of(model: Any) -> SaveAndLoad | None:
    """A compiled model's optimizer, which makes its variables only at the first step."""
    optimizer = getattr(model, "optimizer", None) if is_keras_layer(model) else None
    if not is_a(optimizer, "keras", "Optimizer"):
        return None
    save, load = _of_variables(lambda: model.optimizer.variables, type(optimizer).__name__)

    def build_and_load(saved: Any) -> None:
        if not model.optimizer.built and len(saved) > len(model.optimizer.variables):
            model.optimizer.build(model.trainable_variables)
        load(saved)

    return save, build_and_load


def _of_variables(variables: Callable[[], list[Any]], owner: str) -> SaveAndLoad:
    def save() -> list[Any]:
        is_torch = sys.modules["keras"].config.backend() == "torch"
        return [one.value.detach() if is_torch else one.numpy() for one in variables()]

    def load(saved: list[Any]) -> None:
        if [tuple(one.shape) for one in saved] != [tuple(one.shape) for one in variables()]:
            raise Mismatch(
                f"the {len(saved)} saved variables do not fit the {len(variables())} of this {owner}\n"
                "hint: compile the model as the saved run did"
            )
        for variable, value in zip(variables(), saved, strict=True):
            variable.assign(value)

    return save, load
