import random
import subprocess
import sys

import pytest
import torch
from batch_datasets import Noisy, Stream, noisy_loader, take
from batch_support import any_workers, indices, seeded
from torch.utils.data import DataLoader

from tensorkeep import Batches
from tensorkeep.errors import Mismatch

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:.*pin_memory", "ignore:This DataLoader will create"
)


def test_a_changed_batch_size_goes_on_from_the_same_sample(caplog):
    saved = Batches(DataLoader(Noisy(20), 4, shuffle=True))
    take(saved, 2)
    resumed = Batches(DataLoader(Noisy(20), 2, shuffle=True))
    resumed.load_state_dict(saved.state_dict())
    assert indices(resumed.rest_of_epoch()) == indices(saved.rest_of_epoch())
    assert len(caplog.records) == 1
    assert "batch_size: saved 4, here 2" in caplog.text


def test_a_dataset_that_shrank_below_the_position_starts_the_next_epoch(caplog):
    saved = Batches(DataLoader(Noisy(20), 2))
    take(saved, 8)
    resumed = Batches(DataLoader(Noisy(6), 2))
    resumed.load_state_dict(saved.state_dict())
    assert (indices(take(resumed, 1)), resumed.epoch) == ([0, 1], 1)
    assert "dataset_length: saved 20, here 6" in caplog.text


def test_a_changed_order_warns(caplog):
    saved = Batches(noisy_loader())
    next(saved)
    resumed = Batches(DataLoader(Noisy(), 3))
    resumed.load_state_dict(saved.state_dict())
    assert indices(take(resumed, 1)) == [3, 4, 5]
    assert "order for epoch 0 is not the saved one" in caplog.text


@pytest.mark.parametrize(
    "state", [None, {}, {"seed": 1, "epoch": "0", "batch": 0}, {"seed": 1, "epoch": 0, "batch": -1}]
)
def test_a_foreign_state_is_refused_and_changes_nothing(state):
    batches = Batches(noisy_loader())
    next(batches)
    before = batches.state_dict()
    with pytest.raises(Mismatch, match="hint: "):
        batches.load_state_dict(state)
    assert batches.state_dict() == before


@pytest.mark.parametrize("dataset", [Noisy(0), Noisy(2), Stream()])
def test_an_empty_loader_raises(dataset):
    batches = Batches(DataLoader(dataset, 50, drop_last=True))
    with pytest.raises(ValueError, match="no batches in epoch 0"):
        next(batches)
    with pytest.raises(ValueError, match="no batches in epoch 0"):
        list(batches.rest_of_epoch())


def test_only_a_dataloader_is_taken():
    with pytest.raises(TypeError, match="from a list: it is not a torch DataLoader\nhint: "):
        Batches([1, 2])


def test_len_says_why_it_is_unknown():
    with pytest.raises(TypeError, match="cannot count the batches"):
        len(Batches(DataLoader(Stream())))


@any_workers
@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_a_batch_that_failed_is_tried_again(dataset, options, tmp_path):
    def collate(rows):
        if rows[0][0] == 2 and not (tmp_path / "mended").exists():
            raise OSError("unreadable")
        return torch.stack(rows)

    batches = seeded(DataLoader(dataset(), collate_fn=collate, **options))
    taken = take(batches, 2)
    before = random.getstate()
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    assert random.getstate() == before
    (tmp_path / "mended").touch()
    assert taken + take(batches, 3) == take(seeded(DataLoader(dataset(), **options)), 5)


def test_importing_loads_neither_torch_nor_numpy():
    code = "import sys, tensorkeep; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
