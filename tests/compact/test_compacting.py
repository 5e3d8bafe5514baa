import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorkeep import Checkpointer, Damaged, Store


def history(count, dtype=torch.float32, seed=0):
    """Weights that move a little at each step. The first tensor has two chunks."""
    generator = torch.Generator().manual_seed(seed)
    state = {"w": torch.randn(300_000, generator=generator), "b": torch.randn(999, generator=generator)}
    for _ in range(count):
        state = {name: one + 1e-4 * torch.randn(one.shape, generator=generator) for name, one in state.items()}
        yield {name: one.to(dtype) for name, one in state.items()}


def saved(store, states, run="run", **options):
    return {store.save(state, run, **options): state for state in states}


def assert_intact(store, expected):
    for checkpoint, state in expected.items():
        torch.testing.assert_close(Store(store.location).load(checkpoint), state, rtol=0, atol=0)
    assert store.verify().ok


def packs(store):
    return list(Path(store.location, "packs").iterdir())


def stored(store):
    return sum(pack.stat().st_size for pack in packs(store))


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.7), (torch.bfloat16, 0.4), (torch.float64, 1)])
def test_history_shrinks_and_loads_exactly(store, dtype, share):
    expected, before = saved(store, history(6, dtype)), stored(store)
    assert store.compact() == before - stored(store) > (1 - share) * before
    assert_intact(store, expected)
    assert store.compact() == 0


def test_the_newest_needs_no_other(store):
    saved(store, history(3))
    older = set(packs(store))
    newest = saved(store, itertools.islice(history(4), 3, None))
    own = set(packs(store)) - older
    assert store.compact()
    for pack in set(packs(store)) - own:
        pack.unlink()
    torch.testing.assert_close(Store(store.location).load("run"), *newest.values(), rtol=0, atol=0)


def test_the_others_do_not_need_the_newest(store):
    *states, newest = history(5)
    expected, older = saved(store, states), set(packs(store))
    store.save(newest, "run")
    [own] = set(packs(store)) - older
    assert store.compact()
    own.unlink()
    for checkpoint, state in expected.items():
        torch.testing.assert_close(Store(store.location).load(checkpoint), state, rtol=0, atol=0)


def test_what_is_unrelated_stays_as_it_is(store):
    saved(store, [{"noise": np.random.default_rng(seed).bytes(100_000)} for seed in range(3)])
    before = packs(store)
    assert store.compact() == 0 and packs(store) == before


def test_a_fine_tune_is_stored_against_its_parent(store):
    parent, tuned = history(2)
    expected = saved(store, [parent], "base")
    expected |= saved(store, [tuned, *history(1, seed=1)], "tuned", parents=["base"])
    assert store.compact() > 0.3 * store.get("base").added
    assert_intact(store, expected)


@pytest.mark.parametrize("left", [{0}, {0, 1}, {0, 1, 3, 4, 5}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_its_base_the_store_is_no_bigger_than_a_plain_one(store, tmp_path, dtype, left):
    expected, plain = saved(store, history(6, dtype)), Store(tmp_path / "plain")
    store.compact()
    for checkpoint in [one for number, one in enumerate(expected) if number not in left]:
        store.remove(checkpoint)
        del expected[checkpoint]
    store.gc()
    saved(plain, expected.values())
    assert stored(store) <= stored(plain)
    assert_intact(store, expected)


def test_a_run_resumes_from_a_difference_and_saves_it_whole(store):
    states = list(history(3))
    first, *_ = saved(store, ({"state": state} for state in states), step=1)
    store.compact()
    store.rewind(first)
    live = {name: torch.zeros_like(one) for name, one in states[0].items()}
    with Checkpointer(store, "run", state={"state": live}, keep="all", rng=False) as ckpt:
        ckpt.restore()
        torch.testing.assert_close(live, states[0], rtol=0, atol=0)
        assert ckpt.save().result().added > 0.8 * first.added


def test_a_damaged_base_is_named_for_all_that_need_it_and_heals_from_a_mirror(store, tmp_path):
    *states, newest = history(4)
    expected, older, mirror = saved(store, states), set(packs(store)), Store(tmp_path / "mirror")
    expected |= saved(store, [newest])
    store.compact()
    for checkpoint in expected:
        store.push(checkpoint, mirror)
    assert_intact(mirror, expected)
    mirror.compact()
    [base] = set(packs(store)) & older
    base.write_bytes(bytes(1000) + base.read_bytes()[1000:])
    assert set(store.verify().damaged) == set(list(expected)[:-1])
    with pytest.raises(Damaged):
        Store(store.location).load(next(iter(expected)))
    assert store.repair(mirror).ok
    assert_intact(store, expected)


def test_pushing_again_leaves_a_compacted_store_as_it_is(store, tmp_path):
    expected, mirror = saved(store, history(3)), Store(tmp_path / "mirror")
    for checkpoint in expected:
        store.push(checkpoint, mirror)
    mirror.compact()
    before = packs(mirror)
    store.push(next(iter(expected)), mirror)
    assert packs(mirror) == before
    min(before, key=lambda pack: pack.stat().st_size).unlink()
    for checkpoint in expected:
        store.push(checkpoint, mirror)
    assert not mirror.repair().recovered
    assert_intact(mirror, expected)


def test_on_s3(s3_url, s3_proxy):
    store = Store(s3_url)
    expected = saved(store, history(3))
    assert store.compact() > 0
    for _ in range(2):
        s3_proxy.requests.clear()
        Store(s3_url).load(next(iter(expected)))
    assert sum(request.received for request in s3_proxy.requests) < 100_000
    store.remove(base := list(expected)[1])
    del expected[base]
    store.gc()
    assert_intact(store, expected)
