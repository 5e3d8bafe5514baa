"""Makes the stock loaders of Transformers and PEFT read a folder that has a pointer in place of its weights."""

import functools
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import internal, lineage_link
from ...errors import NotFound, Unsupported
from ...records import Checkpoint
from ...state.decode import Decoder
from ...state.nodes import plain
from ...store import Store
from ...tracking import patch
from ...tracking.hook import Call, Hook
from ...tracking.installer import Installer
from .._pointer import Pointer, in_flight
from .._saver import exactly
from ._directories import POINTER, pointer_files, read_pointer

_Original = Callable[..., Any]

_ADAPTER_CONFIG = "adapter_config.json"


class StoredFolder:
    """The checkpoint that a folder's pointer names."""

    def __init__(self, store: Store, checkpoint: Checkpoint, key: str | None) -> None:
        folder = internal.folder(store, checkpoint.id, key)
        if folder is None:
            raise Unsupported(
                f"{checkpoint!r} holds no Hugging Face model\n"
                "hint: store.load reads its tensors, and store.path gives it as a file"
            )
        self.store, self.checkpoint, self.folder, self.names = store, checkpoint, folder, set(folder.names())

    @classmethod
    def at(cls, directory: object) -> "StoredFolder | None":
        if not isinstance(directory, str | os.PathLike) or not (pointer := read_pointer(Path(directory))):
            return None
        store = Store(pointer.store)
        _wait_for_save(pointer, store, Path(directory))
        return cls(store, exactly(pointer, store, directory)[1], _key_in(Path(directory)))

    def without_weights(self, key: str | None) -> str:
        """A folder in the cache that stands for it. That stays, since models and tokenizers read from it later."""
        checkpoint = self.checkpoint
        pointer = Pointer(self.store.location, checkpoint.run, checkpoint.step, token="", id=checkpoint.id)
        files = pointer_files(pointer, None) | ({KEY_FILE: key.encode()} if key else {})
        directory = self.folder.cached_without_weights(list(files.items()))
        if _ADAPTER_CONFIG in self.names:
            config = json.loads((directory / _ADAPTER_CONFIG).read_bytes())
            if base := self._stored_base(config.get("base_model_name_or_path")):
                config["base_model_name_or_path"] = base.without_weights(None)
                files[_ADAPTER_CONFIG] = json.dumps(config, indent=2).encode()
                directory = self.folder.cached_without_weights(list(files.items()))
        return str(directory)

    def _stored_base(self, name: str | None) -> "StoredFolder | None":
        """The parent that was at the path `name`, if nothing is there now and the store holds it."""
        if not name or os.path.exists(name):
            return None
        tail = os.path.join(os.sep, os.path.normpath(name))
        held = (one for one in map(self.store.get, self.checkpoint.parents) if one.held)
        # The path of a folder in the cache has the id of its checkpoint.
        base = next((one for one in held if one.id in name or (one.path or "").endswith(tail)), None)
        return StoredFolder(self.store, base, None) if base else None

    def note_load(self) -> None:
        lineage_link.note_load(self.store, self.checkpoint.id)

    def first_of(self, subfolder: str | None, names: list[str]) -> str:
        for name in (Path(subfolder or "", name).as_posix() for name in names):
            if name in self.names:
                return name
        raise NotFound(
            f"{self.checkpoint!r} has no {names[0]}\nhint: its files are {', '.join(sorted(self.names)[:20])}"
        )

    def tensors(self, name: str) -> dict[str, "StoredTensor"]:
        reader = self.folder.reader(name)
        decoder = Decoder(reader, "cpu", allow_pickle=False)
        return {key: StoredTensor(decoder, node, key) for key, node in plain(reader.tree()).items()}


_LONGEST_SAVE = 600
"""In seconds. A save that has failed leaves its pointer until the trainer notices."""


def _wait_for_save(pointer: Pointer, store: Store, directory: Path) -> None:
    """Another process may be saving it, as rank 0 is while the other ranks call `on_save`."""
    if pointer.id or pointer.token in in_flight:
        return
    written = (directory / POINTER).stat().st_mtime
    while time.time() < written + _LONGEST_SAVE and not pointer.find(store):
        run = store.run(pointer.run)
        if not run.alive or run.attempts[-1].started.timestamp() > written:
            return
        time.sleep(0.2)


KEY_FILE = "tensorkeep-key.txt"
"""Names the model that the folder stands for, if its checkpoint has several."""


def _key_in(directory: Path) -> str | None:
    return (directory / KEY_FILE).read_text("utf-8") if (directory / KEY_FILE).is_file() else None


class StoredTensor:
    """Like a slice of safetensors, it reads nothing until it is indexed."""

    def __init__(self, decoder: Decoder, node: Any, name: str) -> None:
        self._decoder, self._node, self._name = decoder, node, name

    def get_shape(self) -> list[int]:
        return list(self._decoder.describe(plain(self._node))[1])

    def is_floating_point(self) -> bool:
        return bool(self.on_meta().is_floating_point())

    def __getitem__(self, index: Any) -> Any:
        decoder = self._decoder.fresh()
        build = decoder.plan(self._node, self._name)
        decoder.read()
        return build().detach()[index]

    def on_meta(self) -> Any:
        torch, (dtype, shape) = sys.modules["torch"], self._decoder.describe(plain(self._node))
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


class _StoredFile(str):
    """The path that a weights file would have, and what to read in its place."""

    stored: StoredFolder
    name: str


