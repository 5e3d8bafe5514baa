"""What can be tried of replicas and sharding libraries in one process."""

import itertools
import math

import pytest
import torch

from tensorkeep.ranks.replicas import digest
from tensorkeep.state.flat_shards import boxes_of
from tensorkeep.state.torch_types import TorchArray

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
def test_a_digest_shows_any_change_to_the_values_and_no_other(dtype, device):
    def same(one, other):
        return torch.equal(digest(TorchArray(one)), digest(TorchArray(other)))

    values = torch.randn(301, 77, generator=torch.Generator().manual_seed(0)).relu().to(device, dtype)
    assert same(values, values.T.contiguous().T)
    assert same(values[1:], values[1:].clone())
    assert same(values.conj(), values.conj().resolve_conj())
    last = values.clone()
    last[-1, -1] = not last[-1, -1]
    for changed in (last, values.roll(4, 1), values.flip(0), ~values if dtype is torch.bool else -values):
        assert not same(values, changed)


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (4, 1), (2, 3, 4), (2, 1, 3, 2), (0, 3)])
def test_the_boxes_of_any_flat_range_hold_just_its_elements(shape):
    whole = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations_with_replacement(range(whole.numel() + 1), 2):
        found = []
        for box in boxes_of(torch.arange(start, stop), start, shape):
            assert torch.equal(whole[tuple(slice(a, a + n) for a, n in zip(*box.region(), strict=True))], box.tensor)
            found += box.tensor.flatten().tolist()
        assert found == list(range(start, stop))
