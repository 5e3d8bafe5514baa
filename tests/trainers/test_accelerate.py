import random

import pytest
import torch
import trainer_support as support
from trainer_support import KILLED, same

import tensorkeep
from tensorkeep.integrations.accelerate import checkpointer

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 12


@pytest.fixture
def library():
    import accelerate

    return accelerate


class Noisy(torch.utils.data.Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.full([4], index / 20) + self.noise * (torch.rand(4) + random.random())


class Count:
    seen = 0.0

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def train(library, store, until=STEPS, *, after=None, noise=1.0, loader=None, wrap=False, every=1, **settings):
    """Returns all that the run ends with, and the step that it began at."""
    torch.manual_seed(0)
    random.seed(0)
    configuration = library.DataLoaderConfiguration(**settings)
    accelerator = library.Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    data = torch.utils.data.DataLoader(Noisy(noise), batch_size=2, shuffle=True, **(loader or dict)())
    model, optimizer, scheduler, data = accelerator.prepare(model, optimizer, scheduler, data)
    accelerator.register_for_checkpointing(count := Count())
    torch.manual_seed(accelerator.process_index)
    with checkpointer(accelerator, store, "run", every=every) as ckpt:
        if wrap:
            ckpt["batches"] = data = tensorkeep.Batches(data)
        ckpt.restore()
        began = step = ckpt.step
        while step < until:
            for batch in data:
                with accelerator.accumulate(model):
                    accelerator.backward((model(batch) - batch).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                count.seen += 1
                if accelerator.sync_gradients:
                    ckpt.tick(step := step + 1)
                    (after or {}).get(step, lambda _: None)(ckpt)
                    if step == until:
                        break
    others = torch.tensor([count.seen, accelerator.scaler.get_scale(), scheduler.get_last_lr()[0]])
    return model.state_dict() | {"others": others}, began


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loader": lambda: {"generator": torch.Generator().manual_seed(1)}},
        {"loader": lambda: {"num_workers": 1}},
        {"use_seedable_sampler": True},
        {"dispatch_batches": True},
        {"use_stateful_dataloader": True},
        {"use_stateful_dataloader": True, "noise": 0.0, "loader": lambda: {"num_workers": 1}},
        {"wrap": True},
    ],
    ids=["plain", "generator", "worker", "seedable", "dispatched", "stateful", "stateful worker", "in Batches"],
)
@pytest.mark.ecosystem
def test_stopping_within_and_between_epochs_changes_nothing(library, store, options):
    whole, _ = train(library, "whole", every=None, **options)
    for until in (2, 3, 5, 7):
        train(library, store, until, every=None, **options)
    resumed, began = train(library, store, every=None, **options)
    assert began == 7
    assert same(resumed, whole)


def killing(store, rank=0):
    def block(ckpt):
        ckpt.wait()
        if rank == 0:
            support.block_commits(store)

    return {3: block, 4: lambda _: support.die()}


def test_a_kill_during_a_save_costs_only_that_save(library, store):
    assert support.in_child(lambda: train(library, store, after=killing(store))) == KILLED
    support.allow_commits(store)
    resumed, began = train(library, store)
    assert began == 3
    assert same(resumed, train(library, "whole")[0])
    assert set(store.load("run")) == {"model", "optimizer", "scheduler", "loader", "object", "scaler", "accelerator"}


def test_a_resume_falls_back_past_damage(library, store):
    train(library, store, 2)
    with support.damaging_new_packs(store):
        train(library, store, 3)
    resumed, began = train(library, store)
    assert began == 2
    assert same(resumed, train(library, "whole")[0])


def test_a_look_at_a_loader_is_no_position(library, store):
    def start():
        accelerator = library.Accelerator(cpu=True)
        loader = accelerator.prepare(torch.utils.data.DataLoader(range(4)))
        ckpt = checkpointer(accelerator, store, "run")
        ckpt.restore()
        return loader, ckpt

    loader, ckpt = start()
    next(iter(loader))
    ckpt.save(1).result()
    loader, ckpt = start()
    assert [int(batch) for batch in loader] == [0, 1, 2, 3]
    assert isinstance(loader, torch.utils.data.DataLoader)


def test_what_would_be_left_out_is_refused(library, store, monkeypatch):
    accelerator = library.Accelerator(cpu=True)
    with checkpointer(accelerator, store, "run") as ckpt:
        accelerator.prepare(torch.nn.Linear(1, 1))
        with pytest.raises(tensorkeep.Conflict, match="'model' was prepared after"):
            ckpt.save(1)
    with monkeypatch.context() as patch, pytest.raises(tensorkeep.Unsupported, match="Megatron"):
        patch.setattr(accelerator.state, "distributed_type", library.DistributedType.MEGATRON_LM)
        checkpointer(accelerator, store, "run")
    del accelerator._schedulers
    with pytest.raises(tensorkeep.Unsupported, match="no list _schedulers"):
        checkpointer(accelerator, store, "run")


def test_the_example_goes_on_where_it_ended(library, store):
    for directory, last_step in ("store", "30"), ("store", "60"), ("whole", "60"):
        support.run_example("accelerate_loop.py", directory, last_step)
    assert same(store.load("accelerate")["model"], tensorkeep.Store("whole").load("accelerate")["model"])


def test_an_exception_saves_no_half_step(library, store):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(library, store, every=2, after={3: interrupt})
    assert support.steps(store) == [2]


def test_a_plain_checkpointer_amid_accumulation_warns(library, store, caplog):
    accelerator = library.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with tensorkeep.Checkpointer(store, "run", state={"model": model, "optimizer": optimizer}) as ckpt:
        for step in (1, 2, 3):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(4)).sum())
                optimizer.step()
                optimizer.zero_grad()
            if step > 1:
                ckpt.save(step)
            assert ("optimizer is in the middle of Accelerate's accumulation" in caplog.text) == (step == 3)
