"""Schedules the calls of a step into phases. A phase is a set of independent work items, followed by a barrier."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from partrain_workers.buffers import Buffer
from partrain_workers.staging.function import PARTITION_SCALE

MIN_PART_INSTRUCTIONS = 120_000
"""The smallest part that outweighs a barrier and the transfer of its inputs from another core's cache."""
MIN_SPLIT_GROUP_INSTRUCTIONS = 10_000_000
"""Below this count, a group's step is fastest as one work item, in one core's cache."""


@dataclass(frozen=True, eq=False)
class Call:
    """A call of the native function `symbol` on `buffers`: once for each group or, if `per_batch`, once in all.

    `label` names it in profiles. The other fields are those of the staged `Function`.
    """

    label: Hashable
    symbol: str
    buffers: tuple[Buffer, ...]
    written: frozenset[Hashable]
    instruction_count: int
    is_partitioned: bool
    per_batch: bool


@dataclass(frozen=True)
class Exchange:
    """A reduction across MPI ranks. Each of `buffer_pairs` is this rank's partial sums, then the total."""

    buffer_pairs: Sequence[tuple[Buffer, Buffer]]


@dataclass
class Phase:
    """`calls` split into `part_count` parts. A work item runs one part for one group, or for all if `per_batch`."""

    per_batch: bool
    calls: list[Call] = field(default_factory=list)
    part_count: int = 1

    @property
    def instruction_count(self) -> int:
        """The instructions of all parts, for one group."""
        return sum(call.instruction_count for call in self.calls)

    def get_partitions(self, part_index: int) -> list[tuple[Call, int, int]]:
        """Return the calls of part `part_index`, each with its `start` and `stop` arguments."""
        call_parts = {call: range(self.part_count) for call in self.calls}
        # Two calls of similar length run faster side by side than each split in two.
        if not self.per_batch and self.part_count % 2 == 0 and len(self.calls) > 1:
            *_, second, longest = sorted(self.calls, key=lambda call: call.instruction_count)
            if second.instruction_count > 0.7 * longest.instruction_count:
                half = self.part_count // 2
                call_parts[longest], call_parts[second] = range(half), range(half, self.part_count)
        partitions = []
        for call_index, (call, parts) in enumerate(call_parts.items()):
            if part_index in parts:
                # A call with fewer tiles than parts leaves some parts empty, so each call starts at another one.
                position = (parts.index(part_index) + call_index * (self.per_batch and len(parts) > 2)) % len(parts)
                start, stop = ((position + end) * PARTITION_SCALE // len(parts) for end in (0, 1))
                partitions.append((call, start, stop))
        return partitions


class Program:
    """The phases of one step: `calls` on `group_count` groups, with up to `slot_count` concurrent work items.

    If `swaps_buffers`, each double buffer is exchanged with its `next_buffer` after every completed step.
    """

    def __init__(
        self, calls: Sequence[Call | Exchange], group_count: int, slot_count: int, *, swaps_buffers: bool
    ) -> None:
        self.group_count, self.swaps_buffers = group_count, swaps_buffers
        # Consecutive calls share a phase, in any number of parts, unless one uses a buffer that an earlier one writes.
        candidates: list[Phase | Exchange] = []
        written: set[Hashable] = set()
        for call in calls:
            if isinstance(call, Exchange):
                candidates.append(call)
                continue
            last = candidates[-1] if candidates else None
            if isinstance(last, Phase) and last.per_batch == call.per_batch and written.isdisjoint(call.buffers):
                last.calls.append(call)
                written |= call.written
            else:
                candidates.append(Phase(call.per_batch, [call]))
                written = set(call.written)

        group_instructions, batch_instructions = (
            sum(call.instruction_count for call in calls if isinstance(call, Call) and call.per_batch == per_batch)
            for per_batch in (False, True)
        )
        self.instruction_count = group_instructions * group_count + batch_instructions
        # Groups are split only if unsplit groups would leave over 15% of the slots idle.
        is_unbalanced = group_count < 0.85 * slot_count * math.ceil(group_count / slot_count)
        splits_groups = is_unbalanced and group_instructions > MIN_SPLIT_GROUP_INSTRUCTIONS
        parts_per_group = slot_count // math.gcd(group_count, slot_count) if splits_groups else 1

        self.phases: list[Phase | Exchange] = []
        for phase in candidates:
            if isinstance(phase, Phase):
                partitioned_instructions = sum(call.instruction_count for call in phase.calls if call.is_partitioned)
                max_part_count = slot_count if phase.per_batch else parts_per_group
                phase.part_count = max(1, min(partitioned_instructions // MIN_PART_INSTRUCTIONS, max_part_count))
                last = self.phases[-1] if self.phases else None
                # A work item runs its calls in order, so unsplit phases need no barrier between them.
                is_unsplit = isinstance(last, Phase) and last.part_count == phase.part_count == 1
                if isinstance(last, Phase) and is_unsplit and last.per_batch == phase.per_batch:
                    last.calls += phase.calls
                    continue
            self.phases.append(phase)

    @property
    def compute_phases(self) -> list[Phase]:
        """The phases that are not exchanges."""
        return [phase for phase in self.phases if isinstance(phase, Phase)]

    @property
    def calls(self) -> list[Call]:
        """All calls, in order."""
        return [call for phase in self.compute_phases for call in phase.calls]

    @property
    def max_work_item_count(self) -> int:
        """The largest number of work items in a phase."""
        return max(phase.part_count * (1 if phase.per_batch else self.group_count) for phase in self.compute_phases)

    @functools.cached_property
    def largest_phase(self) -> Phase:
        """The per-group phase with the most instructions. Workers' sample counts are taken from it."""
        group_phases = (phase for phase in self.compute_phases if not phase.per_batch)
        return max(group_phases, key=lambda phase: phase.instruction_count)
