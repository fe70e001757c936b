"""Counter-based random numbers: hashes of a sample's key, so they do not depend on the worker or on the batch."""

import numpy as np
from numpy.typing import NDArray

from partrain.kernels.step_inputs import StepInputs
from partrain_workers.dtypes import DType
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Int
from partrain_workers.staging.vectors import Vector, broadcast

_GOLDEN_RATIO = 0x9E3779B9


def _mix_bits[T: (Vector, NDArray[np.uint32])](x: T) -> T:
    """Apply MurmurHash3's finalizer, after which each bit depends on all 32 input bits."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def compute_sample_keys(epoch_key: int, sample_indices: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Derive from a 64-bit `epoch_key` a different 32-bit key for each of `sample_indices`."""
    high, low = divmod(epoch_key, 2**32)
    return _mix_bits(_mix_bits(sample_indices.astype(np.uint32) + np.uint32(low)) ^ np.uint32(high))


def generate_bits(inputs: StepInputs, stream: int, counter: Int, lane_offsets: Vector | None = None) -> Vector:
    """Emit 32 random bits per sample: value number `counter` of the sample's sequence number `stream`.

    `lane_offsets` are added to `counter`.
    """
    keys = get_current_function().hoist(
        stream, lambda: _mix_bits(inputs.load_lanes(inputs.random_keys) ^ stream * _GOLDEN_RATIO % 2**32)
    )
    keys += broadcast(counter * _GOLDEN_RATIO)
    return _mix_bits(keys + lane_offsets * _GOLDEN_RATIO if lane_offsets else keys)


def to_bernoulli(bits: Vector, probability: float) -> Vector:
    """Convert random `bits` to a mask that is set with `probability`."""
    return (bits >> 8) < round(probability * 2**24)


def to_unit_interval(bits: Vector) -> Vector:
    """Convert random `bits` to a float from 0 to below 1."""
    return (bits >> 8).to(DType.FLOAT32) * 2**-24


def to_integer(bits: Vector, count: int) -> Vector:
    """Convert random `bits` to an integer from 0 to `count` - 1, where `count` is at most 2**14."""
    return (bits >> 14) * count >> 18
