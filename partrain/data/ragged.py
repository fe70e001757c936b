"""Stores images of different sizes in one flat array."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from partrain.data import storage
from partrain.shapes import Size

_MAX_PREVIEW_SIDE = 128


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """A sequence of (channels, height, width) arrays, each with its own height and width."""

    values: NDArray[Any]
    """The arrays one after the other, flattened, in shared memory."""
    channels: int
    sizes: NDArray[np.int64]
    """(samples, 2): each array's height and width."""

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """(samples + 1,): the index in `values` at which each array starts, and the end of the last."""
        return np.cumulative_sum(self.channels * self.sizes.prod(axis=1), include_initial=True)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int | np.integer[Any]) -> NDArray[Any]:
        """Return a (channels, height, width) view of the array `index`, which is not negative."""
        return self.values[self.offsets[index] : self.offsets[index + 1]].reshape(self.channels, *self.sizes[index])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self.__getitem__, range(len(self)))

    def create_previews(self) -> NDArray[Any]:
        """Return (samples, channels, height, width) evenly spaced pixels of each array, at most 128 to a side."""
        size = np.minimum(np.median(self.sizes, axis=0), _MAX_PREVIEW_SIDE).astype(int).tolist()
        previews = storage.allocate_array("The previews", (len(self), self.channels, *size), self.values.dtype)
        for preview, array in zip(previews, self, strict=True):
            rows, columns = (
                (2 * np.arange(count) + 1) * side // (2 * count)
                for count, side in zip(size, array.shape[1:], strict=True)
            )
            preview[:] = array[:, rows[:, None], columns]
        return previews


def allocate_ragged(origin: str, channels: int, sizes: Sequence[Size], dtype: DTypeLike) -> RaggedArray:
    """Allocate zeroed arrays of `channels` channels and of the heights and widths `sizes`. See `allocate_array`."""
    values = storage.allocate_array(origin, (channels * sum(height * width for height, width in sizes),), dtype)
    return RaggedArray(values, channels, np.array(sizes, np.int64).reshape(-1, 2))


def stack_ragged(origin: str, channels: int, sizes: Sequence[Size], arrays: Iterable[NDArray[Any]]) -> RaggedArray:
    """Copy `arrays`, whose heights and widths are `sizes`, in the widest of their dtypes. One channel is repeated."""
    ragged = allocate_ragged(origin, channels, sizes, np.uint8)
    for index, array in enumerate(arrays):
        if array.itemsize > ragged.values.itemsize:
            values, end = storage.allocate_array(origin, ragged.values.shape, array.dtype), ragged.offsets[index]
            values[:end] = ragged.values[:end]
            ragged = replace(ragged, values=values)
        ragged[index][:] = array
    return ragged


def join_arrays(origin: str, arrays: Sequence[NDArray[Any]]) -> RaggedArray:
    """Copy `arrays`, which are (channels, height, width) with equal channel counts, into one RaggedArray."""
    return stack_ragged(origin, len(arrays[0]), [(array.shape[1], array.shape[2]) for array in arrays], arrays)
