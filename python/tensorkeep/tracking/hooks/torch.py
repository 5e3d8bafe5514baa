"""PyTorch, apart from its distributed checkpoints."""

import os
import sys
import urllib.parse

from ..hook import Call, Hook, Use


def note_download(use: Use, url: str, directory: str | None = None, name: str | None = None) -> None:
    """Points `use` at the file where `torch.hub` keeps `url`."""
    if directory is None:
        directory = os.path.join(sys.modules["torch.hub"].get_dir(), "checkpoints")
    use.target = os.path.join(directory, name or os.path.basename(urllib.parse.urlparse(url).path))
    use.url = url


def _downloaded(call: Call, use: Use) -> None:
    note_download(use, call["url"], call["model_dir"], call["file_name"])


def _as_if_downloaded(call: Call, path: str) -> None:
    call["model_dir"], call["file_name"] = os.path.split(path)


HOOKS = [
    Hook("torch.serialization:save", "save", "f", "torch", obj="obj"),
    Hook("torch.serialization:load", "load", "f", "torch", suffix=".pt"),
    Hook("torch.export:save", "save", "f", "torch", is_model=True),
    Hook("torch.export:load", "load", "f", "torch", is_model=True),
    Hook(
        "torch.hub:load_state_dict_from_url",
        "load",
        lambda call: call["url"],
        "torch",
        is_model=True,
        refine=_downloaded,
        redirect=_as_if_downloaded,
    ),
    Hook("torch.jit._serialization:save", "save", "f", "torch", is_model=True, optional=True),
    Hook("torch.jit._serialization:load", "load", "f", "torch", is_model=True, optional=True),
    Hook("torch.jit._script:RecursiveScriptModule.save", "save", "f", "torch", is_model=True, optional=True),
]
