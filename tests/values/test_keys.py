"""`keys` prunes the tree, and only what is left is read."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

from tensorkeep import Damaged, NotFound

STATE = {"model": OrderedDict({"a.weight": 1, "a.bias": 2, "b[0]": 3}), "state": {0: {"m": 4}}, "log": [5, 6, {7}]}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["model"], {"model": STATE["model"]}),
        ("model", {"model": STATE["model"]}),
        (["model/a.*"], {"model": OrderedDict({"a.weight": 1, "a.bias": 2})}),
        (["*.bias", "state/0/m"], {"model": OrderedDict({"a.bias": 2}), "state": {0: {"m": 4}}}),
        (["model/b[0]"], {"model": OrderedDict({"b[0]": 3})}),
        (["log/2"], {"log": [None, None, {7}]}),
        (["*"], STATE),
        ([], {}),
    ],
    ids=str,
)
def test_pruning(reload, keys, expected):
    assert repr(reload(STATE, keys=keys)) == repr(expected)


def test_a_key_that_matches_nothing_is_an_error(reload):
    with pytest.raises(NotFound, match=r'(?s)no key matches "modle".*model/a\.weight'):
        reload(STATE, keys=["log", "modle"])


def test_a_shared_dict_is_pruned_for_each_place(reload):
    shared = {"a": 1, "b": 2}
    assert reload({"x": shared, "y": shared}, keys=["x/a", "y"]) == {"x": {"a": 1}, "y": shared}


@pytest.mark.parametrize("key", [np.int64(3), np.str_("cat")], ids=repr)
def test_a_numpy_scalar_is_a_step_like_its_plain_value(reload, key):
    assert reload({key: 1, "other": 2}, keys=[str(key)]) == {key: 1}


def test_only_the_chosen_tensors_are_read(store):
    wanted = np.arange(1000)
    store.save(wanted, "run")
    packs = Path(store.location, "packs")
    first = set(packs.iterdir())
    store.save({"wanted": wanted, "other": np.ones(1000)}, "run")
    (second,) = set(packs.iterdir()) - first
    second.unlink()
    assert store.load("run", keys=["wanted"])["wanted"].tolist() == wanted.tolist()
    with pytest.raises(Damaged):
        store.load("run")
