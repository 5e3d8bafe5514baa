import os
import shutil

import joblib
import pytest
import torch
from tracked_models import names, value_of, values, weights

import tensorkeep
from tensorkeep import Keep


def test_settings_are_on_each_record(track, store):
    with track(config={"lr": 0.1}, labels={"cat": 0}, tags=["x"]) as run:
        torch.save(weights(1), "a.pt")
    torch.save(weights(1), "late.pt")
    [saved] = run.outputs
    assert (saved.kind, saved.config, saved.labels, saved.tags) == ("files", {"lr": 0.1}, {"cat": 0}, ["x"])
    assert store.run("run").status == "finished"


def test_exception_fails_the_run(track, store):
    with pytest.raises(ZeroDivisionError), track():
        raise ZeroDivisionError
    assert store.run("run").status == "failed"


def test_second_track_closes_the_first(track, store):
    first, second = track("first"), track("second")
    torch.save(weights(1), "a.pt")
    assert (first.outputs, names(second.outputs), store.run("first").status) == ([], ["a.pt"], "finished")


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({}, ["a.pt", "b.pt", "model.joblib"]),
        ({"exclude": "scratch/*"}, ["a.pt", "model.joblib"]),
        ({"include": ["*.pt"]}, ["a.pt", "b.pt", "data.pt"]),
        ({"include": ["*.pt"], "exclude": ["a.pt"]}, ["b.pt", "data.pt"]),
        ({"frameworks": ["PyTorch"]}, ["a.pt", "b.pt"]),
    ],
)
def test_filters(track, options, recorded):
    os.mkdir("scratch")
    run = track(**options)
    for value, path in enumerate(["a.pt", "scratch/b.pt"]):
        torch.save(weights(value), path)
    torch.save(torch.zeros(2), "data.pt")
    joblib.dump([1], "model.joblib")
    for path in ["a.pt", "scratch/b.pt", "data.pt"]:
        torch.load(path)
    joblib.load("model.joblib")
    assert names(run.outputs) == names(run.inputs) == recorded


def test_include_goes_by_the_final_name(track):
    run = track(include="*.pt")
    torch.save(torch.zeros(2), "part.tmp")
    os.replace("part.tmp", "a.pt")
    assert names(run.outputs) == ["a.pt"]


@pytest.mark.parametrize(
    "options",
    [{"run": "a/b"}, {"keep": 3}, {"frameworks": ["torhc"]}, {"on_save": 1}, {"inputs": ["a.pt"]}, {"include": [1]}],
)
def test_bad_arguments_leave_nothing_behind(store, options):
    with pytest.raises(ValueError, match="hint: "):
        tensorkeep.track(store=store, **options)
    assert not os.path.exists(store.location)
    assert "TENSORKEEP_TRACK" not in os.environ


def test_callbacks_edit_and_skip(track):
    def on_save(event):
        assert (os.path.dirname(event.path), event.framework) == (os.getcwd(), "torch")
        if event.name == "skip.pt":
            return False
        event.name, event.step, event.metrics["loss"] = "best", 3, 0.5
        event.tags.append("good")

    run = track(on_save=on_save, on_load=lambda event: event.name != "skip.pt")
    for value, path in enumerate(["a.pt", "skip.pt"]):
        torch.save(weights(value), path)
        torch.load(path)
    [saved] = run.outputs
    assert (saved.name, saved.step, saved.metrics, saved.tags) == ("best", 3, {"loss": 0.5}, ["good"])
    assert run.inputs == [saved]


def test_callback_that_raises_only_warns(track, caplog):
    track(on_save=lambda _: 1 / 0)
    torch.save(weights(1), "a.pt")
    assert value_of(torch.load("a.pt")) == 1
    assert "division by zero" in caplog.text


def test_inputs_replace_a_path_for_every_loader(track, store, tmp_path):
    torch.save(weights(1), "pretrained.pt")
    prod = store.register(store.save(weights(2), "base"), "chat").checkpoint
    run = track(inputs={"pretrained.pt": "chat:1"})
    loaded = torch.load("./pretrained.pt")
    assert (value_of(loaded), tensorkeep.origin(loaded)) == (2, prod)
    torch.save(loaded, "tuned.pt")
    assert (run.inputs, run.outputs[0].parents) == ([prod], [prod.id])
    for one in (store, tensorkeep.Store(tmp_path / "other")):
        assert value_of(one.load("pretrained.pt")) == 2
    model = torch.nn.ModuleDict({"layer": torch.nn.LayerNorm(4, bias=False)})
    with tensorkeep.Checkpointer(store, "loop", state={"model": model}) as ckpt:
        ckpt.restore(start_from="pretrained.pt")
    assert value_of(model.state_dict()) == 2
    run.close()
    assert value_of(torch.load("pretrained.pt")) == 1


