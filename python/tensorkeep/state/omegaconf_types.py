"""OmegaConf's configs, which Hydra makes. Interpolations and `???` come back as they were written."""

import contextlib
import re
from typing import Any

import omegaconf
from omegaconf import DictConfig, ListConfig, OmegaConf

from .._engine import Tagged
from .decode import Decoder, Deferred
from .encode import Encoder

_CLASSES: dict[str, Any] = {"DictConfig": DictConfig, "ListConfig": ListConfig}
_FLAGS = ("struct", "readonly", "allow_objects")
_RESOLVER = re.compile(r"\$\{\s*[\w.-]+\s*:")


def encode(value: Any, encoder: Encoder, path: str) -> Any:
    if value is DictConfig or value is ListConfig:
        return Tagged("omegaconf_class", value.__name__)
    # Only a pickle keeps the schema of a structured config.
    if type(value) not in (DictConfig, ListConfig) or (encoder.prefers_pickle and _has_schema(value)):
        return NotImplemented
    return encoder.once(value, path, lambda *_: _encode(value, encoder, path))


def _has_schema(config: Any) -> bool:
    return OmegaConf.get_type(config) not in (dict, list)


def _encode(config: Any, encoder: Encoder, path: str) -> Tagged:
    written = OmegaConf.to_container(config)
    attrs: dict[str, Any] = {"flags": {flag: True for flag in _FLAGS if config._get_flag(flag)}}
    if not _has_interpolation(written):
        return encoder.tagged("omegaconf", written, attrs, path)
    # An interpolation may refer to any part of the config that this one is a part of.
    root = config
    keys: list[Any] = []
    while root._get_parent() is not None and root._key() is not None:
        keys.insert(0, root._key())
        root = root._get_parent()
    attrs |= {"root": OmegaConf.to_container(root), "keys": keys}
    return encoder.tagged("omegaconf", resolved(config, call_resolvers=False), attrs, path)


def _has_interpolation(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_interpolation, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "${" in value


def resolved(config: Any, call_resolvers: bool, depth: int = 0) -> Any:
    """As plain values. What cannot be resolved stays as it was written.

    A resolver may read a secret from the environment, or the clock, so its call stays too unless `call_resolvers`.
    """
    written: Any = OmegaConf.to_container(config)
    for key in written if isinstance(written, dict) else range(len(written)):
        if isinstance(written[key], str) and _RESOLVER.search(written[key]) and not call_resolvers:
            continue
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            item = config[key]
            if not OmegaConf.is_config(item):
                written[key] = item
            # A part may refer to one that holds it.
            elif depth < 16 or not isinstance(written[key], str):
                written[key] = resolved(item, call_resolvers, depth + 1)
    return written


def plan(node: Any, decoder: Decoder, path: str) -> Deferred:
    if node.tag == "omegaconf_class" and node.value in _CLASSES:
        return lambda: _CLASSES[node.value]
    if node.tag != "omegaconf":
        raise decoder.unknown(node, path)
    written = decoder.plan(node.attrs.get("root", node.value), path)
    keys = decoder.plan(node.attrs.get("keys", []), path)

    def build() -> Any:
        config = OmegaConf.create(written(), flags={"allow_objects": "allow_objects" in node.attrs["flags"]})
        for key in keys():
            config = config[key]
        for flag in node.attrs["flags"].keys() & _FLAGS:
            config._set_flag(flag, True)
        return config

    return build


def overwrite(live: Any, saved: Any) -> Any:
    """Gives a live config the saved contents."""
    with omegaconf.flag_override(live, ["readonly", "struct"], False):
        for key in list(live) if isinstance(live, DictConfig) else reversed(range(len(live))):
            del live[key]
        live.merge_with(OmegaConf.to_container(saved))
    return live


def writable(value: Any) -> None:
    """A config is no array."""
