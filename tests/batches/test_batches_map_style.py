import itertools
import json
import random

import batch_datasets
import numpy as np
import pytest
import torch
from batch_datasets import Noisy, Stream, draws, noisy_loader, take
from batch_support import PERSISTENT, TWO, any_workers, assert_resumes, indices, reports, seeded
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tensorkeep import Batches

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*set_vital", "ignore:.*pin_memory", "ignore:This DataLoader will create"
)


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
