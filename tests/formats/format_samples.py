"""Values to put in tensor files, and a comparison that notices types and bits."""

import collections
import datetime
import pathlib
import warnings
import zoneinfo

import numpy as np
import torch

TORCH_DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn_x2", "bits8", "bits16", "bcomplex32", "float8_e5m3fnu"),
    )
]


_ONLY_IN_TORCH = {torch.complex32, torch.bcomplex32, torch.complex128, torch.bits8, torch.bits16, torch.float8_e5m3fnu}
SAFETENSORS_DTYPES = [dtype for dtype in TORCH_DTYPES if dtype not in _ONLY_IN_TORCH]


def random_bits(dtype, rows=3):
    bits = torch.randint(2 if dtype is torch.bool else 256, (rows, 32), generator=torch.Generator().manual_seed(0))
    return bits.to(torch.uint8).view(dtype)


def views():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    waves = torch.complex(base, -base)
    return {
        "base": base,
        "row": base[1, 2],
        "permuted": base.permute(2, 0, 3, 1),
        "stepped": base[:, ::2, 1:, ::3],
        "expanded": base[0, 0, :, :1].expand(3, 4, 7),
        "windows": base.flatten().unfold(0, 7, 2),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "scalar": base[1, 1, 1, 1],
        "empty": base[:, :0],
        "conjugate": waves.conj(),
        "negative": torch.complex(base, base).conj().imag,
        "parameter": torch.nn.Parameter(base + 1),
        "frozen": torch.nn.Parameter(base + 2, requires_grad=False),
        "leaf": (base + 3).requires_grad_(),
    }


def layouts():
    dense = torch.arange(16.0).reshape(4, 4).tril()
    with warnings.catch_warnings(action="ignore"):
        return {
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "bsc": dense.to_sparse_bsc((2, 2)),
            "qint8": torch.quantize_per_tensor(dense, 0.5, 3, torch.qint8),
            "qint32": torch.quantize_per_tensor(dense, 0.5, 3, torch.qint32).t(),
            "quint4x2": torch.quantize_per_tensor(dense, 1.0, 0, torch.quint4x2),
            "channels": torch.quantize_per_channel(dense, torch.arange(1.0, 5), torch.arange(4), 1, torch.quint8),
            "meta": torch.empty(2, 3, device="meta"),
        }


def safe_values():
    """What `torch.load` accepts by default."""
    return {
        "atoms": [None, True, 0, 255, 256, -1, 2**31, -(2**63), 2**63, -(7**90), 0.1, float("inf"), 1 - 2j],
        "text": ("", "naïve ☃", "\ud800", b"", bytes(range(256)), bytearray(b"\xff\x00"), bytes(70_000)),
        "containers": [{1, 2}, collections.Counter("aab"), {(1, "a"): [], 2: ()}],
        "torch": [torch.bfloat16, torch.qint8, torch.Size([2, 3]), torch.device("cuda", 1), torch.per_tensor_affine],
        "module": torch.nn.BatchNorm1d(2).state_dict(),
    }


def other_values():
    zones = [None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=-5.5)), zoneinfo.ZoneInfo("Europe/Oslo")]
    return {
        "containers": [frozenset([3]), collections.deque([1, 2], 5), collections.defaultdict(int, a=1)],
        "paths": [pathlib.Path("/data/run 1"), pathlib.Path(), pathlib.PureWindowsPath("C:/data/x")],
        "moments": [datetime.datetime(2024, 2, 29, 1, 2, 3, 40, zone) for zone in zones],
        "dates": [datetime.date(2024, 2, 29), datetime.time(23, 59), datetime.timedelta(-1, 2, 3)],
        "scalars": [np.float32(0.1), np.float16(2), np.int8(-3), np.uint64(2**64 - 1), np.True_, np.str_("hi")],
        "dtypes": [np.dtype("int16"), np.dtype("U3")],
    }


def arrays():
    cube = np.arange(24).reshape(2, 3, 4)
    padded = np.dtype([("flag", "u1"), ("pair", ">f8", (2,)), ("it's ☃", [("x", "<i2")])], align=True)
    return {code: cube.astype(code) for code in ("?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16")} | {
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 0, 2),
        "scalar": np.array(1.5),
        "empty": np.zeros((0, 3)),
        "text": np.asfortranarray(cube.astype("U3")),
        "ascii": cube.astype("S2"),
        "dates": cube.astype("M8[5s]"),
        "records": cube.astype(padded),
    }


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        _assert_same_tensor(found, wanted)
    elif isinstance(wanted, np.ndarray):
        assert found.dtype == wanted.dtype
        np.testing.assert_array_equal(found, wanted, strict=True)
    elif isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert getattr(found, "_metadata", None) == getattr(wanted, "_metadata", None)
        assert_same(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    else:
        assert repr(found) == repr(wanted)


def _assert_same_tensor(found, wanted):
    for name in ("dtype", "shape", "layout", "device", "requires_grad"):
        assert getattr(found, name) == getattr(wanted, name)
    if not wanted.is_meta:
        assert _bits(found) == _bits(wanted)


def _bits(tensor):
    if tensor.is_quantized:
        return tensor.dequantize().tolist()
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.contiguous().reshape(-1).view(torch.uint8).tolist() if dense.numel() else []
