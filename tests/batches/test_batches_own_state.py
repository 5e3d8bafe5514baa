"""State that a dataset or a sampler keeps for itself, and the loaders of Hugging Face."""

import random

import numpy as np
import pytest
import torch
from batch_support import PERSISTENT, TWO, seed_all, seeded
from torch.utils import data

from tensorkeep import Checkpointer

MODULE_LEVEL = np.random.RandomState(0)


def assert_resumes(store, make_loader, stops=(2, 3, 7), until=11):
    def read(run, last, seed):
        seed_all(seed)
        MODULE_LEVEL.seed(seed)
        batches = seeded(make_loader(), seed)
        with Checkpointer(store, run, state={"data": batches}) as ckpt:
            ckpt.restore()
            return [(repr(next(batches)), ckpt.tick(step))[0] for step in range(ckpt.step + 1, last + 1)]

    whole = read("whole", until, 0)
    assert [batch for seed, stop in enumerate([*stops, until]) for batch in read("broken", stop, seed)] == whole
    return whole


class Jitter:
    def __init__(self):
        self.stream = random.Random(random.random())

    def __call__(self, value):
        return value + self.stream.random()


class Augmented(data.Dataset):
    def __init__(self):
        self.noise, self.transforms = np.random.default_rng(random.randrange(99)), [Jitter()]
        self.masks = torch.Generator().manual_seed(random.randrange(99))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        drawn = self.noise.random() + float(torch.rand((), generator=self.masks)) + MODULE_LEVEL.rand()
        return self.transforms[0](index + drawn)


@pytest.mark.parametrize("options", [{}, TWO, PERSISTENT], ids=["none", "two", "persistent"])
def test_the_generators_of_a_dataset(store, caplog, options):
    whole = assert_resumes(store, lambda: data.DataLoader(data.Subset(Augmented(), range(6)), 2, **options))
    assert len(set(whole)) == len(whole) and not caplog.text


def draw():
    return MODULE_LEVEL.rand()


class Drawing(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index, self.draw()


class ThroughAFunction(Drawing):
    def draw(self):
        return [draw() for _ in range(2)]


class OfTheClass(Drawing):
    stream = random.Random()

    def __init__(self):
        self.stream.seed(random.random())

    def draw(self):
        return self.stream.random()


class InACycle(Drawing):
    def __init__(self):
        self.stages = [[Jitter()]]
        self.stages.append(self.stages)
        self.stages[0][0].dataset = self

    def draw(self):
        return self.stages[0][0](0)


class Pool(Drawing):
    """Its list is empty at first, as a cache is."""

    def __init__(self):
        self.left = []

    def draw(self):
        self.left += [] if self.left else random.sample(range(99), 5)
        return self.left.pop()


class NoneAtFirst(Drawing):
    def __init__(self):
        self.rng = None

    def draw(self):
        self.rng = self.rng or np.random.default_rng(5)
        return self.rng.random()


@pytest.mark.parametrize("kind", [ThroughAFunction, OfTheClass, InACycle, Pool, NoneAtFirst])
def test_state_that_is_hard_to_find(store, caplog, kind):
    assert_resumes(store, lambda: data.DataLoader(kind(), 2))
    assert not caplog.text


def test_a_generator_that_the_sampler_and_the_dataset_share(store, caplog):
    def make():
        dataset, sampler = Augmented(), Rotating()
        sampler.rng = dataset.noise
        return data.DataLoader(dataset, 2, sampler=sampler)

    assert_resumes(store, make)
    assert not caplog.text


def test_a_masking_collator_with_a_seed(store, caplog):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(number): number for number in range(20)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="1"
    )

    def make():
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=7)
        return data.DataLoader([list(range(2, 20))] * 6, 2, collate_fn=collator)

    whole = assert_resumes(store, make)
    assert len(set(whole)) == len(whole) and not caplog.text


def test_a_generator_that_a_worker_makes_late(store):
    class Late(Augmented):
        def __getitem__(self, index):
            self.late = getattr(self, "late", None) or np.random.default_rng()
            return self.late.random()

    assert_resumes(store, lambda: data.DataLoader(Late(), 2, **TWO))


