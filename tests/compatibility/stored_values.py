"""The values in the kept stores. They are made without random numbers, whose streams a library may change."""

import collections
import datetime
import hashlib
import pathlib
import zoneinfo

import jax
import numpy as np
import torch


def noise(seed, count, dtype):
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize), dtype).copy()


def weights(seed, count=4096):
    return (noise(seed, count, "<i4") / 2**36).astype(np.float32)


def snapshot(step):
    moved = weights("base") + np.float32(step * 1e-6) * (noise("move", 4096, "u1") < 40)
    return {"w": moved, "half": moved.astype(np.float16), "frozen": weights("frozen", 300)}


def plain():
    shared, time = [1], datetime.datetime(2026, 1, 2, 3, 4, 5, 6)
    ordered = collections.OrderedDict(b=1, a=2)
    ordered._metadata = {"version": 1}
    return [
        *(None, True, -1, 2**70, float("inf"), 1j, "é", "\udc80", b"\0", bytes(70_000), bytearray(b"a")),
        *((1, [2]), {1}, frozenset([2]), {(1, "a"): None}, [shared, shared], ordered, collections.Counter("aab")),
        *(collections.defaultdict(list, a=[1]), collections.deque([1], 3), pathlib.PurePosixPath("a/b")),
        *(time, time.date(), time.time(), time.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))),
        *(time.replace(tzinfo=datetime.UTC), datetime.timedelta(1, 2, 3)),
    ]


def arrays():
    square = np.arange(6).reshape(2, 3)
    return {
        "two chunks": np.arange(300_000, dtype=np.int32) // 1000,
        "huffman": (noise("wide", 5000, "u1") % 40).astype(np.uint16),
        "text": np.array(["ab", "c"]),
        "fortran": np.asfortranarray(square),
        "big-endian": square.astype(">f4"),
        "records": np.zeros(2, [("a", "<i2"), ("b", "<f8", (2,))]),
        "objects": np.array([1, "a"], object),
        "scalar": np.float32(1.5),
        "dtype": np.dtype("<M8[s]"),
    }


def tensors():
    square = torch.arange(6.0).reshape(2, 3)
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64]
    return {
        "dtypes": [square.to(dtype) for dtype in dtypes],
        "tied": [square, square],
        "transposed": square.t(),
        "empty": torch.empty(0, 2),
        "parameter": torch.nn.Parameter(square.clone()),
        "sparse": [square.to_sparse(), square.to_sparse_csr()],
        "quantized": torch.quantize_per_tensor(square, 0.5, 1, torch.qint8),
        "nested": torch.nested.nested_tensor([square[0], square[1, :2]]),
        "jagged": torch.nested.nested_tensor([square[:1], square], layout=torch.jagged),
        "mkldnn": square.to_mkldnn(),
        "meta": square.to("meta"),
        "others": [torch.float16, torch.Size([1]), torch.device("cpu"), torch.per_tensor_affine],
    }


def jax_values():
    return [jax.numpy.arange(3), jax.numpy.asarray(1.0), jax.random.key(1)]


VALUES = {"plain": plain, "arrays": arrays, "tensors": tensors, "jax": jax_values}
