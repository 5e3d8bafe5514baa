"""The trainers take `snapshot`, here on the simulated GPU. Their optimizers are registered nowhere."""

import gpu_support
import pytest
import test_lightning
import test_transformers
from test_lightning import pl  # noqa: F401
from test_transformers import hf  # noqa: F401
from trainer_support import same, steps

from tensorkeep.integrations.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def gpu():
    with gpu_support.watched(is_real=False) as gpu:
        gpu.leave_room(0)
        yield gpu


def test_transformers_overlaps_its_saves(hf, store, gpu):  # noqa: F811
    test_transformers.train(hf, store, options={"snapshot": "overlap"})
    before, after = gpu.take_copied()
    assert after > before and steps(store) == [2, 4, 6, 8]
    resumed = test_transformers.train(hf, store, resume="out/checkpoint-4")
    assert same(resumed.model.state_dict(), test_transformers.unbroken(hf))


def test_lightning_overlaps_its_saves(pl, store, gpu):  # noqa: F811
    def fit(**options):
        plugins, callback = (
            [CheckpointIO(store, "run", snapshot="overlap")],
            pl.callbacks.ModelCheckpoint("out", save_top_k=-1),
        )
        return test_lightning.fit(pl, store, callback, plugins=plugins, **options).lightning_module.state_dict()

    unbroken = fit()
    with_moments = sum(3 * weight.nbytes + 4 for weight in unbroken.values())
    assert gpu.take_copied()[1] == 5 * with_moments and steps(store) == [2, 4, 6, 8, 10]
    assert same(fit(resume="out/epoch=1-step=4.ckpt"), unbroken)


def test_an_unknown_mode_is_refused_at_once(store):
    with pytest.raises(ValueError, match="snapshot is 'fast'"):
        CheckpointIO(store, "run", snapshot="fast")
