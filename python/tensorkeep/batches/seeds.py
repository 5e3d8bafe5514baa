"""Seeds, and running code on seeded global streams without the rest of the process noticing.

Saved runs resume through these derivations: changing one changes their samples.
"""

import hashlib
import random
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import torch

try:
    import numpy as np
except ImportError:
    HAS_NUMPY = False
else:
    HAS_NUMPY = True

T = TypeVar("T")

# A purpose, the run's seed, the epoch, and a count within the epoch.
Key = tuple[bytes, int, int, int]


def draw_seed(generator: torch.Generator | None) -> int:
    """Draws a run's seed from `generator`, or from torch's global stream."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def derive(key: Key) -> tuple[int, ...]:
    """Returns seeds for Python, NumPy and torch. They differ because all three are the same Mersenne Twister."""
    return struct.unpack("<QIQ", hashlib.blake2b(b"%b %d %d %d" % key, digest_size=20).digest())


def seeded_like(generator: object, key: Key) -> object | None:
    """Returns a new generator of the same kind, or `None` if the kind is unknown."""
    for_python, for_numpy, for_torch = derive(key)
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(for_torch)
    if isinstance(generator, random.Random):
        return random.Random(for_python)
    if HAS_NUMPY and isinstance(generator, np.random.Generator):
        return np.random.default_rng(for_numpy)
    if HAS_NUMPY and isinstance(generator, np.random.RandomState):
        return np.random.RandomState(for_numpy)
    return None


def seed_in_place(generator: Any, key: Key) -> None:
    for_python, for_numpy, for_torch = derive(key)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(for_torch)
    elif isinstance(generator, random.Random):
        generator.seed(for_python)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(for_numpy)).get_state(legacy=False))
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(for_python).state


def global_states() -> object:
    """Differs once any of the global streams has been drawn from."""
    of_numpy: Any = np.random.get_state() if HAS_NUMPY else ()
    return random.getstate(), torch.get_rng_state().tolist(), repr(of_numpy[2:])


def seed_streams(key: Key) -> None:
    """Seeds the global streams. Accelerators' streams are left alone."""
    for_python, for_numpy, for_torch = derive(key)
    random.seed(for_python)
    torch.default_generator.manual_seed(for_torch)
    if HAS_NUMPY:
        np.random.seed(for_numpy)


class Streams:
    """Lends the global streams to one call at a time."""

    def __init__(self) -> None:
        self._numpy = _NumPyStream() if HAS_NUMPY else None

    def call(self, key: Key, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with the streams seeded from `key`, then puts them back as they were."""
        python_state = random.getstate()
        torch_state = torch.default_generator.get_state()
        if self._numpy:
            self._numpy.set_aside()
        try:
            seed_streams(key)
            return function(*args)
        finally:
            random.setstate(python_state)
            torch.default_generator.set_state(torch_state)
            if self._numpy:
                self._numpy.put_back()


class _NumPyStream:
    """Sets NumPy's global stream aside by swapping its bit generator, which costs far less than copying its state.

    The swap forgets the second value of a pair of normals, which only `get_state` and `set_state` reach. They are
    slow in proportion to the bit generator's state, so they are shown a small one.
    """

    def __init__(self) -> None:
        self._lent = np.random.MT19937(0)
        self._small = np.random.SFC64(0)

    def set_aside(self) -> None:
        self._own = np.random.mtrand.get_bit_generator()
        self._normal = self._on_small(np.random.get_state, False)
        np.random.mtrand.set_bit_generator(self._lent)

    def put_back(self) -> None:
        np.random.mtrand.set_bit_generator(self._own)
        if self._normal["has_gauss"]:
            self._on_small(np.random.set_state, self._normal)

    def _on_small(self, function: Callable[[Any], Any], argument: object) -> Any:
        stream = np.random.mtrand._rand
        try:
            stream._bit_generator = self._small
            return function(argument)
        finally:
            stream._bit_generator = self._own
