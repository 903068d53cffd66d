"""Random streams keyed by seed and purpose, and so independent of order, workers and machines.

Python code draws from a NumPy generator. Kernels use SplitMix64 as a counter-based generator: a
sample is a function of a key and a counter, so the CPU and the GPU can compute any sample alone.
"""

import hashlib
import math
import zlib

import numpy as np
from numpy import int64, uint64

from cpcore.utils.jit import shared


def derive_seed(seed: int, *names: object) -> list[int]:
    """Return the seed material of one stream, such as `derive_seed(seed, actor, "filter")`."""
    return [seed, *(zlib.crc32(str(name).encode()) for name in names)]


def create_rng(seed: int, *names: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *names))


def derive_key(seed: int, *names: object) -> int:
    """Return the int64 key of one counter-based stream."""
    digest = hashlib.sha256("\0".join(map(str, (seed, *names))).encode()).digest()
    return int.from_bytes(digest[:8], signed=True)


@shared
def hash_counter(key: int, counter: int) -> int:
    """Return output number `counter` of SplitMix64 seeded with `key`. It is also a valid key."""
    bits = uint64(int64(key)) + uint64(counter + 1) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(bits ^ (bits >> uint64(31)))  # type: ignore[return-value]


@shared
def sample_uniform(key: int, counter: int) -> float:
    """Return a sample that is uniform in [0, 1)."""
    return (hash_counter(key, counter) >> 11 & 0x1FFFFFFFFFFFFF) * 2.0**-53


@shared
def sample_normal(key: int, counter: int) -> float:
    """Return a standard normal sample, by the Box-Muller transform of two 32-bit halves."""
    bits = hash_counter(key, counter)
    radius = math.sqrt(-2 * math.log(((bits >> 32 & 0xFFFFFFFF) + 0.5) * 2.0**-32))
    return radius * math.cos((bits & 0xFFFFFFFF) * (math.tau * 2.0**-32))
