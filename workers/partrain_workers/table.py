"""Encodes programs as the int64 table that the driver interprets. Rows refer to each other by table index."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

from partrain_workers.arena import Address
from partrain_workers.buffers import Buffer
from partrain_workers.program import Phase, Program

ADDRESS_SIZE = len(Address._fields)


class PhaseRow(IntEnum):
    """The columns of a phase."""

    PART_COUNT = 0
    """0 for an exchange."""
    PER_BATCH = 1
    COUNTS_SAMPLES = 2
    FIRST_PART = 3
    """A part is two words: the table index of its first call, and its call count."""


class CallRow(IntEnum):
    """The columns of one partition of a call."""

    FUNCTION = 0
    TIMER = 1
    START = 2
    STOP = 3
    FIRST_ADDRESS = 4
    ADDRESS_COUNT = 5


def build_table(
    programs: Sequence[Program], addresses: Mapping[Buffer, Address], function_indices: Mapping[str, int]
) -> list[int]:
    """Return the table for `programs`. It starts with the phases of all programs, in order.

    `function_indices` maps each symbol to its index from `ProcessField.BLOCKS`. A call's timer is its index among
    the calls of all programs.
    """
    phases = [(phase, program) for program in programs for phase in program.phases]
    table = [0] * len(phases) * len(PhaseRow)

    def append_words(words: Iterable[int]) -> int:
        start = len(table)
        table.extend(words)
        return start

    calls = [call for program in programs for call in program.calls]
    timers = {call: index for index, call in enumerate(calls)}
    first_address = {
        call: append_words(word for buffer in call.buffers for word in addresses[buffer]) for call in calls
    }
    for index, (phase, program) in enumerate(phases):
        if isinstance(phase, Phase):
            parts = []
            for part_index in range(phase.part_count):
                rows = [
                    (function_indices[call.symbol], timers[call], start, stop, first_address[call], len(call.buffers))
                    for call, start, stop in phase.get_partitions(part_index)
                ]
                parts += [append_words(itertools.chain(*rows)), len(rows)]
            counts_samples = program.swaps_buffers and phase is program.largest_phase
            row = phase.part_count, phase.per_batch, counts_samples, append_words(parts)
            table[index * len(PhaseRow) : (index + 1) * len(PhaseRow)] = row
    return table
