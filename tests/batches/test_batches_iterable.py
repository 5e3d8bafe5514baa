import pytest
import torch
from batch_datasets import Cursor, Noisy, Stream, take
from batch_support import PERSISTENT, TWO, any_workers, assert_resumes, indices
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tensorkeep import Batches

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:.*pin_memory", "ignore:This DataLoader will create"
)


@any_workers
def test_a_stream_without_state_is_replayed_with_one_warning(options, caplog):
    assert_resumes(lambda: DataLoader(Stream(), 3, **options), stops=[0, 4, 6])
    assert len(caplog.records) == 1
    assert "replaying 2 batches of epoch 1" in caplog.text


def test_replaying_with_other_workers_says_that_it_is_inexact(caplog):
    saved = Batches(DataLoader(Stream(), 3))
    next(saved)
    resumed = Batches(DataLoader(Stream(), 3, num_workers=1))
    resumed.load_state_dict(saved.state_dict())
    assert indices(take(resumed, 1)) == [3, 4, 5]
    assert "num_workers is not the saved one" in caplog.text


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_stream_resumes_from_its_own_state(kind, rewinds, caplog):
    assert_resumes(lambda: kind(Cursor(rewinds), 3))
    assert not caplog.records


@pytest.mark.parametrize("options", [TWO, PERSISTENT])
def test_a_stateful_loader_resumes_its_workers(options, caplog):
    assert_resumes(lambda: StatefulDataLoader(Cursor(), 5, **options), stops=[0, 1, 3, 4, 5])
    assert not caplog.records


def test_own_state_spares_the_reading():
    class Noting(Cursor):
        def __iter__(self):
            for sample in super().__iter__():
                read.append(sample)
                yield sample

    saved = Batches(DataLoader(Cursor(), 3))
    take(saved, 2)
    dataset, read = Noting(), []
    resumed = Batches(DataLoader(dataset, 3))
    resumed.load_state_dict(saved.state_dict())
    assert take(resumed, 1) == [read] == [[6, 7, 8]]
    # Its state leaves out this counter, which goes on all the same.
    assert dataset.read == 9


def test_a_datasets_state_is_not_trusted_when_workers_hold_copies(caplog):
    assert_resumes(lambda: DataLoader(Cursor(), 3, **TWO), stops=[3])
    assert "replaying 3 batches" in caplog.text


def test_a_loaders_own_iter_is_respected(caplog):
    class Negating(DataLoader):
        def __iter__(self):
            return (-batch for batch in super().__iter__())

    assert_resumes(lambda: Negating(Noisy(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)))
    assert indices(take(Batches(Negating(Noisy(), 3)), 1)) == [0, -1, -2]
    assert "Negating has its own __iter__" in caplog.text
