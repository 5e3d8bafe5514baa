"""joblib, pickle, XGBoost and LightGBM."""

import gzip
import pickle
from pathlib import Path
from pickle import dump

import joblib
import lightgbm
import numpy as np
import pytest
import torch
import xgboost
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import tensorkeep

X, Y = np.arange(80.0).reshape(40, 2), np.arange(40.0)


def linear():
    return LinearRegression().fit(X, Y)


def xgb(trees=1):
    return xgboost.XGBRegressor(n_estimators=trees, n_jobs=1).fit(X, Y)


def lgb(trees=1):
    return lightgbm.LGBMRegressor(n_estimators=trees, n_jobs=1, min_child_samples=2, verbose=-1).fit(X, Y)


def pipeline(last):
    return make_pipeline(StandardScaler(), MinMaxScaler(), last)


@pytest.mark.parametrize(
    ("make", "framework"),
    [
        (linear, "sklearn"),
        (xgb, "xgboost"),
        (lgb, "lightgbm"),
        (lambda: pipeline(linear()), "sklearn"),
        (lambda: pipeline(xgb()), "xgboost"),
        (lambda: GridSearchCV(pipeline(lgb()), {}), "lightgbm"),
        (lambda: {"features": ["a", "b"], "fitted": xgb().get_booster()}, "xgboost"),
        (lambda: torch.nn.Linear(2, 2), "torch"),
    ],
)
@pytest.mark.parametrize("library", [joblib, pickle])
def test_framework_is_that_of_the_object(run, files_of, library, make, framework):
    with open("a.bin", "wb") as file:
        library.dump(make(), file)
    with open("a.bin", "rb") as file:
        loaded = library.load(file)
    [saved] = run.outputs
    assert (saved.name, saved.framework, files_of(saved)) == ("a.bin", framework, files_of("a.bin"))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


@pytest.mark.parametrize(("path", "compress"), [("a.joblib", 0), (Path("a.joblib"), 3), ("a.gz", 0), ("a.xz", 0)])
def test_joblib_to_a_path(run, files_of, path, compress):
    assert joblib.dump(filename=path, value=linear(), compress=compress) == [str(path)]
    loaded = joblib.load(path)
    [saved] = run.outputs
    assert files_of(saved) == files_of(path)
    assert tensorkeep.origin(loaded) == saved


def test_memory_and_parallel_leave_no_records(track):
    run = track(include=["*"])
    cached = joblib.Memory("cache", verbose=0).cache(linear)
    assert cached().coef_.tolist() == cached().coef_.tolist()
    assert list(Path("cache").rglob("output.pkl"))
    parallel = joblib.Parallel(n_jobs=2, max_nbytes=1, backend="multiprocessing")
    assert len(parallel(joblib.delayed(LinearRegression().fit)(X, Y) for _ in range(2))) == 2
    assert run.store.checkpoints() == run.inputs == []


def test_pickled_data_is_not_recorded_whatever_its_name(run):
    with open("model.pkl", "wb") as file:
        pickle.dump({"state_dict": [1, 2]}, file)
    with open("model.pkl", "rb") as file:
        assert pickle.load(file) == {"state_dict": [1, 2]}
    assert run.outputs == run.inputs == []


def test_pickle_into_a_compressed_file(run, files_of):
    with gzip.open("a.pkl.gz", "wb") as file:
        pickle.dump(obj=linear(), file=file)
    assert [files_of(one) for one in run.outputs] == [files_of("a.pkl.gz")]


def test_pickle_dump_imported_before_tracking_began(run):
    with open("a.pkl", "wb") as file:
        dump(linear(), file)
    assert [one.name for one in run.outputs] == ["a.pkl"]


@pytest.mark.parametrize("path", ["a.json", Path("a.ubj"), "~/a.json"])
@pytest.mark.parametrize("is_booster", [False, True])
def test_xgboost(run, files_of, monkeypatch, path, is_booster):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    if is_booster:
        xgb().get_booster().save_model(fname=path)
        loaded = xgboost.Booster(model_file=path)
    else:
        xgb().save_model(path)
        (loaded := xgboost.XGBRegressor()).load_model(path)
    [saved] = run.outputs
    assert (saved.framework, files_of(saved)) == ("xgboost", files_of(Path(path).name))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


@pytest.mark.parametrize("path", ["a.txt", Path("a.txt")])
def test_lightgbm(run, files_of, path):
    booster = lgb().booster_
    assert booster.save_model(path) is booster
    loaded = lightgbm.Booster(model_file=path)
    [saved] = run.outputs
    assert (saved.framework, files_of(saved)) == ("lightgbm", files_of(path))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
    assert type(loaded) is type(booster) is lightgbm.basic.Booster


def test_continued_boosting_has_its_parent(track):
    first = track("first")
    xgb().save_model("a.json")
    lgb().booster_.save_model("a.txt")
    second = track("second")
    xgboost.train({"nthread": 1}, xgboost.DMatrix(X, Y), 1, xgb_model="a.json")
    lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, Y), 1, init_model="a.txt").save_model("b.txt")
    assert second.inputs == first.outputs
    assert set(second.outputs[0].parents) == {one.id for one in first.outputs}


def test_models_in_memory_are_no_inputs(run):
    booster = xgboost.Booster(model_file=xgb(2).get_booster().save_raw())
    assert booster.num_boosted_rounds() == lightgbm.Booster(model_str=lgb(2).booster_.model_to_string()).num_trees()
    assert run.outputs == run.inputs == []


def test_inputs_redirect_boosters(track):
    track("first")
    xgb(2).save_model("a.json")
    lgb(3).booster_.save_model("a.txt")
    track("second", inputs={"b.json": "first/a.json", "b.txt": "first/a.txt"})
    assert xgboost.Booster(model_file="b.json").num_boosted_rounds() == 2
    assert lightgbm.Booster(model_file="b.txt").num_trees() == 3
