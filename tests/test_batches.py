import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import batch_datasets
import numpy as np
import pytest
import torch
from batch_datasets import Cursor, Noisy, Stream, draws, noisy_loader, take
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tensorkeep import Batches
from tensorkeep.errors import Mismatch

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:.*pin_memory", "ignore:This DataLoader will create"
)

TWO = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
any_workers = pytest.mark.parametrize("options", [{}, TWO, PERSISTENT], ids=["none", "two", "persistent"])


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seeded(loader, seed=0):
    seed_all(seed)
    return Batches(loader)


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]


def assert_resumes(make_loader, stops=range(9), then=5):
    """Each stop goes on as the unbroken run did, in a new `Batches` made from another seed."""
    expected = take(seeded(make_loader()), max(stops) + then)
    saving = seeded(make_loader())
    for done in range(max(stops) + 1):
        if done in stops:
            resumed = seeded(make_loader(), seed=1)
            resumed.load_state_dict(saving.state_dict())
            assert resumed.epoch == saving.epoch
            assert take(resumed, then) == expected[done : done + then], f"stopped after {done}"
        assert take(saving, 1) == [expected[done]]


@contextlib.contextmanager
def program(*args):
    command = [sys.executable, batch_datasets.__file__, *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def reports(*args):
    with program(*args) as process:
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
    return [json.loads(line) for line in output.splitlines()]


def running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_end(pids):
    assert len(pids) == 2
    deadline = time.monotonic() + 30
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(running, pids))


# Map-style datasets


def test_a_new_process_resumes_exactly_with_any_workers():
    batches = seeded(noisy_loader(**TWO))
    states, taken = [], []
    for _ in range(12):
        states.append(batches.state_dict())
        taken += take(batches, 1)
    cases = list(itertools.product([0, 2, 4, 5], [{}, {"num_workers": 1}, TWO, PERSISTENT]))
    resumed = reports("resume", json.dumps([(states[stop], options) for stop, options in cases]))
    assert resumed == [taken[stop : stop + 6] for stop, _ in cases]


def test_every_stop_resumes_without_a_warning(caplog):
    assert_resumes(noisy_loader)
    assert not caplog.records


def test_a_stored_state_keeps_its_meaning(caplog):
    state = {
        "seed": 7,
        "epoch": 2,
        "batch": 1,
        "dataset_length": 10,
        "batch_size": 3,
        "order_fingerprint": "0a2a7c897fe7080a",
    }
    batches = Batches(noisy_loader())
    batches.load_state_dict(state)
    assert batches.state_dict() == state
    assert take(batches, 1)[0][0] == pytest.approx([7.0, -1.11039, -0.05808, 0.34892], abs=1e-5)
    assert batches.state_dict() == {**state, "batch": 2}
    assert not caplog.records


def test_epochs_are_shuffled_anew_and_no_draw_repeats():
    taken = take(seeded(noisy_loader()), 8)
    first, second = indices(taken[:4]), indices(taken[4:])
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))
    assert len({value for batch in taken for row in batch for value in row[1:]}) == 60


def test_the_seed_comes_from_the_loaders_generator_or_else_from_torch():
    assert take(seeded(noisy_loader(), 1), 2) != take(seeded(noisy_loader(), 2), 2)
    one, other = (seeded(noisy_loader(generator=torch.Generator().manual_seed(5)), seed) for seed in (1, 2))
    assert take(one, 6) == take(other, 6)


def test_skipped_samples_are_not_fetched():
    loader = DataLoader(Noisy(1000), batch_size=2)
    batches = Batches(loader)
    batches.load_state_dict({"seed": 0, "epoch": 3, "batch": 400})
    next(batches)
    assert loader.dataset.fetched == [800, 801]


@any_workers
@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_rolling_back_in_the_middle_of_an_epoch(dataset, options):
    batches = Batches(DataLoader(dataset(), batch_size=3, **options))
    next(batches)
    state = batches.state_dict()
    taken = take(batches, 5)
    batches.load_state_dict(state)
    assert take(batches, 5) == taken


@any_workers
@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_training_and_loading_do_not_share_streams(dataset, options):
    def make():
        return seeded(DataLoader(dataset(), batch_size=3, shuffle=dataset is Noisy, **options))

    alone = make()
    expected_draws = [draws() for _ in range(6)]
    expected_batches = take(alone, 6)
    batches = make()
    for step in range(6):
        assert take(batches, 1) == [expected_batches[step]]
        batches.state_dict()
        assert draws() == expected_draws[step]


def test_a_chosen_numpy_bit_generator_stays_in_place():
    expected = take(seeded(noisy_loader()), 2)
    batches = seeded(noisy_loader())
    usual, chosen = np.random.get_bit_generator(), np.random.PCG64(1)
    np.random.set_bit_generator(chosen)
    try:
        assert take(batches, 2) == expected
        assert np.random.get_bit_generator() is chosen
    finally:
        np.random.set_bit_generator(usual)


class Refilling:
    def __iter__(self):
        batch = []
        for _ in range(4):
            batch[:] = random.sample(range(10), 2)
            yield batch


class Endless:
    def __iter__(self):
        while True:
            yield (random.randrange(10) + np.random.randint(10) + torch.randint(10, ()).item()) % 10


class Permuting:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        order = list(range(10))
        self.generator.shuffle(order)
        return iter(order)


