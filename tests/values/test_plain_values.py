"""The standard library's values, containers that are shared, and what cannot be stored."""

import argparse
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from tensorkeep import Unsupported


def exact(value):
    """Equal only for values of the same types, order and bits."""
    match value:
        case float() | complex():
            parts = struct.pack("dd", value.real, value.imag)
        case int():
            parts = hex(value)
        case np.ndarray():
            parts = value.dtype, value.shape, value.tobytes()
        case dict():
            parts = exact(list(value.items())), getattr(value, "default_factory", None)
        case list() | tuple() | deque():
            parts = list(map(exact, value)), getattr(value, "maxlen", None)
        case set() | frozenset():
            parts = sorted(map(exact, value), key=repr)
        case _:
            parts = repr(value)
    return type(value), parts


NAN_WITH_PAYLOAD = struct.unpack("d", struct.pack("Q", 0xFFF8_0000_0000_BEEF))[0]
VALUES = {
    "constants": [None, True, False],
    "ints": [0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 10**5000],
    "floats": [0.0, -0.0, 5e-324, float("inf"), float("-inf"), NAN_WITH_PAYLOAD, complex(-0.0, NAN_WITH_PAYLOAD)],
    "text": ["", "none", "\0", "猫🐈", "\udcff", "\ud83d\udc08"],
    "bytes": [b"", b"\0\xff", bytes(range(256)) * 9000, bytearray(b"a"), bytearray(range(256)) * 300],
    "sequences": [[], (), ([], ()), deque([1, [2]], maxlen=5), deque()],
    "sets": [set(), {1, "a", (2, 3)}, frozenset([frozenset()])],
    "dicts": [{}, OrderedDict(b=1, a=2), Counter(a=-1, b=0.5), defaultdict(list, a=[1]), defaultdict(None)],
    "paths": [Path("/a/b"), Path(), Path("\udcff"), PurePosixPath("//a"), PureWindowsPath("C:/a")],
    "dates": [date.min, datetime.max, datetime(2020, 1, 2, tzinfo=UTC), timedelta.min, time(1, 2, 3, 4, fold=1)],
    "offsets": [time(tzinfo=timezone(timedelta(microseconds=-1))), time(tzinfo=timezone(timedelta(0), "GMT"))],
    "odd keys": [
        dict.fromkeys([None, True, 2, "2", b"2", 2.5, 2**70, (1, (2,)), "", "a/b", frozenset([1]), Path("p"), 1j]),
        {float("nan"): 1, float("nan"): 2, np.int8(1): 3, np.str_("a"): 4, "\udcff": 5, date.max: 6},
    ],
}


@pytest.mark.parametrize("kind", VALUES)
def test_values_keep_their_types_and_bits(reload, kind):
    assert exact(reload(VALUES[kind])) == exact(VALUES[kind])
    assert exact(reload(VALUES[kind][0])) == exact(VALUES[kind][0])


@pytest.mark.skipif("Europe/Paris" not in available_timezones(), reason="no time zone database")
def test_an_hour_that_happens_twice(reload):
    moment = datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    assert exact(reload(moment)) == exact(moment)


ATOMS = st.one_of(
    *map(st.from_type, [type(None), bool, int, float, complex, str, bytes, date, time, datetime, timedelta])
)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(ATOMS, max_size=3)
ARRAYS = st_numpy.arrays(st_numpy.scalar_dtypes(), st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3))


def containers(items):
    lists, dicts = st.lists(items, max_size=4), st.dictionaries(KEYS, items, max_size=4)
    return lists | lists.map(tuple) | lists.map(deque) | dicts | dicts.map(OrderedDict) | items.map(lambda x: [x, x])


@settings(derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.recursive(KEYS | ARRAYS | ARRAYS.map(np.transpose) | st.sets(KEYS, max_size=3), containers, max_leaves=12))
def test_any_tree_comes_back(reload, tree):
    assert exact(reload(tree)) == exact(tree)


@pytest.mark.parametrize("shared", [[], {"a": [1]}, {1}, deque([1]), OrderedDict(a=1), bytearray(b"a")], ids=repr)
def test_a_shared_container_stays_one_object(reload, shared):
    loaded = reload({"a": shared, "b": [shared], "copy": shared.copy()})
    assert loaded["a"] is loaded["b"][0] is not loaded["copy"]
    assert exact(loaded["a"]) == exact(shared)


def test_a_list_in_a_shared_tuple_stays_one_object(reload):
    pair = (1, ([],))
    first, second = reload([pair, pair])
    assert first[1][0] is second[1][0]


def test_a_cycle_is_refused(store):
    inner = {}
    inner["back"] = [inner]
    with pytest.raises(Unsupported, match="cannot save a/back/0: it is a again"):
        store.save({"a": inner}, "run")


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}, lambda x: OrderedDict(k=x), lambda x: deque([x])])
@pytest.mark.slow
def test_depth_is_refused_by_the_save_and_never_by_the_load(reload, wrap):
    value, depth = np.arange(2), 0
    with pytest.raises(Unsupported, match="deep"):
        for depth in range(1, 1000):
            value = wrap(value)
            if depth > 90:
                assert type(reload(value)) is type(value)
    assert depth > 90


def test_sharing_that_multiplies_beyond_bounds_is_refused(store):
    value = []
    for _ in range(60):
        value = [value, value]
    with pytest.raises(Unsupported, match="repeat too often"):
        store.save(value, "run")


@pytest.mark.parametrize("value", [Fraction(1, 3), len], ids=repr)
def test_other_objects_need_pickle_on_both_sides(store, value):
    state = {"config": [0, value], "step": 3}
    with pytest.raises(Unsupported, match=rf"(?s)cannot save config/1: .*{type(value).__name__}.*allow_pickle=True"):
        store.save(state, "run")
    assert not Path(store.location).exists()
    store.save(state, "run", allow_pickle=True)
    with pytest.raises(Unsupported, match=r"(?s)config/1 is a pickled.*allow_pickle=True"):
        store.load("run")
    assert store.load("run", keys=["step"]) == {"step": 3}
    assert exact(store.load("run", allow_pickle=True)) == exact(state)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_refused_load_runs_no_stored_code(store, tmp_path):
    store.save(Trap(tmp_path / "ran"), "run", allow_pickle=True)
    with pytest.raises(Unsupported):
        store.load("run")
    assert not (tmp_path / "ran").exists()


def test_a_large_pickle_and_an_impossible_one(store):
    value = argparse.Namespace(data=bytes(range(256)) * 5000)
    assert store.load(store.save(value, "run", allow_pickle=True), allow_pickle=True) == value
    with pytest.raises(Unsupported, match="cannot save f: a function cannot be pickled"):
        store.save({"f": lambda: 0}, "run", allow_pickle=True)
