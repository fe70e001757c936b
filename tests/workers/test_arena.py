"""Buffers share addresses only if their lifetimes are disjoint."""

import itertools
import random

import pytest

from partrain_workers.arena import Layout
from partrain_workers.buffers import CACHE_LINE_BYTES, Buffer
from partrain_workers.program import Call, Program

GROUP_COUNT, SLOT_COUNT = 3, 2


def create_call(buffers, *, per_batch=False):
    return Call(None, "", tuple(buffers), frozenset(buffers), 1, False, per_batch)


def create_random_program(rng, persistent):
    """Per-batch calls split the program into phases. Each call uses two recent buffers and one of `persistent`."""
    buffers = [Buffer(rng.randint(1, 3000), group_count=rng.choice([0, GROUP_COUNT, GROUP_COUNT])) for _ in range(30)]
    calls = []
    for call_index in range(len(buffers)):
        per_batch, recent_buffers = (
            rng.random() < 0.25,
            buffers[max(0, call_index - rng.choice([1, 2, 12])) : call_index + 1],
        )
        calls.append(
            create_call(
                [*rng.sample(recent_buffers, min(2, len(recent_buffers))), rng.choice(persistent)], per_batch=per_batch
            )
        )
    return Program(calls, GROUP_COUNT, SLOT_COUNT, swaps_buffers=True)


def get_byte_ranges(layout, buffer):
    """Return the (start, end) offsets of each copy of `buffer`."""
    address = layout.addresses[buffer]
    copies = itertools.product(
        range(max(1, buffer.group_count)), range(SLOT_COUNT), range(2), range(max(1, buffer.step_count))
    )
    starts = {
        address.offset + g * address.group + s * address.slot + p * address.parity + n * address.step
        for g, s, p, n in copies
    }
    return [(start, start + buffer.byte_count) for start in starts]


def ranges_overlap(first, second):
    return any(a < d and c < b for a, b in first for c, d in second)


@pytest.mark.parametrize("guarded", [False, True])
def test_buffers_with_overlapping_lifetimes_have_disjoint_addresses(guarded):
    for seed in range(40):
        rng = random.Random(seed)
        persistent = [
            Buffer(100, persistent=True).enable_double_buffering(),
            Buffer(16, group_count=GROUP_COUNT, step_count=2),
            Buffer(7, "int64", persistent=True),
        ]
        programs = [create_random_program(rng, persistent) for _ in range(2)]
        layout = Layout(programs, persistent, SLOT_COUNT, guarded=guarded)
        for program in programs:
            uses = {}
            for phase_index, phase in enumerate(program.phases):
                for call_index, call in enumerate(phase.calls):
                    for buffer in call.buffers:
                        uses.setdefault(buffer, []).append((phase_index, call_index))
            byte_ranges = {buffer: get_byte_ranges(layout, buffer) for buffer in uses}
            for copies in byte_ranges.values():
                assert all(start % CACHE_LINE_BYTES == 0 and 0 <= start < end <= layout.size for start, end in copies)
                assert not any(ranges_overlap([a], [b]) for a, b in itertools.combinations(copies, 2))
            for a, b in itertools.combinations(uses, 2):
                # Work items of a phase are unordered, so only one slot's buffers may share addresses within it.
                depth = 2 if layout.addresses[a].slot and layout.addresses[b].slot else 1
                is_disjoint = uses[a][-1][:depth] < uses[b][0][:depth] or uses[b][-1][:depth] < uses[a][0][:depth]
                if guarded or a.persistent or b.persistent or not is_disjoint:
                    assert not ranges_overlap(byte_ranges[a], byte_ranges[b]), seed
                elif depth == 2 and ranges_overlap(byte_ranges[a], byte_ranges[b]):
                    assert layout.addresses[a].slot == layout.addresses[b].slot


def test_long_chain_reuses_the_memory_of_a_few_buffers():
    buffers = [Buffer(100_000, group_count=GROUP_COUNT) for _ in range(20)]
    calls = [
        create_call(pair, per_batch=bool(call_index % 2)) for call_index, pair in enumerate(itertools.pairwise(buffers))
    ]
    layout = Layout([Program(calls, GROUP_COUNT, SLOT_COUNT, swaps_buffers=True)], [], SLOT_COUNT, guarded=False)
    assert layout.size < 4 * buffers[0].total_byte_count
