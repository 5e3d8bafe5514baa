import argparse
import collections
import dataclasses
import enum
import random
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from saved_runs import restore, save
from torch import nn

from tensorkeep import Callback, Checkpointer, Global, Mismatch, Store, Unsupported

Point = collections.namedtuple("Point", "x y")
epoch = 0


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


class Flags(enum.IntFlag):
    A = 1
    B = 2


class Slotted:
    __slots__ = ("__hidden", "count", "total", "unset")

    def __init__(self, count):
        self.count, self.total, self.__hidden = count, torch.full((2,), float(count)), -count


@dataclasses.dataclass(frozen=True)
class Record:
    step: int
    phase: Phase = Phase.WARM


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


def test_containers_keep_their_identity_and_take_the_saved_contents(tmp_path):
    save(tmp_path, {"log": {"longer": [1, 2, 3], "shorter": [4], "deep": [{"sum": torch.ones(2)}], "new": 5}})
    longer, shorter, total = [], [7, 8, 9], torch.zeros(2)
    log = {"stale": 0, "deep": [{"sum": total}], "longer": longer, "shorter": shorter}
    restore(tmp_path, {"log": log})
    assert list(log) == ["longer", "shorter", "deep", "new"]
    assert (longer, shorter, total.tolist(), log["new"]) == ([1, 2, 3], [4], [1, 1], 5)
    assert log["longer"] is longer
    assert log["deep"][0]["sum"] is total


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (collections.deque([1, 2], 3), collections.deque([9], 3)),
        (collections.Counter("aab"), collections.Counter("c")),
        (collections.defaultdict(lambda: 5, a=1), collections.defaultdict(lambda: 5)),
        (collections.OrderedDict(b=1, a=2), collections.OrderedDict(a=0, b=0)),
        (AttributeDict(a=1), AttributeDict(b=2)),
        ({1, (2, 3)}, {4}),
        ({Phase.MAIN, Record(1)}, set()),
        (bytearray(b"abc"), bytearray(b"z")),
        (([1], {"a": 2}), ([], {})),
        (Record(3, Phase.MAIN), Record(0)),
        (argparse.Namespace(out=Path("a"), lr=0.1), argparse.Namespace(out=None, lr=1)),
        ([Record(1), Point(1, [2]), Phase.MAIN, Flags.A | Flags.B, types.SimpleNamespace(a=1)], []),
        ([Point(1, 2), Phase.MAIN, Flags.B, (1, 2, 3), None], [Point(0, 0), Phase.WARM, Flags.A, (), Record(1)]),
        ([1, "a", [2], {"b": 3}, np.float32(2)], [[0], {}, 0.5, Record(1), np.float32(1)]),
        ({Phase.MAIN: 1, Point(1, 2): 2, Record(4): 3, (5, 6): 4}, {}),
        ({Phase.WARM: [1], Phase.MAIN: [2]}, {Phase.MAIN: [], Phase.WARM: []}),
        ({Point(1, 2): "a", Point(3, 4): "b"}, {Point(3, 4): "c"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_with_their_types(tmp_path, saved, live):
    save(tmp_path, {"it": saved})
    restore(tmp_path, {"it": live})
    assert live == saved
    assert isinstance(saved, set) or repr(live).split("at 0x")[0] == repr(saved).split("at 0x")[0]


def test_restoring_a_dict_leaves_the_objects_that_were_its_keys_alone(tmp_path):
    save(tmp_path, {"scores": {Record(1): 0.1, Record(2): 0.2}})
    key = Record(2)
    scores = {key: 0.0}
    restore(tmp_path, {"scores": scores})
    assert (key, scores) == (Record(2), {Record(1): 0.1, Record(2): 0.2})


def test_slots(tmp_path):
    save(tmp_path, {"it": Slotted(3)})
    live = Slotted(0)
    total = live.total
    restore(tmp_path, {"it": live})
    assert (live.count, total.tolist(), live._Slotted__hidden, hasattr(live, "unset")) == (3, [3, 3], -3, False)


def test_a_plain_object_restores_its_module_and_keeps_its_functions(tmp_path):
    saved = types.SimpleNamespace(model=nn.Linear(2, 2), hook=min, best=torch.ones(3), queue=torch.ones(5, 2))
    save(tmp_path, {"trainer": saved})
    model, queue = nn.Linear(2, 2), torch.zeros(0, 2)
    live = types.SimpleNamespace(model=model, hook=max, best=None, queue=queue, added=1)
    restore(tmp_path, {"trainer": live})
    assert torch.equal(model.weight, saved.model.weight)
    assert (live.model, live.hook, live.best.tolist(), queue.shape, live.added) == (model, max, [1] * 3, (5, 2), 1)


@pytest.mark.parametrize(
    "make", [torch.tensor, np.array, lambda rows: nn.Parameter(torch.tensor(rows)), lambda rows: np.array(rows).T]
)
def test_an_array_by_itself(tmp_path, make):
    saved, live = make([[1.0, 2.0], [3.0, 4.0]]), make([[0.0] * 2] * 2)
    save(tmp_path, {"it": saved})
    restore(tmp_path, {"it": live})
    assert live.tolist() == saved.tolist()


@pytest.mark.parametrize("first", [None, [], "shared"])
def test_shared_references_are_shared_again(tmp_path, first):
    history = [1, torch.ones(2)]
    save(tmp_path, {"it": {"a": history, "b": history}})
    mine = []
    live = {"a": mine if first == "shared" else first, "b": None if first == [] else mine}
    restore(tmp_path, {"it": live})
    assert live["a"] is live["b"]
    assert (live["a"][0], live["a"][1].tolist()) == (1, [1, 1])


def test_what_is_one_object_here_and_was_two_becomes_two(tmp_path):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    save(tmp_path, {"best": {"weight": torch.ones(2, 2)}, "model": saved, "rows": [[1], [2]]})
    best, rows = {"weight": model.weight.detach()}, [[0]] * 2
    restore(tmp_path, {"best": best, "model": model, "rows": rows})
    assert torch.equal(model.weight, saved.weight)
    assert (best["weight"].tolist(), rows) == ([[1, 1]] * 2, [[1], [2]])


@pytest.mark.parametrize("arange", [torch.arange, np.arange])
@pytest.mark.parametrize("row", [0, 2])
def test_a_view_never_overwrites_the_array_that_it_is_of(tmp_path, arange, row):
    saved, rows = arange(6.0).reshape(3, 2), arange(6.0).reshape(3, 2) * 0
    save(tmp_path, {"it": {"before": saved[row], "rows": saved, "after": saved[row]}})
    view = rows[0]
    live = {"before": view, "rows": rows, "after": rows[0]}
    restore(tmp_path, {"it": live})
    assert rows.tolist() == saved.tolist()
    assert live["before"].tolist() == live["after"].tolist() == saved[row].tolist()
    assert (live["before"] is view) == (row == 0)


def test_what_a_live_object_cannot_hold_is_not_lost_in_silence(tmp_path, caplog):
    save(tmp_path, {"sum": torch.tensor([1.5]), "recent": collections.deque(range(4))})
    caplog.clear()
    restore(tmp_path, {"sum": torch.tensor([0]), "recent": collections.deque(maxlen=2)})
    assert caplog.messages == [
        "'sum' was saved as float32, and is int64 here",
        "recent has room for only the last 2 of its 4 saved items",
    ]


def test_a_state_dict_in_place_of_its_owner_is_refused(tmp_path):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    for owner in (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")):
        with pytest.raises(Unsupported, match="without calling state_dict"):
            Checkpointer(tmp_path, "run", state={"it": owner.state_dict()})


def test_a_dict_keyed_by_parameters(tmp_path):
    def make(value):
        model = nn.Linear(2, 2)
        return {"model": model, "shadow": {one: torch.full_like(one, value) for one in model.parameters()}}

    save(tmp_path, make(1))
    live = make(0)
    restore(tmp_path, live)
    assert live["shadow"][live["model"].bias].tolist() == [1, 1]


def test_a_trainer_may_hold_the_checkpointer_that_saves_it(tmp_path):
    trainer = types.SimpleNamespace(epoch=3)
    with Checkpointer(tmp_path, "run", state={"trainer": trainer}) as trainer.ckpt:
        trainer.ckpt.save(1)
        trainer.epoch = 4
        trainer.ckpt.restore()
    assert (trainer.epoch, trainer.ckpt.step) == (3, 1)


def test_a_cycle_is_named(tmp_path):
    parent = types.SimpleNamespace()
    parent.children = [{"parent": parent}]
    with pytest.raises(Unsupported, match="tree/children/0/parent: it is tree again"):
        Checkpointer(tmp_path, "run", state={"tree": parent})


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda stream: stream.gauss(0, 1)),
        (np.random.default_rng, lambda stream: stream.normal()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda stream: stream.normal()),
        (np.random.RandomState, lambda stream: stream.randn()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda stream: torch.randn((), generator=stream).item()),
    ],
)
def test_generators_go_on_where_they_were(tmp_path, make, draw):
    saved, live = [make(1), make(2)], [make(3), make(4)]
    draw(saved[0])
    save(tmp_path, {"alone": saved[0], "nested": [saved[1]]})
    restore(tmp_path, {"alone": live[0], "nested": [live[1]]})
    assert [draw(one) for one in live] == [draw(one) for one in saved]