def _resolve(original: _Original, call: Call) -> Any:
    directory = call["pretrained_model_name_or_path"]
    subfolder = call["subfolder"] or (call["download_kwargs"] or {}).get("subfolder")
    explicit, variant = call["transformers_explicit_filename"], f".{call['variant']}" if call["variant"] else ""
    names = [f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"]
    names = (
        [explicit] if explicit else [*names, f"pytorch_model{variant}.bin", f"pytorch_model.bin.index{variant}.json"]
    )
    is_other_format = call["gguf_file"] or call["from_tf"] or call["from_flax"]
    stored = None if is_other_format or _has_any(directory, subfolder, names) else StoredFolder.at(directory)
    if stored is None:
        return original(*call.args, **call.kwargs)
    chosen = [stored.first_of(subfolder, names)]
    if chosen[0].endswith(".json"):
        chosen = [stored.first_of(subfolder, [shard]) for shard in _shards(Path(directory, chosen[0]))]
    # Version 4 opens a file itself if its name ends in .safetensors, and reads any other with `load_state_dict`.
    suffix = ".stored" if is_version_4() else ""
    files = [_StoredFile(os.path.join(directory, name + suffix)) for name in chosen]
    for file, name in zip(files, chosen, strict=True):
        file.stored, file.name = stored, name
    stored.note_load()
    if is_version_4():
        # Without these it would take only the keys of the first file.
        return files, {"all_checkpoint_keys": [key for name in chosen for key in stored.tensors(name)]}
    return files, None


def is_version_4() -> bool:
    return bool(sys.modules["transformers"].__version__.startswith("4."))


def _shards(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _has_any(directory: object, subfolder: str | None, names: list[str]) -> bool:
    """Whether real weights are there, as after a `save_pretrained` into the folder. An index is there in any case."""
    if not (isinstance(directory, str | os.PathLike) and Path(directory, POINTER).is_file()):
        return False
    files = [file for name in names if _is_real(file := Path(directory, subfolder or "", name))]
    return any(file.suffix != ".json" or all(_is_real(file.with_name(one)) for one in _shards(file)) for file in files)


def _is_real(file: Path) -> bool:
    """The directory that a trainer resumes from has empty files in place of the tensors."""
    return file.is_file() and file.stat().st_size > 0


def _read_metadata(original: _Original, call: Call) -> None:
    """torchao describes its tensors in the headers of safetensors files."""
    files = call["checkpoint_files"]
    if not (isinstance(files[0], _StoredFile) and files[0].name.endswith(".safetensors")):
        original(*call.args, **call.kwargs)
        return
    metadata: dict[str, str] = {}
    for file in files:
        length = int.from_bytes(file.stored.folder.first_bytes(file.name, 8), "little")
        header = file.stored.folder.first_bytes(file.name, 8 + length)[8:]
        metadata |= json.loads(header or "{}").get("__metadata__") or {}
    call["self"].metadata = metadata


def _load_file(original: _Original, call: Call) -> Any:
    file, device = call["checkpoint_file"], call["map_location"] or "cpu"
    if not isinstance(file, _StoredFile):
        return original(*call.args, **call.kwargs)
    tensors = file.stored.tensors(file.name).items()
    return {key: tensor.on_meta() if device == "meta" else tensor[...].to(device) for key, tensor in tensors}


def _load_model(original: _Original, call: Call) -> Any:
    files = call["checkpoint_files"]
    if call["state_dict"] is None and files and isinstance(files[0], _StoredFile) and not is_version_4():
        stored, config = files[0].stored, type(call["model"].config)
        names = [file.name for file in files if isinstance(file, _StoredFile)]
        names += [name for name in getattr(config, "extra_files", ()) if name in stored.names]
        tensors = {key: tensor for name in names for key, tensor in stored.tensors(name).items()}
        # ZeRO 3 takes only real tensors.
        is_lazy = not sys.modules["transformers.modeling_utils"].is_deepspeed_zero3_enabled()
        call["state_dict"] = tensors if is_lazy else {key: tensor[...] for key, tensor in tensors.items()}
        call["checkpoint_files"] = None
    return original(*call.args, **call.kwargs)


def _load_adapter(original: _Original, call: Call) -> Any:
    directory, subfolder, names = (
        call["model_id"],
        call["subfolder"],
        ["adapter_model.safetensors", "adapter_model.bin"],
    )
    stored = None if _has_any(directory, subfolder, names) else StoredFolder.at(directory)
    if stored is None:
        return original(*call.args, **call.kwargs)
    tensors = stored.tensors(stored.first_of(subfolder, names))
    # PEFT reads only a file that exists, so it gets an empty one, and then renames the keys as it always does.
    with tempfile.TemporaryDirectory() as empty:
        stand_in = Path(empty, subfolder or "", names[0])
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.touch()

        def read(load: _Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not args or Path(args[0]) != stand_in:
                return load(*args, **kwargs)
            return {key: tensor[...].to(kwargs.get("device", "cpu")) for key, tensor in tensors.items()}

        call["model_id"] = empty
        undo = patch.wrap(*patch.find(importlib.import_module("safetensors.torch"), "load_file"), read)
        try:
            loaded = original(*call.args, **call.kwargs)
        finally:
            undo()
    stored.note_load()
    return loaded


_REPLACEMENTS = {
    "transformers.modeling_utils:_get_resolved_checkpoint_files": _resolve,
    "transformers.modeling_utils:load_state_dict": _load_file,
    "transformers.modeling_utils:PreTrainedModel._load_pretrained_model": _load_model,
    "transformers.quantizers.quantizer_torchao:TorchAoHfQuantizer.set_metadata": _read_metadata,
    "peft.utils.save_and_load:load_peft_weights": _load_adapter,
}


@functools.cache
def install() -> Installer:
    """Imports neither library. If one has changed, its loaders find no weights in such a folder, and say so."""
    installer = Installer(lambda hook, original, call: _REPLACEMENTS[hook.function](original, call))
    installer.add(Hook(function, "quiet", optional=True) for function in _REPLACEMENTS)
    return installer
