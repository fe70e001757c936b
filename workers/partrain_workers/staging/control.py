"""Staged control flow. The body of a staged `for` runs once in Python and emits the body of a native loop."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from partrain_workers.staging.function import PARTITION_SCALE, get_current_function
from partrain_workers.staging.indices import (
    UNBOUNDED,
    Bool,
    Int,
    create_index,
    format_operand,
    get_lower_bound,
    get_upper_bound,
    max_index,
    min_index,
    negate,
)
from partrain_workers.staging.vectors import Vector


class Variable[T]:
    """A mutable staged value of `llvm_type`, initially `value`, for use across loop iterations and branches."""

    def __init__(self, value: T, llvm_type: str) -> None:
        self.llvm_type, self.pointer = llvm_type, get_current_function().allocate_stack(llvm_type)
        self.set(value)

    def format_value(self, value: T) -> str:
        """Return `value` as an LLVM operand."""
        raise NotImplementedError

    def wrap_value(self, name: str) -> T:
        """Return the staged value whose SSA name is `name`."""
        raise NotImplementedError

    def get(self) -> T:
        """Return the current value."""
        function = get_current_function()
        if self.pointer not in function.variable_values:
            function.variable_values[self.pointer] = self.wrap_value(
                function.emit_free(f"load {self.llvm_type}, ptr {self.pointer}")
            )
        value: T = function.variable_values[self.pointer]
        return value

    def set(self, value: T) -> None:
        """Assign `value`."""
        function = get_current_function()
        function.variable_values[self.pointer], function.pending_stores[self.pointer] = (
            value,
            f"{self.llvm_type} {self.format_value(value)}",
        )


class VectorVariable(Variable[Vector]):
    """A variable that holds vectors of the dtype and width of its initial `value`."""

    def __init__(self, value: Vector) -> None:
        self.initial_value = value
        super().__init__(value, value.type)

    def format_value(self, value: Vector) -> str:
        return value.name

    def wrap_value(self, name: str) -> Vector:
        return Vector(name, self.initial_value.dtype, self.initial_value.width)


class IndexVariable(Variable[Int]):
    """A variable that holds an index. Every value must lie within the inclusive `bounds`."""

    def __init__(self, value: Int, bounds: tuple[int, int] = (0, UNBOUNDED)) -> None:
        self.bounds = bounds
        super().__init__(value, "i64")

    def format_value(self, value: Int) -> str:
        return format_operand(value)

    def wrap_value(self, name: str) -> Int:
        return create_index(name, *self.bounds)


class IndexRange(NamedTuple):
    """The staged indices from `start` up to, but excluding, `stop`."""

    start: Int
    stop: Int


def when(condition: Bool) -> Iterator[None]:
    """Stage a conditional: `for _ in when(condition)` is `if condition`. A Python bool emits no branch."""
    if isinstance(condition, bool):
        yield from [None] * condition
        return
    function = get_current_function()
    then_label, end_label = function.create_name(), function.create_name()
    with function.open_scope():
        function.emit_branch(f"br i1 {condition.name}, label {then_label}, label {end_label}", then_label)
        yield
    function.emit_branch(f"br label {end_label}", end_label)


@contextlib.contextmanager
def emit_block(*, repeat: bool = False, trip_count: int = 1) -> Iterator[Callable[[Bool], None]]:
    """Stage a block that runs once or, with `repeat`, until it is exited: about `trip_count` times.

    Yields `break_if(condition)`, which jumps to the end of the block.
    """
    function = get_current_function()
    top_label, end = function.create_name(), function.create_name()

    def break_if(condition: Bool) -> None:
        next_label, operand = (
            function.create_name(),
            str(condition).lower() if isinstance(condition, bool) else condition.name,
        )
        function.emit_branch(f"br i1 {operand}, label {end}, label {next_label}", next_label)

    with function.open_scope(trip_count):
        function.emit_branch(f"br label {top_label}", top_label)
        yield break_if
    function.emit_branch(f"br label {top_label if repeat else end}", end)


def loop(start: Int, stop: Int | None = None) -> Iterator[Int]:
    """Stage a loop over `range(start, stop)`, or over `range(start)` if `stop` is omitted."""
    start, stop = (0, start) if stop is None else (start, stop)
    origin: Int = 0
    if isinstance(count := stop - start, int):
        origin, start, stop = start, 0, count
    for _ in when(stop - start > 0):
        if get_lower_bound(start) == get_upper_bound(stop) - 1:
            yield origin + get_lower_bound(start)
            continue
        counter = IndexVariable(start, (get_lower_bound(start), get_upper_bound(stop) - 1))
        with emit_block(
            repeat=True, trip_count=min(get_upper_bound(count), get_upper_bound(stop) - get_lower_bound(start))
        ) as break_if:
            index = counter.get()
            yield origin + index
            counter.set(index + 1)
            break_if(negate(index + 1 < stop))


def loop_or_unroll(count: int, unroll: bool) -> Iterator[Int]:
    """Iterate over `range(count)`: fully unrolled if `unroll`, else as a native loop."""
    return iter(range(count)) if unroll else loop(count)


def iterate_grid(*counts: int) -> Iterator[tuple[Int, ...]]:
    """Stage nested loops with these trip `counts`, outermost first, and yield their indices."""
    if not counts:
        yield ()
        return
    for index in loop(counts[0]):
        for inner_indices in iterate_grid(*counts[1:]):
            yield index, *inner_indices


def loop_unrolled(count: int, factor: int) -> Iterator[Int]:
    """Stage a loop over `range(count)` that is unrolled by `factor`."""
    for tile in iterate_tiles(count, factor):
        yield from tile


def split_range(count: int, part_index: Int, part_count: int) -> IndexRange:
    """Return part `part_index` of `range(count)` split into `part_count` nearly equal parts."""
    return IndexRange(part_index * count // part_count, (part_index + 1) * count // part_count)


def partition_range(count: int) -> IndexRange:
    """Return the part of `range(count)` that this call computes. Partition at most one loop of each loop nest."""
    get_current_function().is_partitioned = True
    return IndexRange(
        *(
            (create_index(end, 0, PARTITION_SCALE) * count + PARTITION_SCALE // 2) // PARTITION_SCALE
            for end in ("%start", "%stop")
        )
    )


def iterate_tiles(
    count: int, size: int, *, partitioned: bool = False, tiles: IndexRange | None = None
) -> Iterator[list[Int]]:
    """Stage a loop over `range(count)` that yields lists of `size` consecutive indices.

    A shorter last tile is staged separately. If `partitioned`, a call visits only the tiles of its partition, and
    given `tiles`, only those.
    """
    full_count, remainder = divmod(count, size)
    tile_range = (
        partition_range(full_count + bool(remainder)) if partitioned else tiles or IndexRange(0, full_count + 1)
    )
    for first, last, length in ((0, full_count, size), (full_count, full_count + bool(remainder), remainder)):
        for tile_index in loop(max_index(first, tile_range.start), min_index(last, tile_range.stop)):
            yield [tile_index * size + offset for offset in range(length)]


def iterate_even_tiles(count: int, max_size: int) -> Iterator[tuple[Int, list[Int]]]:
    """Stage a loop over the fewest tiles that cover `range(count)`, whose sizes differ by at most 1.

    Yields each tile's index and its indices.
    """
    tile_count = -(-count // max_size)
    size, large_count = divmod(count, tile_count)
    for tile_index in loop(large_count):
        yield tile_index, [tile_index * (size + 1) + offset for offset in range(size + 1)]
    for tile_index in loop(large_count, tile_count):
        yield tile_index, [tile_index * size + large_count + offset for offset in range(size)]


def iterate_tile_patterns[P](count: int, size: int, get_pattern: Callable[[range], P]) -> Iterator[tuple[list[Int], P]]:
    """As `iterate_tiles`, and yield `get_pattern(tile)` too. Adjacent tiles with equal patterns share one loop."""
    tiles = [range(start, min(count, start + size)) for start in range(0, count, size)]
    for (length, tile_pattern), equal_tiles in itertools.groupby(tiles, lambda tile: (len(tile), get_pattern(tile))):
        tile_run = list(equal_tiles)
        for tile_index in loop(len(tile_run)):
            yield [tile_run[0].start + tile_index * size + offset for offset in range(length)], tile_pattern
