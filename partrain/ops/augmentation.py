"""Random changes to training samples. Each draw is a function of the seed, the epoch and the sample.

Each lane has its own draw, so a kernel selects among all the positions that a value can come from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import Node, Op
from partrain.ir.notation import argument, parse_notation, size_reader
from partrain.kernels.lazy_tensor import Label, LazyTensor
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.rng import generate_bits, to_integer, to_unit_interval
from partrain.ops import import_all_ops
from partrain.shapes import MAX_SIDE, Size
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import Int, clamp_index
from partrain_workers.staging.memory import StackArray
from partrain_workers.staging.vectors import Vector, broadcast, fma, where
from partrain_workers.target import LANES

AUGMENTATIONS: dict[str, type[Augmentation]] = {}
_LABEL = Label(None, "augment")


@dataclass(frozen=True)
class Augmentation(Op):
    """An op that `--augment` can name."""

    is_geometric: ClassVar[bool] = True
    """Whether it moves values, so that targets that are images must move with them."""
    stream: int = field(default=0, kw_only=True)
    """Selects the sequence of random numbers. It is negative, as layers use their index."""

    def __init_subclass__(cls) -> None:
        if "keyword" in vars(cls):
            AUGMENTATIONS[cls.keyword] = cls

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [Access.STORED]

    def draw_integer(self, program: ProgramBuilder, counter: int, count: int) -> Vector:
        """Emit each sample's draw number `counter`, from 0 to `count` - 1."""
        return get_current_function().hoist(
            (self.stream, counter), lambda: to_integer(generate_bits(program.inputs, self.stream, counter), count)
        )

    def draw_uniform(self, program: ProgramBuilder, sample: Int, counter: int, low: float, high: float) -> Vector:
        """Emit the draw number `counter` of the group's `sample`, from `low` to `high`, in every lane."""
        draws = StackArray(LANES)
        draws.store(0, fma(to_unit_interval(generate_bits(program.inputs, self.stream, counter)), high - low, low))
        return draws.load_broadcast(sample)


@dataclass(frozen=True)
class Shift(Augmentation):
    """Moves the sample by up to `max_distance` rows and columns either way, and repeats its edge."""

    keyword = "shift"
    max_distance: Size = argument(size_reader(0, 128), keyword="reach")

    def emit_kernel(self, program: ProgramBuilder, node: Node, values: LazyTensor) -> LazyTensor:
        for axis, max_distance in enumerate(self.max_distance):
            for bit in range(max_distance.bit_length()):
                values = self._shift_by_bit(program, program.store(values), axis, 1 << bit)
        return values

    def _shift_by_bit(self, program: ProgramBuilder, inputs: LazyTensor, axis: int, step: int) -> LazyTensor:
        """Move by `step` the samples whose distance has that bit set."""

        def compute_masks() -> list[Vector]:
            distance = self.draw_integer(program, axis, 2 * self.max_distance[axis] + 1) - self.max_distance[axis]
            return [(signed > 0) & ((signed & step) > 0) for signed in (distance, 0 - distance)]

        def read(plane: Int, row: Int, column: Int) -> Vector:
            def read_offset(offset: int) -> Vector:
                position = [row, column]
                position[axis] = clamp_index(position[axis] + offset, inputs.shape[1 + axis])
                return inputs.read(plane, *position)

            moves_forward, moves_backward = get_current_function().hoist(compute_masks, compute_masks)
            return where(moves_forward, read_offset(-step), where(moves_backward, read_offset(step), read_offset(0)))

        return inputs.derive(read, _LABEL)


class Flip(Augmentation):
    """Mirrors half of the samples left to right."""

    keyword = "flip"
    axis: ClassVar[int] = 1

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        def flip(x: Vector, plane: Int, *position: Int) -> Vector:
            mirrored = list(position)
            mirrored[self.axis] = inputs.shape[1 + self.axis] - 1 - position[self.axis]
            return where(self.draw_integer(program, 0, 2) > 0, inputs.read(plane, *mirrored), x)

        return inputs.map(flip, _LABEL)


class VerticalFlip(Flip):
    """Mirrors half of the samples top to bottom."""

    keyword, axis = "vflip", 0


@dataclass(frozen=True)
class Cutout(Augmentation):
    """Sets a rectangle of `size`, centered anywhere in the sample, to 0 after normalization."""

    keyword, is_geometric = "cutout", False
    size: Size = argument(size_reader(1, MAX_SIDE))

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        def erase(x: Vector, _: Int, *position: Int) -> Vector:
            offsets = [
                broadcast(index + self.size[axis] // 2) - self.draw_integer(program, axis, inputs.shape[1 + axis])
                for axis, index in enumerate(position)
            ]
            is_inside = [(offset > -1) & (offset < side) for offset, side in zip(offsets, self.size, strict=True)]
            return where(is_inside[0] & is_inside[1], 0, x)

        return inputs.map(erase, _LABEL)


def parse_augmentations(text: str) -> tuple[Augmentation, ...]:
    """Parse the value of `--augment`. Raises InputError."""
    if text.strip().lower() in ("", "none"):
        return ()
    import_all_ops()
    return tuple(replace(op, stream=-1 - index) for index, op in enumerate(parse_notation(text, AUGMENTATIONS)))
