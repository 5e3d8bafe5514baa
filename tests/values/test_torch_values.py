"""torch's tensors come back with their dtype, layout and bits."""

import pytest
import torch

from tensorkeep import Unsupported
from tensorkeep.state.arrays import BLOCK_SIZE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in ALL_DTYPES if str(dtype).startswith("torch.q")]
DENSE = [dtype for dtype in ALL_DTYPES if dtype not in QUANTIZED]


def raw(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def assert_same(loaded, saved):
    assert (type(loaded), loaded.dtype, loaded.layout) == (type(saved), saved.dtype, saved.layout)
    assert (loaded.shape, loaded.requires_grad) == (saved.shape, saved.requires_grad)
    assert torch.equal(loaded.to_dense(), saved.to_dense())


@pytest.mark.parametrize("dtype", DENSE, ids=str)
def test_every_dtype_keeps_every_bit(reload, dtype):
    noise = torch.randint(256, (32, 16, dtype.itemsize), dtype=torch.uint8)
    tensor = noise.view(dtype).squeeze(-1)
    whole, strided, scalar, empty = reload([tensor, tensor[::2, 1::3], tensor[3, 4], tensor[:0]])
    assert {whole.dtype, strided.dtype, scalar.dtype, empty.dtype} == {dtype}
    assert [whole.shape, strided.shape, scalar.shape, empty.shape] == [(32, 16), (16, 5), (), (0, 16)]
    assert torch.equal(raw(whole), noise.flatten())
    assert torch.equal(raw(strided), noise[::2, 1::3].flatten())
    assert torch.equal(raw(scalar), noise[3, 4])


LAYOUTS = {
    "offset": lambda x: x[1],
    "stepped": lambda x: x[:, ::2, :, 1::2],
    "expanded": lambda x: x[:1, :, :1].expand(7, 3, 6, 5),
    "overlapping": lambda x: x.flatten().unfold(0, 4, 1),
    "diagonal": lambda x: x.diagonal(),
    "empty and transposed": lambda x: x[:0].transpose(0, 2),
    "conjugate": lambda x: torch.complex(x, x + 1).conj(),
    "conjugate transpose": lambda x: torch.complex(x, x + 1).mH,
    "negative": lambda x: torch.complex(x, x + 1).conj().imag,
    "negative scalar": lambda x: torch.tensor(1 + 2j).conj().imag,
    "parameter": torch.nn.Parameter,
    "frozen parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "leaf": lambda x: x.requires_grad_(),
    "in a graph": lambda x: x.requires_grad_() * 2,
    "inference": torch.inference_mode()(lambda x: (x + 1).transpose(0, 1)),
    "shared memory": lambda x: x.share_memory_(),
    "mkldnn": lambda x: x.to_mkldnn() if torch.backends.mkldnn.is_available() else pytest.skip("no mkldnn"),
    "coo": lambda x: x.relu().to_sparse(),
    "coo hybrid": lambda x: x.relu().to_sparse(2),
    "coo empty": lambda x: (x * 0).to_sparse(),
    "coo parameter": lambda x: torch.nn.Parameter(x.to_sparse()),
    "csr": lambda x: x[0, 0].relu().to_sparse_csr(),
    "csr batched": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x[0, 0].relu().to_sparse_csc(),
    "bsr": lambda x: x[0, 0].relu().to_sparse_bsr((2, 5)),
    "bsc": lambda x: x[0, 0].relu().to_sparse_bsc((2, 5)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_keeps_its_values_and_its_tie(reload, layout):
    tensor = LAYOUTS[layout](torch.randn(2, 3, 4, 5))
    first, second = reload([tensor, tensor])
    assert_same(first, tensor)
    assert first is second


def test_memory_formats_keep_their_strides(reload):
    x = torch.randn(2, 3, 4, 5)
    saved = [x.to(memory_format=torch.channels_last), x.permute(3, 1, 0, 2), x[0, 0].t()]
    for loaded, tensor in zip(reload(saved), saved, strict=True):
        assert_same(loaded, tensor)
        assert loaded.stride() == tensor.stride()


@pytest.mark.parametrize("shape", [(3001, 3000), (BLOCK_SIZE // 4 + 5, 2)], ids=["many rows", "long rows"])
def test_a_strided_tensor_larger_than_a_block(reload, shape):
    tensor = torch.arange(shape[0] * shape[1], dtype=torch.int32).view(shape).t()
    assert tensor.nbytes > BLOCK_SIZE
    assert_same(reload(tensor), tensor)


def test_an_uncoalesced_tensor_stays_so(reload):
    loaded = reload(torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,)))
    assert not loaded.is_coalesced()
    assert (loaded._indices().tolist(), loaded._values().tolist()) == ([[2, 0, 2]], [1, 2, 3])


def test_a_sparse_tensor_that_would_not_load_is_not_saved(store):
    unsorted = torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], (1, 2), check_invariants=False)
    with pytest.raises(Unsupported, match=r"cannot save graph: .*sorted"):
        store.save({"graph": unsorted}, "run")


SCHEMES = {
    "per tensor": lambda x, dtype: torch.quantize_per_tensor(x, 0.1, 1, dtype),
    "per channel": lambda x, dtype: torch.quantize_per_channel(x, x[0].double() + 0.1, torch.arange(8) % 3, 1, dtype),
    "float parameters": lambda x, dtype: torch.quantize_per_channel(x, x[:, 0] + 0.1, x[:, 1], 0, dtype),
}


def quantizer(tensor):
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    parts = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.q_per_channel_axis(), [(part.dtype, part.tolist()) for part in parts]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_quantized_tensors(reload, dtype, scheme):
    is_packed = dtype in (torch.quint4x2, torch.quint2x4)
    make = SCHEMES["float parameters" if is_packed and scheme == "per channel" else scheme]
    tensor = make(torch.rand(3, 8), dtype)
    loaded = reload(tensor)
    assert (loaded.dtype, loaded.shape, loaded.qscheme()) == (dtype, tensor.shape, tensor.qscheme())
    assert torch.equal(loaded.int_repr(), tensor.int_repr())
    assert quantizer(loaded) == quantizer(tensor)


def test_a_transposed_quantized_tensor(reload):
    tensor = torch.quantize_per_tensor(torch.rand(3, 8), 0.01, 1, torch.qint8)[1:].t()
    assert torch.equal(reload(tensor).dequantize(), tensor.dequantize())


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.randn(length, 3) for length in lengths], layout=torch.jagged)