class Bulk(Noisy):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ comes first")

    def __getitems__(self, many):
        return [batch_datasets.sample(index) for index in many]


class NoisyTensors(data.TensorDataset):
    def __getitem__(self, index):
        return batch_datasets.sample(index)


def noisy_collate(rows):
    return torch.rand(len(rows))


def own_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


LOADERS = {
    "replacement": lambda: DataLoader(Noisy(), 3, sampler=data.RandomSampler(range(10), True, 11, own_generator())),
    "subset": lambda: DataLoader(Noisy(), 3, sampler=data.SubsetRandomSampler(range(2, 9), own_generator())),
    "weighted": lambda: DataLoader(Noisy(), 3, sampler=data.WeightedRandomSampler(range(1, 11), 10)),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=data.DistributedSampler(Noisy(), 2, 1)),
    "python generator": lambda: DataLoader(Noisy(), 3, sampler=Permuting(random.Random())),
    "numpy generator": lambda: DataLoader(Noisy(), 3, sampler=Permuting(np.random.default_rng())),
    "numpy RandomState": lambda: DataLoader(Noisy(), 3, sampler=Permuting(np.random.RandomState())),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=Refilling()),
    "unbatched": lambda: DataLoader(Noisy(4), batch_size=None, shuffle=True),
    "pin_memory": lambda: noisy_loader(pin_memory=True),
    "drop_last": lambda: noisy_loader(drop_last=True),
    "__getitems__": lambda: DataLoader(Bulk(), 3, shuffle=True),
    "TensorDataset subclass": lambda: DataLoader(data.Subset(NoisyTensors(torch.arange(10)), range(10)), 3),
    "random collate": lambda: DataLoader(data.TensorDataset(torch.arange(10)), 3, collate_fn=noisy_collate),
    "StatefulDataLoader": lambda: StatefulDataLoader(Noisy(), 3, shuffle=True),
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_kind_of_loader_resumes(name, caplog):
    assert_resumes(LOADERS[name])
    assert not caplog.records


def test_an_endless_sampler_resumes_across_blocks():
    assert_resumes(lambda: DataLoader(Noisy(), 2, sampler=Endless()), stops=[1, 63, 64, 65, 130])


def test_a_refilled_list_of_indices_gives_different_batches():
    taken = take(seeded(LOADERS["batch sampler"]()), 4)
    assert len({tuple(indices([batch])) for batch in taken}) > 1


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "prefetch_factor": 1, "timeout": 60, "in_order": False}])
def test_batches_are_those_of_the_bare_loader(options, workers):
    dataset = data.TensorDataset(torch.arange(10))
    batches = Batches(DataLoader(dataset, **options, **workers))
    expected = [column.tolist() for (column,) in DataLoader(dataset, **options)]
    assert [column.tolist() for (column,) in batches.rest_of_epoch()] == expected
    assert len(batches) == len(expected)


def test_set_epoch_reaches_a_nested_sampler():
    sampler = data.DistributedSampler(Noisy(), 2, 0)
    batches = Batches(DataLoader(Noisy(), batch_sampler=data.BatchSampler(sampler, 2, False)))
    for epoch in range(3):
        assert indices(batches.rest_of_epoch()) == list(sampler)
        assert sampler.epoch == epoch


def test_the_samplers_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(1)
    loader = noisy_loader(generator=generator)
    batches = Batches(loader)
    before = generator.get_state()
    take(batches, 6)
    assert loader.sampler.generator is generator
    assert torch.equal(generator.get_state(), before)


# Epochs


@pytest.mark.parametrize("length", [1, 4, 64, 65, 128])
def test_next_finishes_an_epoch_with_its_last_batch(length):
    batches = Batches(DataLoader(range(length)))
    for done in range(1, 2 * length + 1):
        next(batches)
        assert batches.epoch == done // length


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("dataset", [Noisy, Cursor, lambda: Cursor(rewinds=False), Stream])
def test_an_epoch_loop_validates_each_epoch_once_wherever_it_stops(kind, dataset):
    def run(batches):
        while batches.epoch < 2:
            for batch in batches.rest_of_epoch():
                yield batch.tolist(), batches.state_dict()
            yield "validate", batches.state_dict()

    events, states = zip(*run(Batches(kind(dataset(), 3))), strict=True)
    assert [step for step, event in enumerate(events) if event == "validate"] == [4, 9]
    for step, state in enumerate(states):
        resumed = Batches(kind(dataset(), 3))
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert tuple(event for event, _ in run(resumed)) == events[step + 1 :]


@pytest.mark.parametrize(("length", "rounds"), [(4, 2), (5, 3)])
def test_next_inside_the_loop_does_not_prolong_the_epoch(length, rounds):
    batches = Batches(DataLoader(range(length)))
    assert len([next(batches) for _ in batches.rest_of_epoch()]) == rounds
    assert batches.epoch == 1


# Changes and mistakes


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


# Iterable datasets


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
    saved = Batches(DataLoader(Cursor(), 3))
    take(saved, 2)
    dataset = Cursor()
    resumed = Batches(DataLoader(dataset, 3))
    resumed.load_state_dict(saved.state_dict())
    assert (take(resumed, 1), dataset.read) == ([[6, 7, 8]], 3)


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


# Workers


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
