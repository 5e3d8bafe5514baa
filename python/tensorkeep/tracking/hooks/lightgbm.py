"""LightGBM."""

from ..hook import Hook

HOOKS = [
    Hook("lightgbm.basic:Booster.save_model", "save", "filename", "lightgbm", is_model=True),
    Hook("lightgbm.basic:Booster.__init__", "load", "model_file", "lightgbm", obj="self", is_model=True),
    # This is how `train(init_model=path)` reads.
    Hook("lightgbm.basic:_InnerPredictor.from_model_file", "load", "model_file", "lightgbm", is_model=True),
]