def test_a_change_of_workers_is_said_to_change_those_draws(caplog):
    seeded(data.DataLoader(Augmented(), **TWO)).load_state_dict(seeded(data.DataLoader(Augmented())).state_dict())
    assert "give different numbers with workers" in caplog.text


class Counting(data.Dataset):
    calls = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


def test_a_dataset_that_counts(store, caplog):
    assert_resumes(store, lambda: data.DataLoader(Counting(), 2))
    assert not caplog.text
    batches = seeded(data.DataLoader(Counting(), 2, **TWO))
    assert len([next(batches) for _ in range(6)]) == 6
    assert len(caplog.records) == 1 and "dataset/calls changes in the workers" in caplog.text


class Rotating(data.Sampler):
    def __init__(self):
        self.passes, self.rng = 0, np.random.default_rng(random.randrange(99))

    def __iter__(self):
        self.passes += 1
        yield from ((index + self.passes) % 6 for index in self.rng.permutation(6).tolist())


@pytest.mark.parametrize("options", [{}, TWO], ids=["none", "two"])
def test_a_sampler_with_a_counter_and_a_generator(store, caplog, options):
    assert_resumes(store, lambda: data.DataLoader(range(6), 2, sampler=Rotating(), **options))
    assert not caplog.text


class Stream(data.IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(random.randrange(99))

    def __iter__(self):
        yield from self.rng.random(6)


class Positioned(Stream):
    """Its state leaves out its generator."""

    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield self.rng.random()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(("kind", "options"), [(Stream, {}), (Stream, TWO), (Stream, PERSISTENT), (Positioned, {})])
def test_the_generator_of_a_stream(store, kind, options):
    assert_resumes(store, lambda: data.DataLoader(kind(), 2, **options))


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_shuffled_stream_of_hugging_face(store, caplog, is_stateful):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        rows = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(4).shuffle(seed=3, buffer_size=5)
        return (StatefulDataLoader if is_stateful else data.DataLoader)(rows.map(lambda row: row), 2)

    assert_resumes(store, make)
    assert "leaves out the samples in its buffer" in caplog.text


def test_a_random_map_of_hugging_face_is_replayed(store, caplog):
    import datasets

    def jitter(rows):
        return {"x": [value + random.random() for value in rows["x"]]}

    def make():
        rows = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(2)
        return data.DataLoader(rows.map(jitter, batched=True, batch_size=5), 2)

    cause = "the state of a Hugging Face stream leaves out the random numbers"
    assert_resumes(store, make)
    assert cause in caplog.text
    Checkpointer(store, "bare", state={"rows": make().dataset}).close()
    assert f"rows cannot resume exactly: {cause}" in caplog.text


def test_a_stream_whose_generator_the_loop_draws_from_is_named(caplog):
    batches = seeded(data.DataLoader(stream := Stream(), 2))
    next(batches)
    batches.state_dict()
    assert not caplog.text
    stream.rng.random()
    batches.state_dict()
    assert "the loop draws from dataset/rng too" in caplog.text


@pytest.mark.parametrize("is_seedable", [False, True])
def test_a_prepared_loader_fetches_nothing_that_it_skips(store, caplog, is_seedable):
    import accelerate

    fetched, ends = [], []

    def collate(indices):
        fetched.append(indices)
        return torch.tensor(indices)

    def make():
        settings = accelerate.DataLoaderConfiguration(use_seedable_sampler=is_seedable)
        ends.append(accelerate.Accelerator(cpu=True, dataloader_config=settings))
        return ends[-1].prepare(data.DataLoader(range(6), 2, shuffle=True, collate_fn=collate))

    accelerate.state.AcceleratorState._reset_state(True)
    assert_resumes(store, make)
    assert len(fetched) == 2 * 11 and not caplog.text
    batches, state = seeded(make()), ends[-1].gradient_state
    assert [(next(batches), state.end_of_dataloader)[1] for _ in range(4)] == [False, False, True, False]
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
