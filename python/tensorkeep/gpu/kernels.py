"""Triton kernels that hash and copy many ranges of memory in one launch, with one program for each chunk.

Their tables and results lie in pinned host memory, so that they work on a device that is full.
"""

# Triton compiles these functions from their text, and would read annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# mypy: disable-error-code="assignment"

from collections.abc import Callable, Sequence

import torch
import triton  # type: ignore[import-untyped]
import triton.language as tl  # type: ignore[import-untyped]

from .._engine import CHUNK_SIZE
from .device import HASH_SIZE

_LEAVES = tl.constexpr(CHUNK_SIZE // 1024)
"""BLAKE3 hashes each KiB by itself, in 16 blocks of 64 bytes, and then joins the results in a binary tree."""
_LEVELS = tl.constexpr((CHUNK_SIZE // 1024).bit_length() - 1)
_START, _END, _PARENT, _ROOT = (tl.constexpr(flag) for flag in (1, 2, 4, 8))

_COPY_WIDTH = tl.constexpr(1024)

_OPTIONS = {"enable_fp_fusion": False}
"""There are no floats here, but Triton warns unless it is told."""


def hash_ranges(ranges: Sequence[tuple[int, int]], pinned: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Launches BLAKE3 of each chunk of each address and size. The result also keeps the kernel's table alive."""
    rows = _chunks(ranges)
    memory = pinned(rows.nbytes + len(rows) * HASH_SIZE)
    table, hashes = memory[: rows.nbytes].view(torch.int64).copy_(rows.view(-1)), memory[rows.nbytes :]
    _hash[(len(rows),)](table, hashes.view(torch.int32), num_warps=16, **_OPTIONS)
    return hashes


def copy_ranges(copies: Sequence[tuple[int, int, int]], pinned: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Launches a copy for each target, source and size. Returns the kernel's table."""
    rows = _chunks(copies)
    table = pinned(rows.nbytes).view(torch.int64).copy_(rows.view(-1))
    _copy[(len(rows),)](table, num_warps=8, **_OPTIONS)
    return table


def _chunks(ranges: Sequence[tuple[int, ...]]) -> torch.Tensor:
    """Cuts rows of addresses and a size into rows of at most one chunk."""
    whole = torch.tensor(ranges, dtype=torch.int64, device="cpu")
    counts = (whole[:, -1] + CHUNK_SIZE - 1) // CHUNK_SIZE
    rows = whole.repeat_interleave(counts, dim=0)
    skip = (torch.arange(len(rows), device="cpu") - (counts.cumsum(0) - counts).repeat_interleave(counts)) * CHUNK_SIZE
    rows[:, :-1] += skip[:, None]
    rows[:, -1] = (rows[:, -1] - skip).clamp(max=CHUNK_SIZE)
    return rows


@triton.jit
def _copy(table):
    row = table + 3 * tl.program_id(0)
    target, source, size = tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.int32)
    if (target | source | size) % 16 == 0:
        _copy_bytes(target, source, size, 16)
    else:
        _copy_bytes(target, source, size, 1)


@triton.jit
def _copy_bytes(target, source, size, alignment: tl.constexpr):
    start = 0
    while start < size:
        at = start + tl.arange(0, _COPY_WIDTH * alignment)
        is_within = tl.max_constancy(at < size, alignment)
        values = tl.load(tl.multiple_of(source.to(tl.pointer_type(tl.uint8)) + at, alignment), is_within)
        tl.store(tl.multiple_of(target.to(tl.pointer_type(tl.uint8)) + at, alignment), values, is_within)
        start += _COPY_WIDTH * alignment


@triton.jit
def _hash(table, hashes):
    row = table + 2 * tl.program_id(0)
    address, size = tl.load(row), tl.load(row + 1).to(tl.int32)
    count = (size + 1023) // 1024
    values = _hash_leaves(address, size, tl.where(count == 1, _ROOT, 0))
    for _ in tl.static_range(_LEVELS):
        values = _join_pairs(values, count)
        count = (count + 1) // 2
    for word in tl.static_range(8):
        tl.store(hashes + 8 * tl.program_id(0) + word + tl.arange(0, 1), values[word].to(tl.int32, bitcast=True))


@triton.jit
def _hash_leaves(address, size, root):
    leaf = tl.arange(0, _LEAVES)
    values = _initial(leaf)
    block = 0
    while block < tl.minimum(size, 1024):
        at = leaf * 1024 + block
        left = size - at
        flags = tl.where(block == 0, _START, 0) | tl.where((left <= 64) | (block == 960), _END | root, 0)
        new = _compress(values, _load_block(address, at, size), leaf, tl.minimum(left, 64), flags, 7)
        values = _choose(left > 0, new, values)
        block += 64
    return values


@triton.jit
def _join_pairs(values, count):
    """One level of the tree, of `count` nodes. A last one that has no partner moves up as it is."""
    half: tl.constexpr = values[0].shape[0] // 2
    lefts, rights = (), ()
    for word in tl.static_range(8):
        left, right = tl.split(tl.reshape(values[word], (half, 2)))
        lefts, rights = lefts + (left,), rights + (right,)  # noqa: RUF005
    pair = tl.arange(0, half)
    zero = pair * 0
    parents = _compress(
        _initial(pair), lefts + rights, zero, zero + 64, zero + tl.where(count == 2, _ROOT, 0) + _PARENT
    )
    return _choose(2 * pair + 1 < count, parents, lefts)


@triton.jit
def _load_block(address, at, size):
    """Sixteen words for each leaf, with zeros beyond `size`."""
    words = ()
    for quarter in tl.static_range(4):
        start = (at + 16 * quarter)[:, None]
        column = tl.arange(0, 4)[None, :]
        if (address | size) % 16 == 0:
            pointers = (address + start).to(tl.pointer_type(tl.uint32)) + column
            four = tl.load(tl.multiple_of(pointers, (16, 16)), start < size, other=0)
        else:
            four = tl.zeros((_LEAVES, 4), tl.uint32)
            for byte in tl.static_range(4):
                offset = start + 4 * column + byte
                loaded = tl.load(address.to(tl.pointer_type(tl.uint8)) + offset, offset < size, other=0)
                four |= loaded.to(tl.uint32) << (8 * byte)
        even, odd = tl.split(tl.reshape(four, (_LEAVES, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        words += (first, second, third, fourth)
    return words


@triton.jit
def _initial(like):
    zero = tl.zeros(like.shape, tl.uint32)
    first = (zero + 0x6A09E667, zero + 0xBB67AE85, zero + 0x3C6EF372, zero + 0xA54FF53A)
    return first + (zero + 0x510E527F, zero + 0x9B05688C, zero + 0x1F83D9AB, zero + 0x5BE0CD19)  # noqa: RUF005


@triton.jit
def _choose(condition, these, others):
    chosen = ()
    for word in tl.static_range(8):
        chosen += (tl.where(condition, these[word], others[word]),)
    return chosen


@triton.jit
def _compress(values, m, counter, length, flags, unrolled: tl.constexpr = 1):
    v0, v1, v2, v3, v4, v5, v6, v7 = values
    v8, v9, v10, v11 = _initial(counter)[:4]
    v12, v13, v14, v15 = counter.to(tl.uint32), (counter * 0).to(tl.uint32), length.to(tl.uint32), flags.to(tl.uint32)
    # Unrolling spares moving the words between rounds, but takes long to compile. Only the leaves are worth it.
    for _ in tl.range(7, loop_unroll_factor=unrolled):
        v0, v4, v8, v12 = _mix(v0, v4, v8, v12, m[0], m[1])
        v1, v5, v9, v13 = _mix(v1, v5, v9, v13, m[2], m[3])
        v2, v6, v10, v14 = _mix(v2, v6, v10, v14, m[4], m[5])
        v3, v7, v11, v15 = _mix(v3, v7, v11, v15, m[6], m[7])
        v0, v5, v10, v15 = _mix(v0, v5, v10, v15, m[8], m[9])
        v1, v6, v11, v12 = _mix(v1, v6, v11, v12, m[10], m[11])
        v2, v7, v8, v13 = _mix(v2, v7, v8, v13, m[12], m[13])
        v3, v4, v9, v14 = _mix(v3, v4, v9, v14, m[14], m[15])
        m = (m[2], m[6], m[3], m[10], m[7], m[0], m[4], m[13], m[1], m[11], m[12], m[5], m[9], m[14], m[15], m[8])
    return v0 ^ v8, v1 ^ v9, v2 ^ v10, v3 ^ v11, v4 ^ v12, v5 ^ v13, v6 ^ v14, v7 ^ v15


@triton.jit
def _mix(a, b, c, d, x, y):
    a += b + x
    d = _rotate(d ^ a, 16)
    c += d
    b = _rotate(b ^ c, 12)
    a += b + y
    d = _rotate(d ^ a, 8)
    c += d
    return a, _rotate(b ^ c, 7), c, d


@triton.jit
def _rotate(word, bits: tl.constexpr):
    return (word >> bits) | (word << (32 - bits))
