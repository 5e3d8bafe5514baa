"""NumPy's and JAX's arrays come back with their dtype and bits."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from tensorkeep import Checkpointer, Unsupported
from tensorkeep.state import numpy_dtypes
from tensorkeep.state.arrays import BLOCK_SIZE

ML_DTYPES = [kind for kind in vars(ml_dtypes).values() if isinstance(kind, type) and issubclass(kind, np.generic)]
BUILT_IN = [*"?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"], ">f4", ">i8", ">c16"]
DATES_AND_TEXT = ["M8[ns]", "M8[D]", ">m8[15s]", "S5", "U3", ">U3", "V7"]
RECORDS = [
    [("a", "i1"), ("b", ">f8", (2, 3)), ("c", [("d", "S2")])],
    [("weight", ml_dtypes.bfloat16), ("scale", ml_dtypes.float8_e5m2)],
    [(("a title", "a"), "i2")],
    np.dtype([("a", "i1"), ("b", "i4")], align=True),
    {"names": ["b", "a"], "formats": ["i4", "i1"], "offsets": [1, 0]},
]
DTYPES = [np.dtype(dtype) for dtype in [*BUILT_IN, *ML_DTYPES, *DATES_AND_TEXT, *RECORDS]]


def noise(dtype, *shape):
    if dtype.kind == "U":
        return np.resize(np.array(["", "é", "猫\0x", "abc", "z"], dtype), shape).astype(dtype)
    data = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=np.prod(shape) * dtype.itemsize)
    return data.astype(np.uint8).view(dtype).reshape(shape)


def assert_same(loaded, saved):
    assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)
    # The padding between fields is no part of the value.
    for name in saved.dtype.names or ():
        assert_same(loaded[name], saved[name])
    assert saved.dtype.names or loaded.tobytes() == saved.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_layout(reload, dtype):
    x = noise(dtype, 6, 4, 5)
    saved = [x, x[1], x.T, x[::-1, :, ::-2], x[:0], x[1, 2, 3, ...], np.broadcast_to(x[0, 0], (3, 5)), x.swapaxes(0, 1)]
    for loaded, array in zip(reload(saved), saved, strict=True):
        assert_same(loaded, array)
        assert (type(loaded), loaded.flags.writeable, np.isfortran(loaded)) == (np.ndarray, True, np.isfortran(array))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_its_scalars_as_values(reload, dtype):
    scalar = noise(dtype, 3)[2]
    loaded_dtype, loaded = reload([dtype, scalar])
    assert (loaded_dtype, loaded_dtype.isalignedstruct) == (dtype, dtype.isalignedstruct)
    assert isinstance(loaded, np.generic)
    assert loaded.dtype == scalar.dtype
    # An x86 long double has padding too.
    assert repr(loaded) == repr(scalar) if dtype.char in "gG" or dtype.names else loaded.tobytes() == scalar.tobytes()


@pytest.mark.skipif(np.dtype("g").itemsize == 8, reason="a long double is a float64 here")
@pytest.mark.parametrize("value", [np.ones(2, "g"), np.clongdouble(1), np.ones(1, [("a", ">g", (2,))])], ids=repr)
def test_long_doubles_of_another_processor_are_refused(store, monkeypatch, value):
    """`make packages` tries this between x86-64 and ARM."""
    with Checkpointer(store, "run", state={"held": {"x": value, "y": np.ones(2)}}) as ckpt:
        ckpt.save(1)
    monkeypatch.setattr("tensorkeep.state.numpy_dtypes._LONG_DOUBLE", 105)
    with pytest.raises(Unsupported, match="held/x holds long doubles"):
        store.load("run")
    assert store.load("run", keys=["held/y"])["held"]["y"].tolist() == [1, 1]
    live = {"x": np.zeros_like(value), "y": np.zeros(2)}
    with Checkpointer(store, "run", state={"held": live}) as ckpt, pytest.raises(Unsupported, match="long doubles"):
        ckpt.restore()
    assert not any(live["x"].tobytes()[:10])


def test_a_float8_with_the_letter_of_a_long_double_is_none():
    assert numpy_dtypes.long_double_in(np.dtype(ml_dtypes.float8_e4m3fnuz)) is None


@pytest.mark.skipif(np.dtype("g").itemsize == 8, reason="a long double is a float64 here")
def test_long_doubles_of_unknown_origin_get_a_warning_away_from_x86(store, monkeypatch, tmp_path, caplog):
    np.save(tmp_path / "x.npy", np.ones(2, "g"))
    monkeypatch.setattr("tensorkeep.state.numpy_dtypes._LONG_DOUBLE", 112)
    assert store.load(tmp_path / "x.npy").tolist() == [1, 1]
    assert "from an unknown processor" in caplog.text


def test_odd_scalars_and_dtypes(reload):
    saved = [np.str_(""), np.str_("a\0"), np.bytes_(b""), np.bytes_(b"a\0"), np.void(b""), np.uint64(2**64 - 1)]
    saved += [np.dtype(("f4", (2,))), np.dtype(object), np.dtype("U"), np.dtype([])]
    loaded = reload(saved)
    assert (loaded, list(map(type, loaded))) == (saved, list(map(type, saved)))


def test_arrays_of_objects_and_of_strings(reload):
    objects = np.empty((2, 2), object)
    objects[0, 0], objects[0, 1], objects[1, 0] = [1, 2], np.arange(3), "text"
    saved = [objects.T, np.array([["a", "猫" * 50]], "T"), np.empty((0, 3), object), np.array(None)]
    assert repr(reload(saved)) == repr(saved)


@pytest.mark.parametrize("array", [np.arange(3), np.empty(0), np.array([1, "a"], object)], ids=repr)
def test_ties(reload, array):
    first, second, copy = reload([array, array, array.copy()])
    assert first is second is not copy


def test_a_strided_array_larger_than_a_block(reload):
    array = np.arange(2 * (BLOCK_SIZE // 8 + 3)).reshape(-1, 2).T
    assert_same(reload(array), array)


def test_a_memory_map_comes_back_as_an_array(reload, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5))
    assert repr(reload(np.load(tmp_path / "x.npy", mmap_mode="r"))) == repr(np.arange(5))


@pytest.mark.parametrize(
    "array",
    [
        np.ma.array([1, 2], mask=[0, 1]),
        np.zeros(2, [("a", object)]),
        np.zeros(2, np.dtype(ml_dtypes.bfloat16).newbyteorder()),
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
    ],
    ids=["masked", "objects in records", "swapped bfloat16", "strings with gaps"],
)
def test_what_would_come_back_changed_is_refused(store, array):
    with pytest.raises(Unsupported, match="cannot save x: "):
        store.save({"x": array}, "run")


def jax_dtypes():
    dtypes = {kind.dtype for kind in vars(jnp).values() if isinstance(kind, type(jnp.float32))}
    return sorted(dtypes, key=str)


@pytest.mark.parametrize("dtype", jax_dtypes(), ids=str)
def test_every_jax_dtype_even_without_x64(store, dtype):
    try:
        with jax.enable_x64():
            array = jax.device_put(np.arange(6).reshape(2, 3).astype(dtype))
    except (TypeError, jax.errors.JaxRuntimeError):
        pytest.skip("JAX cannot hold this dtype on the CPU")
    saved = store.save([array, array], "run")
    first, second = store.load(saved)
    assert isinstance(first, jax.Array)
    assert (first is second, saved.framework) == (True, "jax")
    assert_same(np.asarray(first), np.asarray(array))


def test_empty_scalar_and_weak_jax_arrays(reload):
    saved = [jnp.zeros((0, 2)), jnp.float32(2), jnp.asarray(1.5), jnp.asarray(3), jnp.asarray(1j), jnp.full(3, 0.1)]
    with jax.enable_x64():
        saved.append(jnp.asarray(0.1))
    loaded = reload([*saved, jnp.asarray(-0.0)])
    assert np.signbit(loaded.pop())
    assert repr(loaded) == repr(saved)
    assert (loaded[2] * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_jax_key_goes_on_with_the_same_numbers(reload, impl):
    key = jax.random.key(7, impl=impl)
    assert jax.random.bits(reload(key), (4,)).tolist() == jax.random.bits(key, (4,)).tolist()


def test_a_deleted_jax_array_is_refused(store):
    array = jnp.ones(3)
    array.delete()
    with pytest.raises(Unsupported, match="donated"):
        store.save(array, "run")