def test_callback_and_global(tmp_path):
    global epoch
    epoch, loaded = 7, []
    state = {"epoch": Global("epoch"), "cursor": Callback(lambda: {"at": (1, 2)}, loaded.append)}
    save(tmp_path, state)
    epoch = 0
    restore(tmp_path, state)
    assert (epoch, loaded) == (7, [{"at": (1, 2)}])


def test_jax_pytrees_in_a_dict(tmp_path):
    import jax

    def make(seed):
        key = jax.random.key(seed)
        weights = jax.random.normal(key, (2,), "bfloat16")
        return {"key": key, "params": {"w": weights}, "optimizer": (Point(jax.numpy.array(seed), [weights * 2]), ())}

    saved, live = make(1), make(2)
    save(tmp_path, {"train": saved})
    restore(tmp_path, {"train": live})
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and bool((a == b).all()), saved, live))
    with pytest.raises(Unsupported, match="put it in a dict"):
        Checkpointer(tmp_path, "other", state={"w": live["params"]["w"]})


@pytest.mark.parametrize(
    "obj", [1, 0.5, "a", None, (1, 2), Phase.MAIN, np.float32(1), Path(), len, nn.Linear], ids=repr
)
def test_what_cannot_be_restored_in_place_is_refused_at_once(tmp_path, obj):
    with pytest.raises(Unsupported, match=r"(?s)cannot register 'it'.*hint: .*Global"):
        Checkpointer(tmp_path, "run").register("it", obj)


