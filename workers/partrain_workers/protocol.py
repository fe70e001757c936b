"""The shared-memory fields through which master and workers communicate, and the entry point to the native driver."""

import ctypes
import time
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from partrain_workers.compiler import Library

if TYPE_CHECKING:
    from partrain_workers.staging.indices import Int

PADDED_WORDS = 16
"""The distance between int64 words that different cores write: two cache lines, as lines are prefetched in pairs."""
MAX_WORK_ITEMS = 2**20
"""The exclusive limit for one phase."""
MAX_WORKERS = 2**10
MAX_STEPS = 2**12
"""The limit for one call of `Executor.run`."""


class ControlField(IntEnum):
    """Indices into the control array, which only the master writes."""

    PHASE_SIGNAL = 0
    """The open phase, as PHASE_SEQUENCE · MAX_WORK_ITEMS + its work item count. Workers poll it."""
    PHASE = PADDED_WORDS
    STEP = PADDED_WORDS + 1
    PARITY = PADDED_WORDS + 2
    """1 while double buffers are exchanged with their next buffers."""
    SLOT_COUNT = PADDED_WORDS + 3
    PHASE_SEQUENCE = 2 * PADDED_WORDS
    """The number of phases opened so far."""
    IS_OPEN = 2 * PADDED_WORDS + 1
    FIRST_PHASE = 2 * PADDED_WORDS + 2
    END_PHASE = 2 * PADDED_WORDS + 3
    STEP_COUNT = 2 * PADDED_WORDS + 4
    SWAPS_BUFFERS = 2 * PADDED_WORDS + 5
    WORKER_COUNT = 2 * PADDED_WORDS + 6
    OUTCOME = 2 * PADDED_WORDS + 7
    SIZE = 3 * PADDED_WORDS


class WorkerField(IntEnum):
    """Indices into each worker's row of fields. Worker 0 is the master."""

    SLOT_INDEX = 0
    """Selects the worker's scratch memory. A worker with −1 runs no work items."""
    READY = 1
    ASLEEP = 2
    WAKEUP_DESCRIPTOR = 3
    """The master's end of the socket that wakes the worker."""
    SAMPLE_COUNT = PADDED_WORDS
    WORK_ITEM_COUNT = 2 * PADDED_WORDS
    MAX_WORK_ITEM_NANOSECONDS = 2 * PADDED_WORDS + 1
    CALL_NANOSECONDS = 2 * PADDED_WORDS + 2
    """The first of the timers, one for each call."""


class Outcome(IntEnum):
    """Why the master's driver function returned to Python."""

    FINISHED = 0
    PAUSED = 1
    """Its time slice ended between two work items."""
    WAITING = 2
    """Its time slice ended while it waited for a worker."""
    EXCHANGE = 3
    HALTED = 4
    """A kernel set the halt flag."""


class ProcessField(IntEnum):
    """Indices into the array that is private to each process."""

    WORKER_INDEX = 0
    WORKER_FIELD_COUNT = 1
    CLOCK_ID = 2
    CLOCK_GETTIME = 3
    SCHED_YIELD = 4
    USLEEP = 5
    WRITE = 6
    BLOCKS = 7
    """The first of the blocks' addresses, which the functions' addresses follow."""


def encode_claim[T: (int, Int)](phase_sequence: T, worker_index: T) -> T:
    """Return a work item's state while `worker_index` runs it in phase `phase_sequence`. Adding 1 marks it done."""
    return (phase_sequence * MAX_WORKERS + worker_index) * 2


class WorkerConfig(NamedTuple):
    """What a process needs to run the driver, apart from its worker index and the memory blocks."""

    objects: dict[str, bytes]
    """Object code by symbol."""
    worker_symbol: str
    worker_field_count: int
    block_offsets: Sequence[int]
    """The byte offset of the data in each block: the arena, then the external arrays."""
    driver_offsets: Sequence[int]
    """The byte offsets of the driver's arrays in the arena."""


class DriverFunction:
    """Links `config.objects`, and calls the driver function `symbol` as worker `worker_index`.

    `block_addresses` are the addresses at which this process has mapped the blocks.
    """

    def __init__(self, config: WorkerConfig, symbol: str, worker_index: int, block_addresses: Sequence[int]) -> None:
        self._library = Library(config.objects.values())
        libc = ctypes.CDLL(None)
        libc_functions = libc.clock_gettime, libc.sched_yield, libc.usleep, libc.write
        # In the order of ProcessField.
        fields = [worker_index, config.worker_field_count, time.CLOCK_MONOTONIC]
        fields += [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in libc_functions]
        fields += [address + offset for address, offset in zip(block_addresses, config.block_offsets, strict=True)]
        fields += map(self._library.get_address, config.objects)
        self._fields = (ctypes.c_int64 * len(fields))(*fields)
        pointers = [ctypes.addressof(self._fields), *(block_addresses[0] + offset for offset in config.driver_offsets)]
        self._pointers = (ctypes.c_int64 * len(pointers))(*pointers)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._function = signature(self._library.get_address(symbol))

    def __call__(self) -> None:
        self._function(self._pointers, 0, 0)
