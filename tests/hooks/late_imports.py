"""Starts tracking, and only then imports each library, to save and load with it. Prints what was recorded."""

import importlib
import json
import sys

import tensorkeep

run = tensorkeep.track("late", store=sys.argv[1], include=["*/work/*"])
packages = {function.partition(":")[0].partition(".")[0] for function in run.hooks}
imported = sorted(packages & sys.modules.keys() - {"os", "pickle", "shutil"})
use = importlib.import_module

np = use("numpy")
x, y = np.arange(80.0).reshape(40, 2), np.arange(40.0)
np.save("numpy", x)
np.load("numpy.npy")

use("safetensors.numpy").save_file({"x": x}, "safetensors")
use("safetensors").safe_open("safetensors", "np")

use("joblib").dump(use("sklearn.linear_model").Ridge(), "sklearn")
use("joblib").load("sklearn")

use("xgboost").XGBRegressor(n_estimators=1, n_jobs=1).fit(x, y).save_model("xgboost.json")
use("xgboost").Booster(model_file="xgboost.json")

use("lightgbm").LGBMRegressor(n_estimators=1, n_jobs=1, verbose=-1).fit(x, y).booster_.save_model("lightgbm")
use("lightgbm").Booster(model_file="lightgbm")

torch = use("torch")
torch.save(torch.nn.Linear(1, 1).state_dict(), "torch")
torch.load("torch")

keras = use("keras")
keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save("keras.keras")
keras.models.load_model("keras.keras")

hf = use("transformers")
hf.GPT2Model(hf.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)).save_pretrained("transformers")
hf.AutoModel.from_pretrained("transformers")

for step, package in enumerate(["lightning.pytorch", "pytorch_lightning"]):
    io = use(f"{package}.plugins").TorchCheckpointIO()
    io.save_checkpoint({"global_step": step}, f"./lightning.{step}")
    io.load_checkpoint(f"./lightning.{step}")

# The ecosystem tests cover these, which are not always installed.
heavy = ("catboost.", "diffusers.", "fastai.", "sentence_transformers.", "tensorflow.")
heavy += ("tensorboardX.", "torch.utils.tensorboard.", "wandb.")
for function in run.hooks:
    if not function.startswith(heavy):
        use(function.partition(":")[0])

report = {
    "imported": imported,
    "outputs": [[one.name, one.framework] for one in run.outputs],
    "resolved": run.inputs == run.outputs,
    "hooks": {function: status for function, status in run.hooks.items() if not function.startswith(heavy)},
}
print(json.dumps(report))