NESTED = {
    "strided": lambda: torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 1)]),
    "empty": lambda: torch.nested.nested_tensor([], dtype=torch.int8),
    "jagged": lambda: jagged(2, 0, 4),
    "jagged in another dimension": lambda: jagged(2, 2).transpose(1, 2),
    "jagged with holes": lambda: torch.nested.nested_tensor_from_jagged(
        torch.randn(9, 3), torch.tensor([0, 4, 9]), torch.tensor([2, 3])
    ),
}


@pytest.mark.parametrize("kind", NESTED)
def test_nested_tensors(reload, kind):
    tensor = NESTED[kind]()
    loaded = reload(tensor)
    assert (loaded.is_nested, loaded.layout, loaded.dtype) == (True, tensor.layout, tensor.dtype)
    assert [part.tolist() for part in loaded.unbind()] == [part.tolist() for part in tensor.unbind()]
    if tensor.layout is torch.jagged:
        assert list(map(type, loaded.shape)) == list(map(type, tensor.shape))


def test_a_meta_tensor_has_a_shape_and_no_bytes(store):
    saved = store.save(torch.nn.Parameter(torch.empty(10**6, 10**6, dtype=torch.bfloat16, device="meta")), "run")
    loaded = store.load(saved)
    assert (type(loaded), loaded.dtype, loaded.shape) == (torch.nn.Parameter, torch.bfloat16, (10**6, 10**6))
    assert (loaded.is_meta, saved.size) == (True, 0)


def test_tied_weights_are_stored_once_and_equal_ones_stay_apart(store):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].load_state_dict(model[0].state_dict())
    saved = store.save(model.state_dict(), "run")
    loaded = store.load(saved)
    assert (saved.size, saved.framework) == (2 * 8 * 8 * 4, "torch")
    assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr() != loaded["2.weight"].data_ptr()
    assert loaded._metadata == model.state_dict()._metadata


def test_other_views_of_one_address_are_not_taken_for_ties(reload):
    x = torch.randn(4, 4, dtype=torch.complex64)
    saved = [x, x.t(), x.conj(), x[:2], x.view(torch.int64), torch.empty(0), torch.empty(0)]
    loaded = reload(saved)
    assert len(set(map(id, loaded))) == len(saved)
    for pair in zip(loaded, saved, strict=True):
        assert_same(*pair)


def test_tensors_as_keys(reload):
    weight = torch.nn.Parameter(torch.randn(3))
    loaded = reload({"weight": weight, "state": {weight: 7}})
    assert loaded["state"][loaded["weight"]] == 7
    with pytest.raises(Unsupported, match="tied tensors"):
        reload({weight.detach(): 1, weight.detach(): 2})


def test_dtypes_sizes_devices_and_schemes(reload):
    saved = [*ALL_DTYPES, torch.Size([2, 3]), torch.Size(), torch.device("cuda", 3), torch.per_channel_affine]
    assert repr(reload(saved)) == repr(saved)


def test_device_says_where_tensors_go_whatever_the_default(reload):
    tensor = torch.randn(3, 2).t()
    assert reload(tensor, device=torch.device("meta")).is_meta
    with torch.device("meta"):
        loaded = reload(tensor)
    assert_same(loaded, tensor)


def test_a_tensor_whose_storage_was_freed_is_refused(store):
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(Unsupported, match=r"cannot save w: .*freed"):
        store.save({"w": tensor}, "run")


def test_a_subclass_is_not_saved_as_a_plain_tensor(store):
    with pytest.raises(Unsupported, match=r"cannot save weight: .*UninitializedParameter"):
        store.save(torch.nn.LazyLinear(3).state_dict(), "run")
