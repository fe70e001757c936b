"""Stores samples in shared memory, in the narrowest dtype that represents their values."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from partrain.data.limits import MAX_SAMPLES, check_sample_shape
from partrain.errors import InputError
from partrain_workers import memory

CHUNK_SIZE = 2**19
"""Values per chunk, chosen to fit a core's cache."""


def iterate_slices(count: int, size: int, chunk: int | None = None) -> Iterator[slice]:
    """Yield slices over `count` samples of `size` values, with about `chunk` (default CHUNK_SIZE) values each."""
    step = max(1, (chunk or CHUNK_SIZE) // size)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def allocate_array(origin: str, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate a zeroed shared array of `shape` and `dtype`. Raise InputError, naming `origin`, if it cannot fit."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        # A mapping without access rights takes no memory or disk, but fails if `ulimit -v` leaves no room for it.
        mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE, prot=0).close()
        return memory.allocate_array(shape, dtype)
    except OSError, OverflowError:
        raise InputError(
            f"{origin} needs {size / 1e9:,.1f} GB, which exceeds `ulimit -v` or both free memory and the cache's disk. "
            "Use fewer samples or a smaller --shape, or point XDG_CACHE_HOME at a larger disk."
        ) from None


def to_finite_float32(values: NDArray[Any], locate: Callable[[int], str], start_index: int = 0) -> NDArray[np.float32]:
    """Convert `values` to float32. For NaN or infinity, raise InputError with `locate(start_index + row)`."""
    with np.errstate(all="ignore"):
        # Adding zero turns −0 into 0, so that equal samples have equal bytes.
        floats = np.add(values, 0, dtype=np.float32, casting="unsafe")
    if not (is_finite := np.isfinite(floats)).all():
        position = tuple(np.argwhere(~is_finite)[0])
        raise InputError(
            f"{locate(start_index + int(position[0]))}: {values[position]} is not a finite 32-bit number. "
            "Replace it or remove the sample."
        )
    return floats


def narrow_dtype(values: NDArray[Any], locate: Callable[[int], str], start_index: int = 0) -> NDArray[Any]:
    """Return `values` as the first of uint8, uint16 and float32 that holds them. See `to_finite_float32`."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind in "iu" and values.min() >= 0 and (largest := values.max()) < 2**16:
        return values.astype(np.uint8 if largest < 2**8 else np.uint16)
    floats = to_finite_float32(values, locate, start_index)
    if floats.min() >= 0 and (largest := floats.max()) < 2**16:
        integers = floats.astype(np.uint8 if largest < 2**8 else np.uint16)
        if np.array_equal(integers, floats):
            return integers
    return floats


def concatenate_chunks(
    origin: str,
    chunks: Iterable[NDArray[Any]],
    count: int,
    locate: Callable[[int], str],
    report_progress: Callable[[int], None] = lambda done: None,
) -> NDArray[Any]:
    """Join `chunks`, of `count` samples at most, in one shared array whose dtype widens when a chunk requires it."""
    if count > MAX_SAMPLES:
        raise InputError(f"{origin} has {count:,} samples, and the limit is {MAX_SAMPLES:,}. Use a subset.")
    images: NDArray[Any] | None = None
    done = 0
    for values in chunks:
        check_sample_shape(origin, values.shape[1:])
        chunk = narrow_dtype(values, locate, done)
        if images is None or chunk.itemsize > images.itemsize:
            narrow, images = images, allocate_array(origin, (count, *chunk.shape[1:]), chunk.dtype)
            if narrow is not None:
                images[:done] = narrow[:done]
            del narrow
        images[done : done + len(chunk)] = chunk
        done += len(chunk)
        report_progress(done)
    if images is None:
        raise InputError(f"{origin} holds no samples.")
    return images[:done]
