"""Diffusers: its models, and its pipelines, which have a subfolder for each component."""

import functools
import json
from pathlib import Path

from ..hook import Call, Hook, Use
from . import hub


def _loaded_model(call: Call, use: Use) -> None:
    if isinstance(use.obj, tuple):
        use.obj = use.obj[0]
    hub.locate(call, use, ["config.json"])


def _loaded_pipeline(call: Call, use: Use) -> None:
    hub.locate(call, use, ["model_index.json"])
    hub.add_subfolders(use, json.loads(Path(use.target, "model_index.json").read_bytes()))


_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_PIPELINE = "diffusers.pipelines.pipeline_utils:DiffusionPipeline"
_AUTO_PIPELINE = "diffusers.pipelines.auto_pipeline:AutoPipelineFor"
_SOURCE, _AUTO_SOURCE = "pretrained_model_name_or_path", "pretrained_model_or_path"

_save = functools.partial(Hook, kind="save", framework="diffusers", is_model=True)
_load_model = functools.partial(Hook, kind="load", framework="diffusers", is_model=True, refine=_loaded_model)
_load_pipeline = functools.partial(_load_model, refine=_loaded_pipeline)

HOOKS = [
    _save(f"{_MODEL}.save_pretrained", path=hub.written),
    _save(f"{_PIPELINE}.save_pretrained", path="save_directory"),
    _load_model(f"{_MODEL}.from_pretrained", path=_SOURCE),
    _load_pipeline(f"{_PIPELINE}.from_pretrained", path=_SOURCE),
    # These read the config before they call the above, and `inputs` must redirect that too.
    _load_model("diffusers.models.modeling_utils:LegacyModelMixin.from_pretrained", path=_SOURCE),
    _load_model("diffusers.models.auto_model:AutoModel.from_pretrained", path=_AUTO_SOURCE),
    *(
        _load_pipeline(f"{_AUTO_PIPELINE}{task}.from_pretrained", path=_AUTO_SOURCE)
        for task in ("Text2Image", "Image2Image", "Inpainting")
    ),
    _load_pipeline(f"{_AUTO_PIPELINE}Text2Audio.from_pretrained", path=_AUTO_SOURCE, optional=True),
]
