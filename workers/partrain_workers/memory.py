"""Memory that worker processes can map. Its files are anonymous, so a crash leaves nothing behind."""

import contextlib
import errno
import math
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np
import platformdirs
from numpy.typing import DTypeLike, NDArray

from partrain_workers import system

_MAX_UNCHECKED_BYTES = 2**20
"""Finding the free memory takes a millisecond, which is more than predicting a few images."""


class Block(mmap.mmap):
    """A shared mapping at `address`, whose file `descriptor` can be sent to a worker."""

    descriptor: int
    address: int

    @classmethod
    def _map_file(cls, descriptor: int) -> Self:
        """Map the file `descriptor` and take ownership of the descriptor."""
        try:
            block = cls(descriptor, 0, trackfd=False)
        except OSError:
            os.close(descriptor)
            raise
        block.descriptor, block.address = descriptor, np.frombuffer(block, np.uint8).ctypes.data
        weakref.finalize(block, os.close, descriptor)
        return block

    @classmethod
    def create(cls, size: int, *, on_disk: bool = False) -> Self:
        """Return `size` zeroed bytes: in memory, or in a temporary file if `on_disk` or if that fails.

        Raises OSError, before allocating, if the address space or the disk is too small.
        """
        size = max(size, 1)
        if size > (free_bytes := system.get_free_address_space()):
            raise OSError(errno.ENOMEM, f"Cannot map {size:,} bytes: ulimit -v leaves {free_bytes:,}")
        if not on_disk:
            with contextlib.suppress(OSError):
                return cls._map_file(system.create_memory_file(size))
        # The temporary directory is often in memory itself, so the user's cache directory is preferred.
        directory = Path(tempfile.gettempdir())
        with contextlib.suppress(OSError):
            cache_directory = platformdirs.user_cache_path("partrain", ensure_exists=True)
            directory = cache_directory if os.access(cache_directory, os.W_OK) else directory
        # A reservation that is too large fills the disk before it fails.
        if size > (free_bytes := shutil.disk_usage(directory).free):
            raise OSError(errno.ENOSPC, f"Cannot allocate {size:,} bytes: {directory} has {free_bytes:,} free")
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(size)
            block = cls._map_file(os.dup(file.fileno()))
        system.reserve_disk_space(block.descriptor, size)
        return block


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return a zeroed array of `shape` and `dtype` in a `Block`: on disk if it exceeds half of the free memory.

    Raises OSError, before allocating, if the address space or the disk is too small.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    is_large = size > _MAX_UNCHECKED_BYTES and size > system.get_free_memory() // 2
    return np.ndarray(shape, dtype, Block.create(size, on_disk=is_large))


def locate_array(array: NDArray[Any]) -> tuple[Block, int]:
    """Return a block that holds `array` in C order, and its byte offset. Copies only if there is no such block."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, Block) and array.flags.c_contiguous:
        return owner, array.ctypes.data - owner.address
    copy = allocate_array(array.shape, array.dtype)
    copy[...] = array
    return locate_array(copy)
