"""The kernels, against the BLAKE3 library. Without a GPU, Triton interprets them, and compiles them for one."""

import importlib.util
import os
import textwrap

import pytest
import soak
import torch

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

CHECK = """
    import blake3, torch
    from tensorkeep.gpu.device import Copy

    data = torch.randint(256, (4 << 20,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    source, target = data.to(place), torch.zeros_like(data, device=place)
    hashes = run("hash", [(source.data_ptr() + start, size) for start, size in ranges])
    chunks = [chunk for start, size in ranges for chunk in data[start : start + size].split(1 << 20)]
    for found, chunk in zip(hashes.view(-1, 32), chunks, strict=True):
        assert bytes(found.tolist()) == blake3.blake3(chunk.numpy()).digest(), len(chunk)

    copies, expected = [(0, 16, (1 << 20) + 16400), (2 << 20, 1, 3001), ((3 << 20) + 3, 0, 64)], torch.zeros_like(data)
    run("gather", [Copy(target.data_ptr() + to, source.data_ptr() + start, size) for to, start, size in copies])
    for to, start, size in copies:
        expected[to : to + size] = data[start : start + size]
    assert torch.equal(target.cpu(), expected)
"""

SIZES = [1, 4, 63, 64, 65, 1008, 1024, 1025, 2048, 3072, 5008, 7 * 1024 + 1, 513 * 1024, (1 << 20) - 1, (2 << 20) + 16]
RANGES = [(start, size) for start in (0, 1, 4) for size in SIZES]


@pytest.mark.slow
@pytest.mark.ecosystem
def test_the_interpreted_kernels_are_right(python):
    run = f"""
        import torch
        from tensorkeep.gpu import kernels

        place, ranges = "cpu", {soak.share([(0, (1 << 20) + 64), (1, 2 * 1024 + 3)], RANGES[::4])}

        def run(name, rows):
            launch = kernels.hash_ranges if name == "hash" else kernels.copy_ranges
            return launch(rows, lambda size: torch.empty(size, dtype=torch.uint8))
    """
    python(run, CHECK, env=os.environ | {"TRITON_INTERPRET": "1"}, timeout=290)


@pytest.mark.cuda
def test_the_kernels_are_right_on_a_gpu():
    from tensorkeep.gpu.device import with_kernels

    place = torch.device("cuda", 0)
    device = with_kernels(place)

    def run(name, rows):
        with device.current():
            device.follow_other_streams()
            result = getattr(device, name)(rows)
            device.wait()
        return result

    exec(textwrap.dedent(CHECK), {"place": place, "ranges": RANGES, "run": run})


@pytest.mark.skipif(not soak.share(False, True), reason="takes 20 seconds, and runs in `make soak`")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_to_wide_loads(capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from tensorkeep.gpu import kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel, more, warps in [(kernels._copy, {}, 8), (kernels._hash, {"hashes": "*i32"}, 16)]:
        source = triton.compiler.ASTSource(kernel, {"table": "*i64"} | more)
        options = {"num_warps": warps} | kernels._OPTIONS
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"] and "ld.global.v4" in compiled.asm["ptx"]