def test_input_that_cannot_be_loaded_stops_the_script(track, store):
    store.remove(gone := store.save(weights(1), "base"))
    for ref in ("chat:prod", gone):
        with pytest.raises(tensorkeep.NotFound):
            track(inputs={"a.pt": ref})


def test_unused_input_warns(track, store, caplog):
    track(inputs={"misspelt.pt": store.save(weights(1), "base")}).close()
    assert "never loaded" in caplog.text


def test_without_copies(track, store):
    run = track(copy=False)
    for value in (1, 2):
        torch.save(weights(value), "a.pt")
    first, second = run.outputs
    assert (second.held, second.added, second.size) == (False, 0, os.path.getsize("a.pt"))
    assert store.run("run").outputs == [first, second]
    assert store.get("run/a") == store.get("run") == store.checkpoints()[0] == second
    assert tensorkeep.origin(torch.load("a.pt")) == second
    assert store.run("run").outputs == [first, second]
    with pytest.raises(tensorkeep.NotFound, match="not copied"):
        store.load(second)


def test_store_holds_what_the_script_holds(run, store):
    os.mkdir("old")
    for value, path in enumerate(["a.pt", "a.pt", "a.pt", "b.pt", "old/c.pt", "d.pt", "pinned.pt"]):
        torch.save(weights(value), path)
    store.pin(run.outputs[-1])
    os.remove("b.pt")
    os.remove("pinned.pt")
    shutil.rmtree("old")
    assert values(store, run.outputs) == [None, 1, 2, None, None, 5, 6]


def test_later_start_follows_earlier_files(track, store):
    with track():
        torch.save(weights(1), "a.pt")
    with track():
        os.remove("a.pt")
    assert store.checkpoints() == []


def test_keep_applies_to_each_path(track, store):
    losses = iter([5, 1, 4, 3, 2, 9])
    run = track(
        keep=Keep(last=1, best=1, by="loss", mode="min"), on_save=lambda event: event.metrics.update(loss=next(losses))
    )
    for value, path in enumerate(["a.pt"] * 4 + ["b.pt"] * 2):
        torch.save(weights(value), path)
    os.remove("a.pt")
    assert values(store, run.outputs) == [None, 1, None, 3, 4, 5]


def test_name_without_its_suffix(run, store):
    torch.save(weights(1), "final.pt")
    run.wait()
    assert store.get("run/final") == store.get("run/final.pt")
    exact = store.save(weights(2), "run", name="final")
    torch.save(weights(3), "final.pt")
    run.wait()
    assert store.get("run/final") == exact


@pytest.mark.parametrize("path", ["checkpoint.pth.tar", "weights", "net.npz"])
def test_state_stands_in_for_a_torch_file_of_any_name(track, store, path):
    track(inputs={path: store.save({"layer.weight": torch.ones(2)}, "base")})
    assert torch.load(path)["layer.weight"].tolist() == [1, 1]


def test_saving_over_an_input_warns_once(track, store, caplog):
    track(inputs={"a.pt": store.save(weights(1), "base")})
    for value in (2, 3):
        torch.save(weights(value), "a.pt")
    assert caplog.text.count("still read") == 1


def test_leaving_keep_out_costs_no_best(track, store, caplog):
    losses = iter([5, 1, 4, 3, 2, 9, 8])

    def score(event):
        event.metrics.update(loss=next(losses))

    for keep, saves in (Keep(best=1, by="loss", mode="min"), range(3)), (None, range(3, 5)), (None, range(5, 7)):
        with track(keep=keep, on_save=score):
            for value in saves:
                torch.save(weights(value), "a.pt")
    assert values(store, store.checkpoints("run")) == [6, 5, 1]
    assert value_of(store.load("run@best")) == 1
    assert not caplog.text


def test_reopening_a_run_that_kept_more_warns_at_once(track, store, caplog):
    with track(keep="all"):
        for value in range(4):
            torch.save(weights(value), "a.pt")
    track(keep="all").close()
    assert not caplog.text
    track().close()
    assert "drops 2 checkpoints" in caplog.text
    assert len(store.checkpoints("run")) == 4


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(1)", 1),
        ("def main():\n    try: exit_now('no data')\n    finally: print()\nmain()", 1),
        ("sys.exit(0)", 0),
        ("try: sys.exit(1)\nexcept SystemExit: pass", 0),
        ("try: sys.exit(1)\nfinally: sys.exit()", 0),
    ],
)
def test_an_exit_with_a_failure_fails_the_run(store, python, ending, status):
    start = "import sys, tensorkeep\nfrom sys import exit as exit_now\ntensorkeep.track('run', store='store')"
    python(start, ending, status=status)
    assert store.run("run").status == ("failed" if status else "finished")
