"""The hashes of whole tensors' chunks, by which ranks compare their copies."""

from collections.abc import Iterator
from typing import cast

from .._engine import CHUNK_SIZE
from ..state.arrays import Span
from ..state.torch_types import TorchArray
from . import device as devices
from .device import HASH_SIZE, Device


def hashes_of(arrays: dict[int, TorchArray]) -> Iterator[tuple[int, Span]]:
    """Of those that are in the stored form. All that was queued for any of the arrays has run by the end."""
    for place in {array.tensor.device for array in arrays.values()}:
        device = cast(Device, devices.with_kernels(place))
        here = {index: one for index, one in arrays.items() if one.tensor.device == place and one.is_in_stored_form()}
        with device.current():
            try:
                device.follow_other_streams()
                hashes = device.hash([(array.tensor.data_ptr(), array.size) for array in here.values()])
            finally:
                device.wait()
        address = hashes.data_ptr()
        for index, array in here.items():
            size = -(-array.size // CHUNK_SIZE) * HASH_SIZE
            yield index, (address, size, hashes)
            address += size
