"""Collects the native calls of one step while the ops emit them."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.model_state import ModelState
from partrain.kernels.step_inputs import StepInputs
from partrain.kernels.tensors import Tensor
from partrain.shapes import Shape
from partrain_workers.buffers import Buffer
from partrain_workers.compiler import compute_symbol
from partrain_workers.dtypes import DType
from partrain_workers.program import Call, Exchange, Program
from partrain_workers.staging.control import when
from partrain_workers.staging.function import Function
from partrain_workers.staging.processor import is_any_lane_set
from partrain_workers.staging.vectors import Vector, where
from partrain_workers.target import LANES, Target

_MAX_DEFERRED_CALLS = 4
"""Their inputs stay in memory until they have run."""


class Section(Enum):
    """The parts of a step, in order. Only the calls of PASSES can run once per group."""

    PREPARATION = auto()
    PASSES = auto()
    DEFERRED = auto()
    """Per-batch calls that only the update depends on. They join the next barrier of PASSES."""
    REDUCTION = auto()
    UPDATE = auto()


class ProgramBuilder:
    """The context in which ops emit their kernels.

    A step has at most `batch_size` samples. Under MPI, `subtrees` are the nodes of the reduction tree that
    cover this rank's groups, counted from its first group; without MPI it is None. Kernels size their partitions for
    `slot_count` concurrent workers, which never changes a result.
    """

    def __init__(
        self,
        state: ModelState,
        inputs: StepInputs,
        target: Target,
        *,
        batch_size: int = LANES,
        subtrees: Sequence[range] | None = None,
        slot_count: int = 1,
    ) -> None:
        self.slot_count, self.uses_bfloat16 = slot_count, inputs.layout.precision == "bfloat16"
        self.parts_per_group = -(-slot_count // inputs.group_count)
        self.state, self.inputs, self.target = state, inputs, target
        self.layout, self.subtrees = inputs.layout, subtrees
        self.sample_count = min(batch_size, self.layout.samples_per_group)
        """The largest number of samples in a group."""
        self.stored_lane_count = (
            LANES if self.sample_count * self.layout.channels_per_plane > LANES // 2 else LANES // 2
        )
        self.sections: dict[Section, list[Call | Exchange]] = {section: [] for section in Section}
        self.sources: dict[str, str] = {}
        """The LLVM text of each function, by its symbol."""

    @property
    def section_after_reduction(self) -> Section:
        """The first section that can read a DEFERRED sum, which under MPI is complete only after the last exchange."""
        return Section.DEFERRED if self.subtrees is None else Section.UPDATE

    @contextlib.contextmanager
    def emit_call(self, label: Label, *, per_batch: bool = False, section: Section = Section.PASSES) -> Iterator[None]:
        """Make the code emitted in the block one function, which runs once per group or once `per_batch`."""
        function = Function(self.target)
        with function.activate():
            yield
        source = function.render()
        symbol = compute_symbol(source, self.target)
        self.sources[symbol] = source
        call = Call(
            label,
            symbol,
            tuple(memory for memory in function.memories if isinstance(memory, Buffer)),
            # The halt flag is only ever set, so the calls that set it are independent.
            frozenset(function.written - {self.state.halt_flag}),
            function.instruction_count,
            function.is_partitioned,
            per_batch or section != Section.PASSES,
        )
        passes, deferred = self.sections[Section.PASSES], self.sections[Section.DEFERRED]
        if section == Section.PREPARATION and self.layout.samples_per_group == 1:
            # Transformed weights of a large model take much memory, so they are made at the latest existing barrier.
            barriers = (index for index, item in enumerate(passes) if isinstance(item, Exchange) or item.per_batch)
            if (index := max(barriers, default=None)) is not None:
                passes.insert(index + 1, call)
                return
        if section == Section.PASSES and (per_batch or len(deferred) >= _MAX_DEFERRED_CALLS):
            self.sections[section] += deferred
            deferred.clear()
        self.sections[section].append(call)

    def create_tensor(
        self,
        shape: Sequence[int],
        dtype: DType = DType.FLOAT32,
        *,
        packed: bool = False,
        persistent: bool = False,
        lane_count: int = LANES,
    ) -> Tensor:
        """Create a grid of vectors with one copy per group. At most `lane_count` lanes are stored."""
        width = min(self.stored_lane_count, lane_count) if dtype == DType.FLOAT32 else LANES
        return Tensor(shape, dtype, width, packed=packed, group_count=self.inputs.group_count, persistent=persistent)

    def create_activation(self, shape: Shape, dtype: DType = DType.FLOAT32) -> Tensor:
        """Create the tensor that holds an activation of `shape` in the program's layout."""
        return self.create_tensor(self.layout.get_grid(shape), dtype)

    def mask_samples(self, value: Vector) -> Vector:
        """Set the lanes of `value` that hold no sample to 0."""
        return where(self.inputs.load_sample_mask(), value, 0) if self.layout.samples_per_group > 1 else value

    def create_transposed_tensor(self, shape: Sequence[int]) -> Tensor:
        """Create a tensor with one channel per lane and one copy per group."""
        return Tensor(shape, group_count=self.inputs.group_count)

    def store(self, values: LazyTensor, *, packed: bool = False, persistent: bool = False) -> LazyTensor:
        """Emit the call that computes and stores `values`, unless they are already stored as required."""
        if values.tensor and values.tensor.is_packed >= packed and not persistent:
            return values
        tensor = self.create_tensor(values.shape, packed=packed, persistent=persistent, lane_count=values.lane_count)
        with self.emit_call(values.label):
            values.store_values(tensor)
        return LazyTensor.from_tensor(tensor, values.label)

    def emit_finite_check(self, probe: Vector) -> None:
        """Set the halt flag, which discards the step, if any lane of `probe` is not 0.

        Pass `value * 0`: it is NaN if `value` is infinite or NaN.
        """
        for _ in when(is_any_lane_set(probe.equals(0) ^ 1)):
            self.state.halt_flag.store_index(0, 1)

    def build(self, slot_count: int, *, updates_state: bool) -> Program:
        """Schedule the calls for `slot_count` concurrent workers. The final reductions share one MPI exchange."""
        preparation, passes, deferred, reduction, update = self.sections.values()
        calls = [
            *_sort_by_dependency_depth(preparation),
            *passes,
            *deferred,
            *(item for item in reduction if isinstance(item, Call)),
        ]
        if buffer_pairs := [pair for item in reduction if isinstance(item, Exchange) for pair in item.buffer_pairs]:
            calls.append(Exchange(buffer_pairs))
        return Program([*calls, *update], self.inputs.group_count, slot_count, swaps_buffers=updates_state)

    def build_single_group(self, slot_count: int) -> Program:
        """Schedule the passes for one group, whose layers the workers then share.

        It reuses the compiled functions and the persistent buffers, with its own copies of the other buffers.
        """
        calls = [call for call in self.sections[Section.PASSES] if isinstance(call, Call)]
        copies: dict[Hashable, Buffer] = {
            buffer: buffer if buffer.persistent else Buffer(buffer.size, buffer.dtype, group_count=1)
            for call in calls
            for buffer in call.buffers
        }
        calls = [
            replace(
                call,
                buffers=tuple(map(copies.__getitem__, call.buffers)),
                written=frozenset(map(copies.get, call.written)),
            )
            for call in calls
        ]
        return Program(calls, 1, slot_count, swaps_buffers=False)

    def persist_preparation(self) -> None:
        """Keep the results of the PREPARATION section, so that it need run only after the weights have changed."""
        for call in self.sections[Section.PREPARATION]:
            for buffer in call.buffers if isinstance(call, Call) else ():
                buffer.persistent = True


def _sort_by_dependency_depth(items: Sequence[Call | Exchange]) -> list[Call]:
    """Order the calls, each of which writes its own buffers, so that those of one depth can share a phase."""
    depths: dict[Hashable, int] = {}
    calls = [item for item in items if isinstance(item, Call)]
    for call in calls:
        depth = 1 + max((depths.get(buffer, 0) for buffer in call.buffers), default=0)
        depths |= dict.fromkeys([call, *call.written], depth)
    return sorted(calls, key=depths.__getitem__)
