"""Saves on storage that fails, and processes that die."""

import signal

import pytest

in_background = pytest.mark.parametrize("way", ["background"])


@pytest.mark.parametrize("room", [0, 2_000_000])
def test_killed_during_a_save(script, room):
    script(
        f"""
        save(1)
        on_stall(lambda: os.kill(os.getpid(), signal.SIGKILL), room={room})
        save(2)
        """,
        status=-signal.SIGKILL,
    )
    script("""
        assert latest_step() == 1 and litter()
        save(2)
        store.gc()
        assert latest_step() == 2 and not litter()
    """)


@pytest.mark.parametrize(
    ("error", "fault"),
    [("ENOSPC", "write_error"), ("EDQUOT", "write_error"), ("EROFS", "create_error"), ("EIO", "sync_error")],
)
def test_disk_full_quota_read_only_directory_or_failed_sync(script, error, fault):
    script(f"""
        save(1)
        inject(room=1_500_000, {fault}=errno.{error})
        with raises(tensorkeep.StorageError) as caught:
            save(2)
        error = caught.value
        assert error.errno == errno.{error} and os.strerror(error.errno) in str(error), error
        assert error.filename.startswith(store.location) and error.filename in str(error), error
        assert latest_step() == 1 and not litter()
        inject({fault}=0)
        save(2)
        assert latest_step() == 2
    """)


def test_the_disk_fills_at_any_point_of_a_save(script):
    script("""
        save(0, 1000)
        for room in range(0, 100_000, 150):
            inject(room=room, write_error=errno.ENOSPC)
            try:
                save(1, 1000)
                break
            except tensorkeep.StorageError as error:
                assert error.errno == errno.ENOSPC and latest_step() == 0 and not litter()
        inject(write_error=0)
        assert room > 1000 and latest_step() == 1
    """)


def test_a_limit_on_file_size(script):
    script("""
        import resource
        save(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with raises(tensorkeep.StorageError) as caught:
            save(2)
        assert caught.value.errno == errno.EFBIG and latest_step() == 1 and not litter()
    """)


@in_background
@pytest.mark.parametrize("call", ["tick(3)", "save(3)", "wait()", "close()"])
def test_a_background_write_fails_and_the_next_call_raises(script, call):
    script(f"""
        save(1)
        ckpt = checkpointer()
        state["w"] = weights(2)
        inject(write_error=errno.EDQUOT)
        pending = ckpt.save(2)
        while not pending.done():
            time.sleep(0.001)
        with raises(tensorkeep.StorageError) as caught:
            ckpt.{call}
        assert caught.value.errno == errno.EDQUOT
        assert [saved.step for saved in store.checkpoints(dropped=True)] == [1] and latest_step() == 1
    """)


@in_background
def test_a_background_write_fails_and_nobody_asks(script):
    done = script("""
        save(1)
        inject(write_error=errno.ENOSPC)
        begin_save(2)
    """)
    assert "a background save failed" in done.stderr
    assert "No space left on device" in done.stderr


@in_background
def test_a_failed_save_counts_for_nothing_in_retention(script):
    script("""
        ckpt = tensorkeep.Checkpointer(store, "run", keep=tensorkeep.Keep(last=2, best=1, by="loss", mode="min"))
        for step, loss in enumerate([2, 5, 1, 4]):
            inject(write_error=errno.ENOSPC if step == 2 else 0)
            try:
                ckpt.save(step, metrics={"loss": loss}).result()
            except tensorkeep.StorageError:
                assert step == 2
        ckpt.close()
        assert [saved.step for saved in store.checkpoints()] == [3, 1, 0] and store.get("run@best").step == 0
    """)


@pytest.mark.parametrize("fault", ["longest_write=4093", "link_error=errno.EPERM"])
def test_short_writes_or_no_hard_links(script, fault):
    script(f"""
        inject({fault})
        save(1), save(2)
        assert latest_step() == 2
    """)


def test_tmpdir_is_irrelevant(script, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    before = temporary.stat().st_mtime_ns
    script("save(1); assert latest_step() == 1", TMPDIR=str(temporary))
    assert temporary.stat().st_mtime_ns == before


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_another_user_serves_the_model(script, tmp_path, umask):
    script(f"os.umask({umask}); save(1)")
    paths = [tmp_path / "store", *(tmp_path / "store").rglob("*")]
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("way", ["background"])
@pytest.mark.parametrize("error", ["ESTALE", "EIO"])
def test_a_mount_that_keeps_failing_is_not_taken_for_damage(script, error):
    script(f"""
        save(1)
        inject(read_error=errno.{error})
        with raises(tensorkeep.StorageError) as failure:
            checkpointer().restore()
        assert failure.value.errno == errno.{error}
    """)
