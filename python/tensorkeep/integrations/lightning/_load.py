"""Turns a stored checkpoint back into Lightning's dict."""

import enum
import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..._engine import Reader, Tagged
from ...errors import Unsupported
from ...state import objects
from ...state.decode import Decoder, Deferred
from ...state.nodes import plain
from ...store import Store
from .._pointer import OWN_ENTRY, Pointer
from .._saver import exactly, read

trusted: set[tuple[str, str]] = set()
"""The stores and runs that this script saves into unasked. It may load from them what its own files would give it."""


class _SettingsDecoder(Decoder):
    """Gives hyperparameters their classes back, where they are stored under the tags of registered objects."""

    def plan_live(self, node: Tagged, path: str) -> Deferred:
        contents = super().plan_live(node, path)
        if node.tag not in ("enum", "object"):
            return contents
        kind = objects.find_class(node.attrs["class"])
        if not (kind and objects.is_setting(kind) and issubclass(kind, enum.Enum) == (node.tag == "enum")):
            raise Unsupported(
                f"{path} was saved from a {node.attrs['class']}, and there is no such enum, dataclass or namespace\n"
                "hint: import the module that defines it first"
            )
        if node.tag == "enum":
            return lambda: kind(contents())
        attributes = self.plan(node.attrs.get("attributes", {}), path)

        def build() -> Any:
            made = objects.make_empty(kind)
            if isinstance(made, dict):
                dict.update(made, contents())
            objects.set_attributes(made, attributes() if isinstance(made, dict) else contents())
            return made

        return build


def decode(reader: Reader, device: Any, allow_pickle: bool, without: Collection[str] = ()) -> Any:
    decoder, tree = _SettingsDecoder(reader, device, allow_pickle), reader.tree()
    if without:
        tree = {name: node for name, node in plain(tree).items() if name not in without}
    build = decoder.plan(tree, "")
    decoder.read()
    return build()


def device_for(map_location: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(map_location, str | torch.device):
        return map_location
    is_default = getattr(map_location, "__name__", None) == "_default_map_location"
    return None if is_default and torch.cuda.is_available() else "cpu"


def states_to_json(states: dict[str, Any]) -> dict[str, Any]:
    """Of `ModelCheckpoint`s, which hold text and scores."""

    def score(value: Any) -> object:
        if isinstance(value, Path):
            return str(value)
        # As text, since JSON has no infinity.
        return {"score": repr(value.item()), "dtype": str(value.dtype).removeprefix("torch.")}

    plain: dict[str, Any] = json.loads(json.dumps(states, default=score))
    return plain


def as_lightning_saved(checkpoint: Any, pointer: Pointer | None) -> Any:
    def score(fields: dict[str, Any]) -> object:
        if fields.keys() != {"score", "dtype"}:
            return fields
        torch = sys.modules["torch"]
        return torch.tensor(float(fields["score"]), dtype=vars(torch).get(fields["dtype"]))

    checkpoint.pop(OWN_ENTRY, None)
    if pointer and pointer.callbacks:
        checkpoint["callbacks"] |= json.loads(json.dumps(pointer.callbacks), object_hook=score)
    return checkpoint


def load_exactly(pointer: Pointer, path: object, device: Any, allow_pickle: bool) -> Any:
    store = Store(pointer.store)
    pointer, checkpoint = exactly(pointer, store, path)
    return as_lightning_saved(read(store, checkpoint, lambda reader: decode(reader, device, allow_pickle)), pointer)


def load_pointer(text: str) -> Any:
    """What `torch.load` of a pointer file calls. The file chooses the arguments, so nothing is ever unpickled."""
    return load_exactly(Pointer.from_json(text, None), "this file", "cpu", allow_pickle=False)
