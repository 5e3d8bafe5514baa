import csv
import io
import json
import math
import shutil
from pathlib import Path

import pytest
from curve_support import command, flip, line, loop, points, train, warnings_in

from tensorkeep.errors import Invalid

# Written by `write_events.py`.
EVENTS = Path(__file__).with_name("events")


def test_history_prints_csv_that_holds_any_name_and_value(store):
    values = {'a,"b"': 0.1 + 0.2, "=1+1": math.inf, "nan": math.nan, "tiny": -5e-324}
    with loop(store, "my, run") as ckpt:
        ckpt.log(values, 3)
    rows = list(csv.DictReader(io.StringIO(command(store, "history", "my, run").stdout)))
    assert [row["name"] for row in rows] == ["'=1+1", 'a,"b"', "nan", "tiny"] and rows[0]["run"] == "my, run"
    found = store.history("my, run")
    assert repr([float(row["value"]) for row in rows]) == repr(found["value"])
    assert [float(row["time"]) for row in rows] == found["time"]
    columns = json.loads(command(store, "history", "my, run", "--json").stdout)
    assert columns == found | {"value": ["Infinity", 0.1 + 0.2, "NaN", -5e-324]}


def test_history_takes_names_and_abandoned_points(store):
    train(store, 12)
    train(store, 11)
    assert len(command(store, "history", "run", "--name", "loss", "--abandoned").stdout.splitlines()) == 1 + 13
    assert 'did you mean "run"' in command(store, "history", "rnu", status=1).stderr


def test_ls_filters_and_sorts_by_metric_and_config(store):
    runs = {
        "sweep-10": (1e-4, "adam", [3, 1]),
        "sweep-2": ("5e-4", "sgd", [0.5, 2]),
        "sweep-3": (0.1, "adam", [math.nan]),
    }
    for name, (lr, kind, losses) in runs.items():
        with loop(store, name, config={"lr": lr, "optimizer": {"kind": kind, "fused": kind == "adam"}}) as ckpt:
            for loss in losses:
                ckpt.log({"loss": loss})

    def listed(*words):
        return [int(run["name"][6:]) for run in json.loads(command(store, "ls", "--json", *words).stdout)]

    assert listed() == [2, 3, 10]
    assert listed("--where", "lr < 1e-3") == [2, 10]
    assert listed("--where", "optimizer.kind=adam", "--where", "loss<=1") == [10]
    assert listed("--where", "optimizer.fused!=True") == listed("--where", "config.lr=0.0005") == [2]
    assert listed("--sort", "loss") == [10, 2, 3]
    assert listed("--sort", "loss", "--descending") == listed("--sort", "min:loss") == [2, 10, 3]
    shown = command(store, "ls", "--sort", "loss", "--column", "optimizer.kind").stdout.splitlines()
    assert shown[0].split()[-2:] == ["optimizer.kind", "loss"] and shown[1].split()[-2:] == ["adam", "1"]
    assert "loss=2.0" in command(store, "ls").stdout
    assert 'did you mean "loss"' in command(store, "ls", "--where", "lsos<1").stderr
    for wrong in ("lr<", "<1", "lr<small", "lr=>1", "1e-4<lr<1e-3"):
        assert "not a condition" in command(store, "ls", "--where", wrong, status=2).stderr


def test_event_files_of_a_resumed_training_make_one_line(store):
    assert store.import_path(EVENTS / "resumed", "run") == []
    assert points(store) == line((20, 0), (25, 0.5)) and len(points(store, abandoned=True)) == 35
    assert repr(points(store, "double")) == repr([(1, 0.1), (2, math.nan), (3, -math.inf)])
    assert set(store.history("run")["name"]) == {"loss", "double", "tensor"} and store.history("run")["time"][0] == 1001
    assert "Imported 0 points" in command(store, "import", EVENTS / "resumed", "--run", "run").stdout
    store.remove_run("run")
    store.import_path(EVENTS / "resumed", "run")
    store.gc()
    assert len(points(store, abandoned=True)) == 35 and store.verify().ok


def test_one_tag_in_two_directories_makes_two_curves(store):
    store.import_path(EVENTS / "split", "run")
    assert points(store, "train/loss") == line((3, 0)) and points(store, "validation/loss") == line((3, 0.5))


def test_training_goes_on_from_an_imported_checkpoint_and_its_logs(store, tmp_path):
    import torch

    shutil.copytree(EVENTS / "resumed", tmp_path / "out/logs")
    torch.save({"seen": []}, tmp_path / "out/step-20.pt")
    assert [one.step for one in store.import_path(tmp_path / "out", "run")] == [20]
    train(store, 22, mark=0.25)
    assert points(store) == line((20, 0), (22, 0.25))


def test_a_checkpoint_of_any_suffix_is_imported_beside_event_files(store, tmp_path):
    shutil.copytree(EVENTS / "resumed", tmp_path / "out/logs")
    (tmp_path / "out/agent.eqx").write_bytes(b"weights")
    assert len(store.import_path(tmp_path / "out", "run")) == 1 and points(store)


def test_an_event_file_may_grow_or_be_damaged(store, tmp_path, caplog):
    [original] = (EVENTS / "resumed/second").iterdir()
    data, copy = original.read_bytes(), tmp_path / original.name
    copy.write_bytes(data[:-10])
    store.import_path(copy, "run")
    assert len(points(store)) == 4 and not warnings_in(caplog)
    copy.write_bytes(data)
    assert "Imported 1 point into" in command(store, "import", copy, "--run", "run").stdout and len(points(store)) == 5
    flip(copy, -10)
    store.import_path(copy, "damaged")
    assert len(points(store, run="damaged")) == 4 and "is damaged" in warnings_in(caplog)[0]
    copy.write_bytes(b"no events")
    with pytest.raises(Invalid, match="no scalars"):
        store.import_path(copy, "empty")
    assert "empty" not in [run.name for run in store.runs()]
