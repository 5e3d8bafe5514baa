"""Each `format-N.zip` is a store as a release wrote it, and must open, whole, for good."""

import fractions
import json
import zipfile
from pathlib import Path

import msgpack
import numpy as np
import pytest
import stored_values as values
import torch
import write_store
import zstandard

from tensorkeep import Checkpointer, Store

pytestmark = pytest.mark.filterwarnings("ignore")

ARCHIVES = sorted(Path(__file__).parent.glob("format-*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def kept(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return Store(tmp_path / "store"), json.loads((tmp_path / "expected.json").read_text())


def within(found, expected):
    """A later version may add fields."""
    if isinstance(expected, dict):
        return {key: within(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [within(*pair) for pair in zip(found, expected, strict=True)]
    return found


def spelled(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.strides, value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, torch.Tensor) and value.is_nested:
        return value.layout, repr(value.unbind())
    return {key: spelled(one) for key, one in value.items()} if type(value) is dict else repr(value)


def assert_whole(store):
    for name, make in values.VALUES.items():
        assert spelled(store.load(f"values/{name}")) == spelled(make())
    assert store.load("values/pickle", allow_pickle=True) == fractions.Fraction(1, 3)
    for step in range(4):
        assert spelled(store.load(f"history@{step}")) == spelled(values.snapshot(step))
    ranks = store.load("ranks")
    assert torch.equal(ranks["w"], torch.arange(15.0).view(3, 5)) and ranks["own"] == [[0], [1]]
    assert store.load("copied")["w"].tolist() == [0, 1, 2]
    assert np.array_equal(store.load("damaged"), values.weights("damaged"))
    assert store.verify().ok


@pytest.mark.parametrize("has_summaries", [True, False])
def test_records_and_values_are_as_they_were(kept, tmp_path, has_summaries):
    store, expected = kept
    for summary in [] if has_summaries else tmp_path.glob("store/summaries/*"):
        summary.unlink()
    assert within(write_store.listings(store.location), expected["listings"]) == expected["listings"]
    assert_whole(store)
    assert store.history("loop")["value"] == [1, 0, 1, 2, 3]
    assert "histories" not in expected or write_store.histories(store) == expected["histories"]
    assert store.export("tracked", tmp_path / "out.pt").read_bytes() == (tmp_path / "copy-True.pt").read_bytes()
    for file in store.export("files", tmp_path / "out").iterdir():
        assert file.read_bytes() == (tmp_path / "model" / file.name).read_bytes()


def test_training_and_upkeep_go_on(kept):
    (store, expected), state = kept, write_store.loop()
    with Checkpointer(store, "loop", state=state, keep="all") as ckpt:
        assert ckpt.restore().step == 5 and state["progress"].phase is write_store.Phase.MAIN
        found = {"weight": state["model"].weight.tolist(), "batch": next(state["data"]).tolist()}
        assert found | {"draw": torch.rand(1).item()} == expected["resumed"]
        ckpt.tick(6)
    store.compact()
    store.gc()
    assert_whole(store)


def test_the_newest_has_every_kind_of_change_codec_and_summary():
    def body(sealed):
        return msgpack.unpackb(
            zstandard.decompress(sealed[13:-8]) if sealed[12] else sealed[13:-8], strict_map_key=False
        )

    with zipfile.ZipFile(ARCHIVES[-1]) as archive:
        objects = [(name.split("/")[1], archive.read(name)) for name in archive.namelist() if name.startswith("store/")]
    changes = {
        kind
        for place, data in objects
        if place == "log" and data
        for change in body(data)["changes"]
        for kind in change
    }
    table = (
        (Path(__file__).parents[2] / "docs/internals/format.md").read_text().partition("| Kind | Holds | Effect |")[2]
    )
    assert changes == {line.split("`")[1] for line in table.partition("\n\n")[0].splitlines()[2:]}
    indexes = [
        data[-4 - int.from_bytes(data[-4:], "little") : -4] for place, data in objects if place == "packs" and data
    ]
    assert {row["codec"] for index in indexes for row in body(index)["chunks"]} == {0, 1, 2, 3}
    assert b"TKEEPHIS" in {data[4:12] for place, data in objects if place == "history"}
    assert {b"TKEEPCAT", b"TKEEPRUN", b"TKEEPCHK"} <= {data[:8] for place, data in objects if place == "summaries"}
