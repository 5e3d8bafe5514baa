"""Who may use what a user with umask 077 writes."""

import os

import pytest

import tensorkeep


def written_privately(root):
    before = os.umask(0o077)
    try:
        store = tensorkeep.Store(root)
        for step in range(101):
            store.save(bytes(100_000), "run", step=step)
    finally:
        os.umask(before)
    assert list(root.glob("summaries/catalog-*"))
    return list(root.rglob("*"))


@pytest.mark.parametrize(
    ("root", "directories", "files"),
    [
        (0o2775, 0o2770, 0o660),
        (0o3770, 0o2770, 0o660),
        (0o2750, 0o2750, 0o640),
        (0o770, 0o770, 0o660),
        (0o777, 0o777, 0o666),
        (0o700, 0o700, 0o600),
        (0o755, 0o700, 0o600),
        (0o1777, 0o700, 0o600),
    ],
    ids=oct,
)
def test_the_stores_directory_decides(tmp_path, root, directories, files):
    tmp_path.chmod(root)
    modes = {(path.is_dir(), path.stat().st_mode & 0o7777) for path in written_privately(tmp_path)}
    assert modes == {(True, directories), (False, files)}


def test_a_new_store_inside_a_groups_directory_stays_private(tmp_path):
    tmp_path.chmod(0o2775)
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "mine", *written_privately(tmp_path / "mine")])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
def test_files_get_the_stores_group_without_setgid(tmp_path):
    os.chown(tmp_path, -1, 4000)
    tmp_path.chmod(0o770)
    assert {path.stat().st_gid for path in written_privately(tmp_path)} == {4000}
