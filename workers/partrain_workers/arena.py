"""One block of shared memory that holds every buffer. Buffers with disjoint lifetimes share addresses."""

import bisect
import itertools
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain_workers import system
from partrain_workers.buffers import CACHE_LINE_BYTES, Buffer, ExternalBuffer
from partrain_workers.memory import Block
from partrain_workers.program import Exchange, Phase, Program

_POISON_BYTE = 0xFF
"""A float made of these bytes is NaN."""

type Lifetime = tuple[int, int]
"""The indices of the first and last phase, or call, that uses a buffer."""


class Address(NamedTuple):
    """A buffer's byte `offset` in `block`, and its byte strides for the group, slot, parity and step indices."""

    block: int
    offset: int
    group: int = 0
    slot: int = 0
    parity: int = 0
    step: int = 0


class Layout:
    """The address of every buffer of `programs` and of `persistent_buffers`, and the arena's `size` in bytes.

    Scratch buffers get `slot_count` copies. If `guarded`, each buffer ends at a guard page and none share addresses.
    """

    def __init__(
        self, programs: Sequence[Program], persistent_buffers: Iterable[Buffer], slot_count: int, *, guarded: bool
    ) -> None:
        self.guarded = guarded
        self.guarded_ranges: list[tuple[int, int]] = []
        program_uses = [_find_uses(program) for program in programs]
        used_persistent = (buffer for uses in program_uses for buffer in uses if buffer.persistent)
        persistent = dict.fromkeys([*persistent_buffers, *used_persistent])
        self.externals = [buffer for buffer in persistent if isinstance(buffer, ExternalBuffer)]
        self.addresses: dict[Buffer, Address] = {buffer: Address(1 + buffer.index, 0) for buffer in self.externals}
        self.size = 0
        self.append_buffers(buffer for buffer in persistent if not isinstance(buffer, ExternalBuffer))
        persistent_size = self.size
        for program, uses in zip(programs, program_uses, strict=True):
            # A buffer used within one work item belongs to the slot, so it stays cached from one group to the next.
            group_phases = {
                index for index, phase in enumerate(program.phases) if isinstance(phase, Phase) and not phase.per_batch
            }
            scratch, shared = {}, {}
            for buffer, (first, last) in uses.items():
                if buffer.group_count and not buffer.persistent and first.phase == last.phase in group_phases:
                    scratch[buffer] = first.call, last.call
                elif not buffer.persistent:
                    shared[buffer] = first.phase, last.phase
            end = self._assign_addresses(shared, self.size if guarded else persistent_size)
            self.size = max(self.size, self._assign_addresses(scratch, end, slot_count))

    def append_buffers(self, buffers: Iterable[Buffer]) -> None:
        """Grow the arena by the persistent `buffers` and their next buffers."""
        lifetimes = {member: (0, 0) for buffer in buffers for member in (buffer, buffer.next_buffer)}
        self.size = self._assign_addresses(lifetimes, self.size)

    def _assign_addresses(self, lifetimes: Mapping[Buffer, Lifetime], start: int, slot_count: int = 0) -> int:
        """Lay out buffers from offset `start`, one copy for each slot if `slot_count`. Return the end offset."""
        sizes = {buffer: buffer.byte_count if slot_count else buffer.total_byte_count for buffer in lifetimes}
        offsets, region_size = _pack_with_guard_pages(sizes) if self.guarded else _pack_first_fit(sizes, lifetimes)
        for buffer, offset in offsets.items():
            if slot_count:
                self.addresses[buffer] = Address(0, start + offset, slot=region_size)
            else:
                self.addresses[buffer] = Address(
                    block=0,
                    offset=start + offset,
                    group=buffer.stride_bytes if buffer.group_count else 0,
                    parity=offsets[buffer.next_buffer] - offset,
                    step=buffer.stride_bytes * max(1, buffer.group_count) if buffer.step_count else 0,
                )
        bases = [start + slot_index * region_size for slot_index in range(max(1, slot_count))]
        if self.guarded:
            self.guarded_ranges += [
                (base + offset, base + offset + sizes[buffer]) for base in bases for buffer, offset in offsets.items()
            ]
        return bases[-1] + region_size


