"""Describes the folder of a registered Hugging Face model, so that an export can write what `save_pretrained` would."""

import contextlib
import copy
import importlib
import json
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from .handles import is_a
from .modules import unwrapped

log = logging.getLogger("tensorkeep")

_PROCESSORS = (
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.image_processing_base", "ImageProcessingMixin"),
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin"),
)

Folder = dict[str, bytes | dict[str, str]]
"""By file name: its bytes, or for each tensor in it the key of the model's state dict."""


class ProcessorFiles:
    """A registered tokenizer or processor. It is no part of the state, and its files join the model's folder."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._files: dict[str, bytes] | None = None

    def files(self) -> dict[str, bytes]:
        if self._files is None:
            with tempfile.TemporaryDirectory() as directory:
                self._processor.save_pretrained(directory)
                found = sorted(path for path in Path(directory).rglob("*") if path.is_file())
                self._files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in found}
        return self._files


def is_processor(obj: object) -> bool:
    return any(is_a(obj, *kind) for kind in _PROCESSORS)


def is_model(module: Any) -> bool:
    return "transformers" in sys.modules and (
        is_a(unwrapped(module), "transformers.modeling_utils", "PreTrainedModel") or _is_adapted(unwrapped(module))
    )


def _is_adapted(model: object) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


class Folders:
    """Describes a model again only when its config, keys or dtypes have changed, since that takes milliseconds."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, Folder | None]] = {}

    def of(self, path: str, module: Any, state: dict[str, Any]) -> Folder | None:
        model = unwrapped(module)
        configs = [getattr(model, name, None) for name in ("config", "generation_config", "peft_config")]
        dtypes = {key: getattr(value, "dtype", None) for key, value in state.items()}
        outline = (*(repr(getattr(one, "__dict__", one)) for one in configs), dtypes)
        if path not in self._known or self._known[path][0] != outline:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._known[path] = outline, _describe(model, state)
            except Exception as error:
                log.warning(
                    "%s is saved, but cannot be exported as a Hugging Face folder: %s\n"
                    "hint: restore it, and call its save_pretrained",
                    *(path, error),
                )
                self._known[path] = outline, None
        return self._known[path][1]


def _describe(model: Any, state: dict[str, Any]) -> Folder:
    torch = sys.modules["torch"]
    # The libraries pick and rename these in place of the real tensors, which then are neither copied nor gathered.
    stand_ins = {
        key: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    return _adapters(model, stand_ins) if _is_adapted(model) else _whole_model(model, stand_ins)


def _keys_of(picked: dict[str, Any], stand_ins: dict[str, Any]) -> dict[str, str] | None:
    """`None` if one of the tensors was computed."""
    keys = {id(tensor): key for key, tensor in stand_ins.items()}
    are_all_known = all(id(tensor) in keys for tensor in picked.values())
    return {name: keys[id(tensor)] for name, tensor in picked.items()} if are_all_known else None


def _whole_model(model: Any, stand_ins: dict[str, Any]) -> Folder:
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("it has an adapter that was added without PeftModel")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for target, source in _tied(model, parameters).items():
        if target in parameters and parameters[target] is parameters.get(source):
            stand_ins.pop(target, None)
    # Other programs know a model by the names of its original files. Transformers also reads the live ones.
    original = None
    with contextlib.suppress(Exception):
        original = _keys_of(_as_first_named(model, dict(stand_ins)), stand_ins)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = next((one.dtype for one in stand_ins.values() if one.is_floating_point()), None)
    folder: Folder = {}
    with tempfile.TemporaryDirectory() as directory:
        if model._auto_class is not None:
            importlib.import_module("transformers.dynamic_module_utils").custom_object_save(model, directory, config)
        config.save_pretrained(directory)
        folder |= {path.name: path.read_bytes() for path in sorted(Path(directory).iterdir()) if path.is_file()}
    if model.can_generate():
        folder["generation_config.json"] = model.generation_config.to_json_string().encode()
    return folder | {"model.safetensors": original or {key: key for key in stand_ins}}


def _tied(model: Any, parameters: dict[str, Any]) -> dict[str, str]:
    """The keys that `save_pretrained` leaves out, each with the key that loading ties it to."""
    if hasattr(model, "all_tied_weights_keys"):
        return dict(model.all_tied_weights_keys)
    # Transformers 4 has only patterns for the former.
    patterns = sys.modules["transformers.modeling_utils"]._get_tied_weight_keys(model)
    targets = {key for key in parameters if any(re.search(pattern, key) for pattern in patterns)}
    sources = {id(tensor): key for key, tensor in parameters.items() if key not in targets}
    return {key: sources[id(parameters[key])] for key in targets if id(parameters[key]) in sources}


def _as_first_named(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    library = sys.modules["transformers.modeling_utils"]
    if hasattr(library, "revert_weight_conversion"):
        return dict(library.revert_weight_conversion(model, tensors))
    # Transformers 4 renames only the keys of some vision-language models, and within `save_pretrained`.
    if not any(name in base.__name__.lower() for base in type(model).__mro__ for name in library.VLMS):
        return tensors

    def first_name(key: str) -> str:
        for old, new in model._checkpoint_conversion_mapping.items():
            renamed, count = re.subn(new, re.sub(r"\(.*\)", "", old.lstrip("^")), key)
            if count:
                return renamed
        return key

    return {first_name(key): tensor for key, tensor in tensors.items()}


def _adapters(model: Any, stand_ins: dict[str, Any]) -> Folder:
    folder: Folder = {}
    pick = importlib.import_module("peft.utils").get_peft_model_state_dict
    base = model.get_base_model()
    for name, config in model.peft_config.items():
        names = None
        if not config.is_prompt_learning:
            names = _keys_of(
                pick(model, dict(stand_ins), name, save_embedding_layers=_needs_embeddings(model, config)), stand_ins
            )
        if names is None:
            raise ValueError(f"the weights of the adapter {name!r} are computed when PEFT saves it")
        settings = config.to_dict() | {"inference_mode": True}
        settings["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
        if config.task_type is None:
            settings["auto_mapping"] = {
                "base_model_class": type(base).__name__.removeprefix("FSDP"),
                "parent_library": type(base).__module__,
            }
        prefix = "" if name == "default" else f"{name}/"
        folder[f"{prefix}adapter_config.json"] = json.dumps(settings, indent=2, default=sorted).encode()
        folder[f"{prefix}adapter_model.safetensors"] = names
    return folder


def _needs_embeddings(model: Any, adapter: Any) -> bool:
    """Whether the vocabulary was resized, or the embeddings are trained. PEFT would ask the hub about the former."""
    embeddings = getattr(model, "get_input_embeddings", lambda: None)()
    if hasattr(embeddings, "base_layer") or getattr(getattr(embeddings, "weight", None), "requires_grad", False):
        return getattr(adapter, "trainable_token_indices", None) is None
    with contextlib.suppress(OSError, AttributeError, TypeError, ValueError):
        stored, _ = type(model.config).get_config_dict(adapter.base_model_name_or_path, local_files_only=True)
        return bool(stored.get("vocab_size", model.config.vocab_size) != model.config.vocab_size)
    return False