def test_other_mistakes_are_refused_at_once(tmp_path):
    ckpt = Checkpointer(tmp_path, "run", state={"a": []})
    with pytest.raises(ValueError, match="'a' is registered already"):
        ckpt["a"] = []
    with pytest.raises(Unsupported, match=r"tensorkeep\.Batches"):
        ckpt["data"] = torch.utils.data.DataLoader([1])
    with pytest.raises(Unsupported, match="cannot save b/lock"):
        ckpt["b"] = {"lock": threading.Lock()}


def test_an_object_with_state_and_nowhere_to_go_is_a_mismatch(tmp_path):
    save(tmp_path, {"parts": {"head": nn.Linear(1, 1)}})
    with pytest.raises(Mismatch, match="parts/head: saved from an object with a state"):
        restore(tmp_path, {"parts": {"head": None}})


def test_pickle_is_needed_on_both_sides(tmp_path):
    with Checkpointer(tmp_path, "run", state={"it": [range(3)]}, allow_pickle=True) as ckpt:
        ckpt.save(1)
    live = []
    with pytest.raises(Unsupported, match="allow_pickle"):
        restore(tmp_path, {"it": live})
    Checkpointer(tmp_path, "run", state={"it": live}, allow_pickle=True).restore()
    assert live == [range(3)]


def test_the_store_loads_each_registered_state_by_name(tmp_path):
    save(tmp_path, {"record": Record(3), "log": [1]}, extras={"epoch": 2})
    assert Store(tmp_path).load("run") == {"record": {"step": 3, "phase": "warm"}, "log": [1], "epoch": 2}
