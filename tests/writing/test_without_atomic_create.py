"""File systems that can neither link nor refuse to replace, as mounted buckets."""

import pytest

WARNING = "cannot create a file atomically"
one_way = pytest.mark.parametrize("way", ["store"])


@pytest.mark.parametrize("error", ["EOPNOTSUPP", "EIO"])
def test_one_writer_works_and_is_warned_once(script, error):
    done = script(f"""
        lose_atomic_create(errno.{error})
        save(1), save(2)
        tensorkeep.Store("store").save(1, "other")
        store.gc()
        assert latest_step() == 2 and not litter()
    """)
    assert done.stderr.count(WARNING) == 1 and "second writer" not in done.stderr


@one_way
def test_a_rename_that_refuses_to_replace_needs_no_warning(script):
    assert not script("inject(link_error=errno.EIO); save(1); assert latest_step() == 1").stderr


@one_way
def test_writers_that_see_the_same_listings_lose_nothing(script):
    done = script("""
        from concurrent.futures import ThreadPoolExecutor
        lose_atomic_create(errno.EPERM)
        inject(rename_delay=5000)
        together = threading.Barrier(4)

        def write(number):
            together.wait()
            return tensorkeep.Store("store").save(number, f"run{number % 4}").id

        with ThreadPoolExecutor(4) as pool:
            acknowledged = set(pool.map(write, range(24)))
        assert acknowledged == {saved.id for saved in store.checkpoints()} and store.verify().ok
    """)
    assert done.stderr.count("a second writer") == 1


@one_way
def test_a_writer_killed_on_another_machine_does_not_block_the_next(script):
    script("""
        lose_atomic_create(errno.EPERM)
        save(1)
        Path("store/log/000000000/000000000001.0000000000000000-1-1.tmp").touch()
        save(2)
        assert latest_step() == 2 and not litter()
    """)


@one_way
def test_without_a_rename_the_error_points_to_s3(script):
    script("""
        lose_atomic_create(errno.EPERM)
        inject(rename_error=errno.ENOSYS)
        with raises(tensorkeep.StorageError) as caught:
            save(1)
        assert "s3://" in str(caught.value) and not litter()
    """)
