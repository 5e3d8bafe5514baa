import copy
import types

import pytest
import torch
from saved_runs import restore, save, save_damaged, steps
from torch import nn

from tensorkeep import Callback, Checkpointer, Damaged, Mismatch, NotFound, Store


def layers(**widths):
    return nn.ModuleDict({name: nn.Linear(2, width, bias=False) for name, width in widths.items()})


def same(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


def large():
    return nn.Sequential(*[nn.Linear(256, 256) for _ in range(8)])


def failing(error):
    def load(_):
        raise error

    return Callback(dict, load)


def test_a_first_start_restores_nothing(tmp_path):
    with Checkpointer(tmp_path / "new", "run", state={"log": []}) as ckpt:
        assert (ckpt.restore(), ckpt.step) == (None, 0)


def test_a_source_gives_its_step_streams_and_extras(tmp_path):
    first = save(tmp_path, {"log": [1]}, 5, extras={"epoch": 2, "mean": torch.ones(1)})
    expected = torch.rand(3)
    save(tmp_path, {"log": [1, 2]}, 9)
    log = []
    restored = restore(tmp_path, {"log": log}, "run@5")
    assert (restored.checkpoint, restored.step, log) == (first, 5, [1])
    assert restored.extras == {"epoch": 2, "mean": torch.ones(1)}
    assert torch.equal(torch.rand(3), expected)


def test_a_mismatch_lists_every_difference_and_changes_nothing(tmp_path):
    saved = save(tmp_path, {"log": [1], "model": layers(fits=2, head=3, old=1), "mean": torch.ones(2)}, 12)
    state = {"log": [], "model": layers(fits=2, head=4, new=1), "mean": torch.zeros(3), "absent": {}}
    before, stream = copy.deepcopy(state["model"]), torch.get_rng_state()
    ckpt = Checkpointer(tmp_path, "run", state=state)
    with pytest.raises(Mismatch) as raised:
        ckpt.restore()
    assert str(raised.value).splitlines() == [
        f"cannot restore from run@12 ({saved.id[:8]})",
        "  model/head.weight: saved (3, 2), here (4, 2)",
        "  model/new.weight: not in the checkpoint",
        "  model/old.weight: saved, but not in the module",
        "  mean: saved (2,), here (3,)",
        "  absent: not in the checkpoint",
        "hint: restore(strict=False) loads the rest",
    ]
    assert same(state["model"], before)
    assert torch.equal(torch.get_rng_state(), stream)
    assert (state["log"], ckpt.step) == ([], 0)


def test_not_strict_loads_what_fits_and_reports_the_rest(tmp_path, caplog):
    saved, model = layers(fits=2, head=3, old=1), layers(fits=2, head=4, new=1)
    save(tmp_path, {"model": saved})
    head = copy.deepcopy(model["head"])
    restored = restore(tmp_path, {"model": model}, strict=False)
    assert same(model["fits"], saved["fits"])
    assert same(model["head"], head)
    assert (restored.missing, restored.unexpected) == (["model/head.weight", "model/new.weight"], ["model/old.weight"])
    assert "not everything was restored" in caplog.text


def test_not_strict_keeps_the_optimizer_state_that_fits(tmp_path):
    def make(head):
        model = layers(fits=2, head=head)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(state):
        sum(one.sum() for one in state["model"].parameters()).backward()
        state["optimizer"].step()
        return [int(state["optimizer"].state[one]["step"]) for one in state["model"].parameters()]

    saved, live = make(3), make(4)
    step(saved)
    save(tmp_path, saved)
    restore(tmp_path, live, strict=False)
    assert step(live) == [2, 1]


def test_no_match_at_all_always_raises(tmp_path):
    save(tmp_path, {"model": layers(a=1), "log": [1]})
    with pytest.raises(Mismatch, match="nothing in it fits"):
        restore(tmp_path, {"model": layers(b=1), "log": []}, strict=False)


def test_an_optional_object_only_warns(tmp_path, caplog):
    save(tmp_path, {"log": [1], "misshapen": layers(a=1, b=1), "failing": {}, "fine": [2]})
    log, fine, misshapen = [], [], layers(a=1, b=2)
    before = copy.deepcopy(misshapen)
    optional = {"absent": [], "misshapen": misshapen, "failing": failing(KeyError("x")), "fine": fine}
    ckpt = Checkpointer(tmp_path, "run", state={"log": log})
    for name, obj in optional.items():
        ckpt.register(name, obj, optional=True)
    assert ckpt.restore().missing == ["absent", "misshapen", "failing"]
    assert (log, fine, len(caplog.records)) == ([1], [2], 3)
    assert same(misshapen, before)


def test_an_optional_object_that_is_given_up_lends_nothing_to_the_others(tmp_path):
    sums = [torch.ones(2)]
    save(tmp_path, {"required": {"sums": sums}, "optional": {"sums": sums}})
    required, optional = {"sums": None}, {"sums": [torch.zeros(2)], "new": layers(a=1)}
    ckpt = Checkpointer(tmp_path, "run", state={"required": required})
    ckpt.register("optional", optional, optional=True)
    ckpt.restore()
    assert (required["sums"][0].tolist(), optional["sums"][0].tolist()) == ([1, 1], [0, 0])


def test_entries_that_nobody_registered_warn_and_come_back(tmp_path, caplog):
    save(tmp_path, {"log": [1], "other": [2]}, extras={"epoch": 3})
    restored = restore(tmp_path, {"log": []})
    assert (restored.extras, restored.unexpected) == ({"other": [2], "epoch": 3}, ["other"])
    assert "it holds 'other', which no registered object takes" in caplog.text


def test_start_from_loads_the_modules_alone_at_step_0(tmp_path, caplog):
    saved, state = layers(a=2), {"model": layers(a=2), "log": []}
    parent = save(tmp_path, {"model": saved, "log": [1], "other": [2]}, 50, "base", extras={"epoch": 9})
    torch.rand(1)
    stream = torch.get_rng_state()
    restored = restore(tmp_path, state, start_from="base")
    assert (restored.checkpoint, restored.step, restored.extras, state["log"]) == (parent, 0, {}, [])
    assert same(state["model"], saved)
    assert torch.equal(torch.get_rng_state(), stream)
    assert not caplog.records


@pytest.mark.parametrize("options", [{}, {"only": ["model"]}, {"strict": False}], ids=str)
def test_start_from_resumes_all_of_a_run_that_has_begun(tmp_path, options):
    own, state = layers(a=2), {"model": layers(a=2), "log": []}
    save(tmp_path, {"model": own, "log": [1]}, 3, extras={"epoch": 1})
    restored = restore(tmp_path, state, start_from="long gone", **options)
    assert (restored.step, restored.extras, state["log"]) == (3, {"epoch": 1}, [1])
    assert same(state["model"], own)
    with pytest.raises(Mismatch, match="not in the checkpoint"):
        restore(tmp_path, {"model": layers(a=2, b=1)}, start_from="long gone", **options)


def test_the_source_stays_a_parent_across_restarts(tmp_path):
    base = save(tmp_path, {"model": layers(a=2)}, 50, "base")
    saved = []
    for step in (1, 2):
        with Checkpointer(tmp_path, "run", state={"model": layers(a=2)}) as ckpt:
            ckpt.restore(start_from=base)
            saved.append(ckpt.save(step).result())
    assert [one.parents for one in saved] == [[base.id], [saved[0].id, base.id]]
    assert ckpt.store.run("run").inputs == [base]


def test_only_chooses_the_objects_and_the_module_for_a_bare_state_dict(tmp_path):
    saved = layers(a=2)
    save(tmp_path, {"student": saved, "log": [1]}, run="base")
    Store(tmp_path).save(saved.state_dict(), "bare")
    state = {"student": layers(a=2), "teacher": layers(a=2), "log": []}
    with pytest.raises(Mismatch, match="only="):
        restore(tmp_path, state, start_from="bare")
    restore(tmp_path, state, start_from="base", only="log")
    restore(tmp_path, state, start_from="bare", only=["teacher"])
    assert (state["log"], same(state["teacher"], saved), same(state["student"], saved)) == ([1], True, False)


def test_senseless_requests_are_refused(tmp_path):
    ckpt = Checkpointer(tmp_path, "run", state={"log": []})
    with pytest.raises(NotFound, match="'lgo' is not registered"):
        ckpt.restore(only=["lgo"])
    with pytest.raises(ValueError, match="only= is empty"):
        ckpt.restore(only=[])
    with pytest.raises(ValueError, match="both a source and start_from"):
        ckpt.restore("a", start_from="b")
    with pytest.raises(NotFound, match="nowhere"):
        ckpt.restore(start_from="nowhere")


def test_damage_half_way_falls_back_and_leaves_no_mixed_state(tmp_path, caplog):
    intact, model = large(), large()
    save(tmp_path, {"model": intact}, 1)
    damaged = save_damaged(tmp_path, {step: {"model": large()} for step in (2, 3)})
    restored = restore(tmp_path, {"model": model})
    assert (restored.step, restored.skipped) == (1, damaged[::-1])
    assert same(model, intact)
    assert "skipping a damaged checkpoint" in caplog.text


@pytest.mark.parametrize("holder", ["attribute", "optional"])
def test_what_only_the_damaged_checkpoint_holds_stays_as_it_was(tmp_path, holder):
    save(tmp_path, {"trainer": types.SimpleNamespace()}, 1)
    newer, live = ([make(1 << 16) for _ in range(8)] for make in (torch.rand, torch.zeros))
    if holder == "attribute":
        save_damaged(tmp_path, {2: {"trainer": types.SimpleNamespace(sums=newer)}})
        ckpt = Checkpointer(tmp_path, "run", state={"trainer": types.SimpleNamespace(sums=live)})
    else:
        save_damaged(tmp_path, {2: {"trainer": types.SimpleNamespace(), "sums": newer}})
        ckpt = Checkpointer(tmp_path, "run", state={"trainer": types.SimpleNamespace()})
        ckpt.register("sums", live, optional=True)
    assert ckpt.restore().step == 1
    assert not any(one.any() for one in live)


def test_a_damaged_source_raises_and_changes_nothing(tmp_path):
    save(tmp_path, {"model": large()}, 1)
    save_damaged(tmp_path, {2: {"model": large()}})
    model = large()
    before = copy.deepcopy(model)
    with pytest.raises(Damaged):
        restore(tmp_path, {"model": model}, "run@2")
    assert same(model, before)


@pytest.mark.parametrize("options", [{}, {"start_from": "base"}], ids=str)
def test_a_run_with_no_intact_checkpoint_never_starts_over(tmp_path, options):
    save(tmp_path, {"model": large()}, run="base")
    save_damaged(tmp_path, {step: {"model": large()} for step in (1, 2)})
    with pytest.raises(Damaged, match="no intact checkpoint"):
        restore(tmp_path, {"model": large()}, **options)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, OSError])
def test_only_damage_causes_fallback(tmp_path, error):
    for step in (1, 2):
        save(tmp_path, {"log": [step], "it": {}}, step)
    log = []
    with pytest.raises(error):
        restore(tmp_path, {"log": log, "it": failing(error())})
    assert log == [2]
    assert not any(one.damaged for one in Store(tmp_path).checkpoints())


def test_disabled_writes_nothing_and_still_restores(tmp_path):
    save(tmp_path, {"log": [1]}, 4)
    files, log = sorted(tmp_path.rglob("*")), []
    for store in (tmp_path / "new", tmp_path):
        with Checkpointer(store, "run", state={"log": log}, every=1, enabled=False) as ckpt:
            ckpt.restore()
            assert ckpt.tick(ckpt.step + 1) is None
            assert ckpt.save().done()
    assert (log, ckpt.step, steps(tmp_path)) == ([1], 5, [4])
    assert sorted(tmp_path.rglob("*")) == files