def _pack_first_fit(sizes: Mapping[Buffer, int], lifetimes: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
    """In order of first use, give each buffer the first gap between live buffers. Return offsets and total size."""
    offsets: dict[Buffer, int] = {}
    live_ranges: list[tuple[int, int, int]] = []
    total_size = 0
    for buffer in sorted(lifetimes, key=lambda buffer: (lifetimes[buffer][0], -sizes[buffer])):
        (first_use, last_use), size = lifetimes[buffer], sizes[buffer] | CACHE_LINE_BYTES
        offset = total_size if buffer.persistent else 0
        if not buffer.persistent:
            live_ranges = [live_range for live_range in live_ranges if live_range[2] >= first_use]
            for start, end, _ in live_ranges:
                if offset + size <= start:
                    break
                offset = end
            bisect.insort(live_ranges, (offset, offset + size, last_use))
        offsets[buffer], total_size = offset, max(total_size, offset + size)
    return offsets, total_size + -total_size % mmap.PAGESIZE


def _pack_with_guard_pages(sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """End each buffer at the start of an unused page. Return offsets and total size."""
    offsets, total_size = {}, 0
    for buffer, size in sizes.items():
        offsets[buffer] = total_size + -size % mmap.PAGESIZE
        total_size = offsets[buffer] + size + mmap.PAGESIZE
    return offsets, total_size


class _Use(NamedTuple):
    phase: int
    call: int


def _find_uses(program: Program) -> dict[Buffer, tuple[_Use, _Use]]:
    """Return the first and last use of each buffer of `program`."""
    uses: dict[Buffer, tuple[_Use, _Use]] = {}
    call_indices = itertools.count()
    for phase_index, phase in enumerate(program.phases):
        for buffers in phase.buffer_pairs if isinstance(phase, Exchange) else [call.buffers for call in phase.calls]:
            use = _Use(phase_index, next(call_indices))
            uses |= {buffer: (uses.get(buffer, [use])[0], use) for buffer in buffers}
    return uses


class Arena:
    """The shared memory for `layout`. Raises InsufficientMemoryError if the address space limit is too low."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        size = layout.size + -layout.size % system.HUGE_PAGE_BYTES
        # The block is mapped twice: for NumPy, and with alignment and guard pages for native code.
        if (required_bytes := 2 * size + system.HUGE_PAGE_BYTES) > (free_bytes := system.get_free_address_space()):
            raise system.InsufficientMemoryError(required_bytes, free_bytes)
        self.block = Block.create(size)
        self.mapping = system.Mapping(self.block.descriptor)
        self._bytes = np.frombuffer(self.block, np.uint8)
        if layout.guarded:
            self._bytes[:] = _POISON_BYTE
            for buffer in layout.addresses:
                if buffer.persistent and not isinstance(buffer, ExternalBuffer):
                    self.get_array(buffer)[...] = 0
            for _, end in layout.guarded_ranges:
                self.mapping.protect_page(end)

    def use_huge_pages(self) -> None:
        """Back the arena with huge pages where the system allows it, unless it has guard pages."""
        if not self.layout.guarded:
            self.mapping.use_huge_pages()

    def get_array(self, buffer: Buffer, parity: int = 0) -> NDArray[Any]:
        """Return a view of the persistent `buffer`, or of its `next_buffer` if `parity` is 1.

        The shape is (step_count, group_count, size), without the axes whose count is 0.
        """
        address = self.layout.addresses[buffer]
        axes = [(buffer.step_count, address.step), (buffer.group_count, address.group)]
        shape, strides = zip(*filter(all, axes), (buffer.size, np.dtype(buffer.dtype).itemsize), strict=True)
        return np.ndarray(shape, buffer.dtype, self.block, address.offset + parity * address.parity, strides)

    def check_guards(self) -> None:
        """Raise AssertionError if a kernel wrote before a guarded buffer. Guard pages only catch accesses after it."""
        for start, _ in self.layout.guarded_ranges:
            if (self._bytes[start - start % mmap.PAGESIZE : start] != _POISON_BYTE).any():
                raise AssertionError(f"A kernel wrote before the start of the buffer at arena offset {start:,}.")
