"""Each job is killed in its seventh step and started again. It must end with the bits of an unbroken run."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = [
    "trl_lora",
    "trl_qlora",
    "qlora_loop",
    "torchao_optimizer",
    "sentence_transformers",
    "timm_ema",
    "diffusers",
    "hydra_lightning",
    "keras_on_torch",
    "keras_on_jax",
    "flax_optax",
]


@pytest.mark.ecosystem
@pytest.mark.parametrize("job", ["streaming", *JOBS])
def test_a_kill_changes_nothing(tmp_path, job):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path / "hub")}

    def start(*arguments, status=0):
        command = [sys.executable, Path(__file__).with_name("jobs.py"), job, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-3000:]
        assert "may not be exact" not in done.stderr and "this script's" not in done.stderr
        return dict(re.findall(r"^(from|weights) (\w+)$", done.stdout, re.MULTILINE))

    whole = start("whole")
    start("broken", "7", status=-signal.SIGKILL)
    assert start("broken") == {"from": "6", "weights": whole["weights"]}


@pytest.mark.ecosystem
def test_a_flax_module_of_another_shape_is_refused_and_unchanged(python):
    python(
        """
        import pytest, tensorkeep
        from flax import nnx

        saved, model = (nnx.Linear(4, width, rngs=nnx.Rngs(width)) for width in (8, 2))
        before = model.kernel[...].tolist()
        tensorkeep.Checkpointer("store", "run", state={"model": saved}).save(1).result()
        with pytest.raises(tensorkeep.Mismatch) as raised:
            tensorkeep.Checkpointer("store", "run", state={"model": model}).restore()
        assert "model/kernel: saved (4, 8), here (4, 2)" in str(raised.value)
        assert model.kernel[...].tolist() == before
        """
    )
