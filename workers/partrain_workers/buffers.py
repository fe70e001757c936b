"""Arrays that kernels refer to during staging, and that get their addresses in the arena afterwards."""

import numpy as np

from partrain_workers.dtypes import DType
from partrain_workers.staging.memory import Memory

CACHE_LINE_BYTES = 64


class Buffer(Memory):
    """`size` elements of `dtype`, with one copy for each of `group_count` groups and `step_count` steps.

    A call receives the copy of its group and step. A per-batch call receives group 0, and reaches the others at
    multiples of `stride` elements. Only a `persistent` buffer keeps its contents after its last use in a step, and
    is readable from Python. A buffer with a `step_count` is always persistent.
    """

    def __init__(
        self,
        size: int,
        dtype: DType = DType.FLOAT32,
        *,
        group_count: int = 0,
        step_count: int = 0,
        persistent: bool = False,
    ):
        super().__init__(dtype)
        self.size, self.group_count, self.step_count, self.persistent = (
            size,
            group_count,
            step_count,
            persistent or step_count > 0,
        )
        bits = 1 if dtype == DType.BOOL else 8 * np.dtype(dtype).itemsize
        self.byte_count = -(-size * bits // (8 * CACHE_LINE_BYTES)) * CACHE_LINE_BYTES
        # A stride of an odd number of cache lines maps adjacent copies to different cache sets.
        self.stride_bytes = self.byte_count | CACHE_LINE_BYTES
        self.stride = self.stride_bytes * 8 // bits
        self.next_buffer = self

    @property
    def total_byte_count(self) -> int:
        """The bytes that all copies span."""
        return (max(1, self.group_count) * max(1, self.step_count) - 1) * self.stride_bytes + self.byte_count

    def enable_double_buffering(self) -> Buffer:
        """Create `next_buffer` for the next step's values, so that no work item overwrites its input. Return self."""
        self.next_buffer = Buffer(self.size, self.dtype, persistent=True)
        self.next_buffer.next_buffer = self
        return self


class ExternalBuffer(Buffer):
    """The bytes of `external_arrays[index]` of the `Executor`. They are shared in place, outside the arena."""

    def __init__(self, index: int) -> None:
        super().__init__(0, DType.UINT8, persistent=True)
        self.index = index
