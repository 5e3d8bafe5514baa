"""A reader written from docs/internals/format.md alone. It shares no code with the engine, and fails if they differ."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

import msgpack
import numpy as np
import zstandard
from blake3 import blake3
from xxhash import xxh3_64_intdigest as checksum

import tensorkeep


def open_envelope(data, magic):
    found, reader, _writer, compression = struct.unpack_from("<8sHHB", data)
    assert (found, reader) == (magic, 1)
    assert checksum(data[:-8]) == int.from_bytes(data[-8:], "little")
    body = data[13:-8]
    return msgpack.unpackb(zstandard.decompress(body) if compression else body)


def decode_rice(stored, count):
    k, ranked = stored[0], count - count % 64
    lengths = struct.unpack_from(f"<{k + (15 >> k)}I", stored, 16)
    position, ranks, active = 16 + 4 * len(lengths), np.zeros(ranked, np.uint8), np.arange(ranked)
    for stream, words in enumerate(lengths):
        bits = np.unpackbits(np.frombuffer(stored, np.uint8, 8 * words, position), bitorder="little")[: len(active)]
        ranks[active] += bits << min(stream, k)
        active, position = active if stream < k else active[bits == 1], position + 8 * words
    plane, escapes = np.frombuffer(stored, np.uint8, 16, 1)[ranks], np.count_nonzero(ranks == 15)
    plane[ranks == 15] = list(stored[position : position + escapes])
    return plane.tobytes() + stored[position + escapes :]


def decode_plane(stored, count):
    if len(stored) == count:
        return stored
    return decode_rice(stored, count) if stored[0] in (1, 2) else zstandard.decompress(stored)


def decode_planes(stored, size):
    width, rotate = stored[:2]
    position, planes = 2 + 4 * width, []
    for length in struct.unpack_from(f"<{width}I", stored, 2):
        plane = stored[position : position + length]
        planes.append(np.frombuffer(decode_plane(plane, size // width), np.uint8))
        position += length
    elements = np.stack(planes, axis=1).view(f"<u{width}")
    if rotate:
        elements = (elements >> 1) | (elements << (8 * width - 1))
    return elements.tobytes()


def decode_difference(stored, base):
    width, position, parts = stored[0], 1, []
    count = len(base) // width
    while position < len(stored):
        length = int.from_bytes(stored[position : position + 4], "little")
        parts.append(stored[position + 4 : position + 4 + length])
        position += 4 + length
    planes = np.zeros((count, width), np.uint8)
    for plane, mask, kept in zip(planes.T, parts[::2], parts[1::2], strict=True):
        bits = np.frombuffer(decode_plane(mask, -(-count // 8)), np.uint8) if mask else np.full(count, 255, np.uint8)
        places = np.flatnonzero(np.unpackbits(bits, bitorder="little")[:count])
        plane[places] = np.frombuffer(decode_plane(kept, len(places)), np.uint8)
    zigzag = planes.view(f"<u{width}")[:, 0]
    return (np.frombuffer(base, zigzag.dtype) + ((zigzag >> 1) ^ -(zigzag & 1))).tobytes()


CODECS = {0: lambda stored, _: stored, 1: lambda stored, _: zstandard.decompress(stored), 2: decode_planes}


@dataclass
class Held:
    record: dict
    manifest: dict
    packs: set


class Reader:
    def __init__(self, root: Path):
        self.root, self.held, self.codecs_met, self.moves_met = root, {}, set(), 0
        marker = json.loads((root / "tensorkeep.json").read_text())
        assert marker == {"format": "tensorkeep", "version": 1, "checksum": f"{checksum(b'tensorkeep 1'):016x}"}
        for number, path in enumerate(sorted(root.glob(f"log/{'[0-9]' * 9}/{'[0-9]' * 12}"))):
            entry = open_envelope(path.read_bytes(), b"TKEEPLOG")
            assert entry["number"] == int(path.name) == number
            for change in entry["changes"]:
                self.apply(*change.popitem())

    def apply(self, kind, change):
        if kind == "commit":
            [manifest] = change["manifests"]
            packs = {pack["name"] for pack in change["packs"]}
            self.held[change["record"]["id"]] = Held(change["record"], manifest, packs)
        elif kind == "drop":
            for checkpoint in change["checkpoints"]:
                del self.held[checkpoint]
        elif kind == "retire":
            for held in self.held.values():
                for move in change["moves"]:
                    if move["from"] in held.packs:
                        held.packs |= {pack["name"] for pack in move["to"]}
                        self.moves_met += 1
                held.packs -= set(change["packs"])

    def latest(self, run):
        return max((held for held in self.held.values() if held.record["run"] == run), key=lambda h: h.record["place"])

    def rows_in(self, name):
        pack = (self.root / "packs" / name.hex()).read_bytes()
        assert pack.startswith(b"TKEEPPAK\x01\x00")
        length = int.from_bytes(pack[-4:], "little")
        for row in open_envelope(pack[-4 - length : -4], b"TKEEPIDX")["chunks"]:
            stored = pack[row["offset"] : row["offset"] + row["length"]]
            assert checksum(stored) == row["checksum"]
            yield row, stored

    def chunks_in(self, packs):
        chunks = {}
        for row, stored in sorted(
            (one for pack in packs for one in self.rows_in(pack)), key=lambda one: one[0]["codec"]
        ):
            if row["codec"] == 3:
                raw = decode_difference(stored, chunks[row["base"]["hash"]])
            else:
                raw = CODECS[row["codec"]](stored, row["size"])
            assert (len(raw), blake3(raw).digest()) == (row["size"], row["hash"])
            self.codecs_met.add(row["codec"])
            chunks[row["hash"]] = raw
        return chunks

    def load(self, run, checkpoint=None):
        held = self.held[bytes.fromhex(checkpoint.id)] if checkpoint else self.latest(run)
        data = (self.root / "manifests" / held.manifest["name"].hex()).read_bytes()
        assert (len(data), blake3(data).digest()) == (held.manifest["size"], held.manifest["hash"])
        manifest = open_envelope(data, b"TKEEPMAN")
        chunks = self.chunks_in(held.packs)

        def array(tensor):
            parts = [chunks[digest] for digest in tensor["chunks"]]
            assert all(len(part) == manifest["chunk_size"] for part in parts[:-1])
            return np.frombuffer(b"".join(parts), tensor["dtype"]).reshape(tensor["shape"])

        return build(manifest["tree"], [array(tensor) for tensor in manifest["tensors"]])


def build(value, tensors):
    if value == "none":
        return None
    [(kind, held)] = value.items()
    match kind:
        case "bool" | "int" | "float" | "str" | "bytes":
            return held
        case "list":
            return [build(item, tensors) for item in held]
        case "tuple":
            return tuple(build(item, tensors) for item in held)
        case "dict":
            return {build(key, tensors): build(item, tensors) for key, item in held}
        case "tensor":
            return tensors[held]
        case "tagged":
            return build(held["value"], tensors)
    raise AssertionError(f"the format has no value of kind {kind!r}")


def test_a_checkpoint_and_its_record(tmp_path):
    weights = np.random.default_rng(0).standard_normal((700, 1000), np.float32)
    saved = tensorkeep.Store(tmp_path).save({"w": weights, "n": 3}, "run", step=1)

    reader = Reader(tmp_path)
    np.testing.assert_equal(reader.load("run"), {"w": weights, "n": 3})
    record = reader.latest("run").record
    assert (record["id"].hex(), record["kind"], record["size"]) == (saved.id, "state", weights.nbytes)
    assert record["details"]["step"] == 1


def test_every_codec_and_plain_value(tmp_path):
    ramp = np.arange(-3000, 3000)
    arrays = {dtype: ramp.astype(dtype) for dtype in ["uint8", "int16", "int64", "float16", "float64", "complex64"]}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3), np.float32)}
    plain = [None, True, -(2**63), 0.1, "é", b"\x00", (1, [2]), {3: {}}]
    tensorkeep.Store(tmp_path).save({"arrays": arrays, "plain": plain}, "run")

    reader = Reader(tmp_path)
    loaded = reader.load("run")
    assert repr(loaded["plain"]) == repr(plain)
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded["arrays"][name], array, strict=True)
    assert reader.codecs_met == set(CODECS)


def test_differences(tmp_path):
    random, store = np.random.default_rng(0), tensorkeep.Store(tmp_path)
    old = {dtype: random.standard_normal(50_001).astype(dtype) for dtype in ["float16", "float32", "float64"]}
    first = store.save(old, "run")
    for _ in range(2):
        moved = {dtype: (one + 1e-4 * random.standard_normal(one.shape)).astype(dtype) for dtype, one in old.items()}
        store.save(moved, "run")
    store.compact()

    reader = Reader(tmp_path)
    np.testing.assert_equal(reader.load("run", first), old)
    assert 3 in reader.codecs_met


def test_a_checkpoint_whose_chunks_were_moved(tmp_path):
    frozen, old, new = np.random.default_rng(0).standard_normal((3, 1000))
    store = tensorkeep.Store(tmp_path)
    store.save([frozen, old], "run", step=1)
    store.save([frozen, new], "run", step=2)
    store.remove("run@1")
    store.gc()

    reader = Reader(tmp_path)
    np.testing.assert_equal(reader.load("run"), [frozen, new])
    assert (len(reader.held), reader.moves_met) == (1, 1)


def decode_block(data, count, columns):
    """`columns` has an `i` for each column of integers, and an `f` for each of floats."""
    for kind in columns:
        first, data = (int.from_bytes(data[:8], "little"), data[8:]) if kind == "i" else (0, data)
        width, codec, length = struct.unpack_from("<BBI", data)
        raw, data = CODECS[codec](data[6 : 6 + length], count * width), data[6 + length :]
        if kind == "f":
            yield np.frombuffer(raw, f"<f{width}")
        else:
            zigzag = np.frombuffer(raw, f"<u{width}").astype("uint64")
            yield np.uint64(first) + ((zigzag >> 1) ^ -(zigzag & 1)).cumsum()


def test_a_segment_gives_its_points_and_their_sums(tmp_path):
    steps, values = np.arange(5000) ** 2, np.random.default_rng(0).normal(size=5000).astype("float32")
    with tensorkeep.Checkpointer(tmp_path, "run") as ckpt:
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            ckpt.log({"loss": value}, step)
    [path] = (tmp_path / "history" / blake3(b"run").hexdigest()[:32]).iterdir()
    data = path.read_bytes()
    end = 4 + int.from_bytes(data[:4], "little")
    series = open_envelope(data[4:end], b"TKEEPHIS")["series"]["loss"]

    def columns_of(level, kinds):
        blocks = []
        for _, _, count, offset, length, expected in series["levels"][level]:
            block = data[end + offset : end + offset + length]
            assert checksum(block) == expected
            blocks.append(decode_block(block, count, kinds))
        return [np.concatenate(column).tolist() for column in zip(*blocks, strict=True)]

    found_steps, times, found_values = columns_of(0, "iif")
    assert (found_steps, found_values) == (steps.tolist(), values.tolist()) and series["last"] == values[-1]
    assert [time / 1000 for time in times] == tensorkeep.Store(tmp_path).history("run")["time"]
    first_steps, _, counts, _, _, _, greatest, _ = columns_of(2, "iiiiifff")
    assert (first_steps, counts) == (steps[::1024].tolist(), [1024] * 4 + [904]) and len(series["levels"]) == 3
    assert greatest == [values[first : first + 1024].max() for first in range(0, 5000, 1024)]
