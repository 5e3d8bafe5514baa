"""The DCP directories of Accelerate and Lightning, and those of four ranks."""

from pathlib import Path

import pytest


@pytest.mark.ecosystem
@pytest.mark.timeout(600)
def test_they_restore_and_import(tmp_path, store, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "ranks")
    from dcp_directory_ranks import launch

    launch("trainers", 2, tmp_path)
    launch("four", 4, tmp_path)
    [imported] = store.import_path(tmp_path / "lightning/checkpoints", "lightning")
    assert imported.step == 3 and {"state_dict", "optimizer_0", "loops"} < store.load(imported).keys()
