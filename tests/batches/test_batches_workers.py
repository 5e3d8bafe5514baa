import gc
import itertools
import json
import multiprocessing
import os
import signal

import pytest
from batch_datasets import Noisy, Stream, noisy_loader, take
from batch_support import PERSISTENT, assert_end, program, reports, seeded
from torch.utils import data
from torch.utils.data import DataLoader

from tensorkeep import Batches

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:.*pin_memory", "ignore:This DataLoader will create"
)


@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_workers_see_the_users_dataset_and_init(dataset):
    def init(worker):
        data.get_worker_info().dataset.mark = worker + 10

    def collate(rows):
        seen = data.get_worker_info().dataset
        return type(seen), seen.mark

    loader = DataLoader(dataset(), num_workers=2, worker_init_fn=init, collate_fn=collate)
    assert list(itertools.islice(Batches(loader), 2)) == [(dataset, 10), (dataset, 11)]
    assert loader.worker_init_fn is init


@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_persistent_workers_last_until_the_batches_are_dropped(dataset):
    batches = Batches(DataLoader(dataset(), 3, collate_fn=lambda _: os.getpid(), **PERSISTENT))
    pids = set(itertools.islice(batches, 12))
    assert len(pids) == 2
    del batches
    gc.collect()
    assert not pids & {child.pid for child in multiprocessing.active_children()}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_survive_signals_to_the_group_and_end_at_exit(method):
    taken, seen, workers = reports("signalled", method)
    assert taken == take(seeded(noisy_loader()), 10)
    assert set(seen) == {signal.SIGTERM, signal.SIGUSR1}
    assert_end(workers)


@pytest.mark.parametrize("killed", [False, True])
def test_busy_workers_end_with_their_parent(killed):
    with program("stuck") as process:
        workers = json.loads(process.stdout.readline())
        if killed:
            process.kill()
        else:
            print(file=process.stdin, flush=True)
        assert process.wait(timeout=60) == (-signal.SIGKILL if killed else 0)
        assert_end(workers)
