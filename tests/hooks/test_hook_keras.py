from pathlib import Path

import numpy as np
import pytest

import tensorkeep


@pytest.fixture(scope="module")
def keras():
    import keras

    return keras


@pytest.fixture
def net(keras):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(16), keras.layers.Dense(16)])


@pytest.mark.parametrize(
    ("path", "options"), [("a.keras", {}), (Path("a.keras"), {}), ("a.h5", {}), ("a", {"zipped": False})]
)
def test_model(keras, net, run, files_of, path, options):
    net.save(path, **options)
    loaded = keras.models.load_model(path)
    [saved] = run.outputs
    assert (saved.name, saved.framework, files_of(saved)) == (str(path), "keras", files_of(path))
    assert run.inputs == [saved] == [tensorkeep.origin(loaded)]


def test_weights(net, run, files_of):
    net.save_weights("a.weights.h5")
    net.load_weights(filepath="a.weights.h5")
    [saved] = run.outputs
    assert (saved.framework, files_of(saved)) == ("keras", files_of("a.weights.h5"))
    assert run.inputs == [saved] == [tensorkeep.origin(net)]


def test_sharded_weights_are_one_record(net, run, files_of):
    net.save_weights("a.weights.json", max_shard_size=1100 / 2**30)
    written = files_of(".")
    Path("notes.txt").write_text("no part of it")
    net.load_weights("a.weights.json")
    [saved] = run.outputs
    assert len(written) > 2
    assert (saved.name, files_of(saved)) == ("a.weights.json", written)
    assert run.inputs == [saved]


def test_checkpoint_callback(keras, net, run):
    net.compile("sgd", "mse")
    net.fit(
        np.ones((2, 2)),
        np.ones((2, 16)),
        epochs=2,
        verbose=0,
        callbacks=[keras.callbacks.ModelCheckpoint("{epoch}.keras")],
    )
    assert [one.name for one in run.outputs] == ["1.keras", "2.keras"]
