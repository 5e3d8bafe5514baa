import pytest

import tensorkeep


@pytest.fixture
def store(tmp_path):
    return tensorkeep.Store(tmp_path / "store")
