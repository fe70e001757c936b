"""Staged integers and loops match Python's."""

import itertools
import operator
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partrain_workers.staging.control import (
    IndexVariable,
    emit_block,
    iterate_grid,
    iterate_tile_patterns,
    iterate_tiles,
    loop,
    loop_unrolled,
    partition_range,
    when,
)
from partrain_workers.staging.function import PARTITION_SCALE
from partrain_workers.staging.indices import (
    clamp_index,
    get_lower_bound,
    get_upper_bound,
    is_equal,
    is_in_range,
    max_index,
    min_index,
)
from tests.workers.native import compile_function, run_function

RANGES = range(7), range(-4, 6), range(3, 20)
POINTS = list(itertools.product(*RANGES))


def create_random_expression(rng, depth):
    """Return a function of three integers, staged or not, and of the matching (minimum, maximum) functions."""
    constant, variable_index = rng.randint(-20, 20), rng.randrange(3)
    if depth == 0:
        return lambda values, _: values[variable_index] * (constant // 3) + constant
    a, b, divisor = (
        create_random_expression(rng, depth - 1),
        create_random_expression(rng, rng.randrange(depth)),
        rng.randint(1, 12),
    )
    return rng.choice(
        [
            lambda *arguments: a(*arguments) + b(*arguments),
            lambda *arguments: a(*arguments) - b(*arguments),
            lambda *arguments: a(*arguments) * b(*arguments),
            lambda *arguments: a(*arguments) * divisor + constant,
            lambda *arguments: a(*arguments) // divisor,
            lambda *arguments: a(*arguments) % divisor,
            lambda *arguments: arguments[1][1](a(*arguments), 0) // (arguments[0][2] + divisor),
            lambda *arguments: arguments[1][0](a(*arguments), b(*arguments)),
            lambda *arguments: arguments[1][1](a(*arguments), constant),
        ]
    )


def evaluate_at_all_points(count, emit_values):
    """Return what `emit_values(values, write)` writes at each point, of shape (points, count)."""
    results = np.zeros((len(POINTS), count), np.int64)

    def emit_body(points, output):
        for point in loop(len(POINTS)):
            values = [
                points.load_index(3 * point + n, value_range[0], value_range[-1])
                for n, value_range in enumerate(RANGES)
            ]
            emit_values(values, lambda column, value, point=point: output.store_index(point * count + column, value))

    run_function(emit_body, np.array(POINTS), results)
    return results


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_matches_python_and_stays_within_its_bounds(seed):
    rng, bounds = random.Random(seed), []
    expressions = [create_random_expression(rng, rng.randint(1, 4)) for _ in range(100)]

    def emit_values(values, write):
        for column, function in enumerate(expressions):
            write(column, value := function(values, (min_index, max_index)))
            bounds.append((get_lower_bound(value), get_upper_bound(value)))

    results = evaluate_at_all_points(len(expressions), emit_values)
    assert results.tolist() == [[function(point, (min, max)) for function in expressions] for point in POINTS]
    lows, highs = np.transpose(bounds)
    assert (lows <= results).all() and (results <= highs).all()


def test_conditions_match_python():
    rng = random.Random(0)
    relations = [(function, function) for function in (operator.lt, operator.le, operator.gt, operator.ge)] + [
        (is_equal, operator.eq),
        (lambda a, b: is_in_range(a, 9) | (b < 0), lambda a, b: 0 <= a < 9 or b < 0),
        (lambda a, b: (clamp_index(a, 9) > 7) & (b > 0), lambda a, b: a > 7 and b > 0),
    ]
    cases = [
        (*pair, create_random_expression(rng, 1), create_random_expression(rng, 0))
        for pair in relations
        for _ in range(15)
    ]

    def emit_values(values, write):
        for column, (staged_relation, _, a, b) in enumerate(cases):
            for _ in when(staged_relation(a(values, (min_index, max_index)), b(values, (min_index, max_index)))):
                write(column, 1)

    expected = [
        [python_relation(a(arguments, (min, max)), b(arguments, (min, max))) for _, python_relation, a, b in cases]
        for arguments in POINTS
    ]
    assert evaluate_at_all_points(len(cases), emit_values).tolist() == expected


def compile_index_recorder(iterate_indices):
    """Return a function of `start` and `stop` that lists the indices that the staged loop visits."""

    def emit_body(output):
        for index in iterate_indices():
            output.store_index(count := output.load_index(0) + 1, index)
            output.store_index(0, count)

    function = compile_function(emit_body, "int64")

    def get_visited_indices(**partition):
        function(output := np.zeros(1000, np.int64), **partition)
        return output[1 : 1 + output[0]].tolist()

    return get_visited_indices


def test_loop_with_runtime_bounds_matches_range():
    def emit_values(values, write):
        total = IndexVariable(0, (-(10**9), 10**9))
        for index in loop(values[1], values[0]):
            total.set(3 * total.get() + index)
        write(0, total.get())

    expected = [[sum(i * 3**n for n, i in enumerate(reversed(range(b, a))))] for a, b, _ in POINTS]
    assert evaluate_at_all_points(1, emit_values).tolist() == expected


def test_repeated_block_runs_until_break():
    def emit_values(values, write):
        remainder, halvings = IndexVariable(values[2]), IndexVariable(0)
        with emit_block(repeat=True) as break_if:
            break_if(is_equal(remainder.get(), 0))
            remainder.set(remainder.get() // 2)
            halvings.set(halvings.get() + 1)
        write(0, halvings.get())

    assert evaluate_at_all_points(1, emit_values).tolist() == [[point[2].bit_length()] for point in POINTS]


@settings(max_examples=15)
@given(st.integers(0, 40), st.integers(1, 9))
def test_loops_visit_each_index_once_and_in_order(count, size):
    def iterate_indices():
        yield from (row * size + column for row, column in iterate_grid(count, size))
        yield from loop_unrolled(count, size)
        for tile, _ in iterate_tile_patterns(count, size, lambda tile: tile.start < 7):
            yield from tile

    assert compile_index_recorder(iterate_indices)() == [*range(count * size), *range(count), *range(count)]


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 9), st.lists(st.integers(1, PARTITION_SCALE), max_size=20))
def test_partitions_cover_the_range_exactly_for_any_boundaries(count, size, boundaries):
    for iterate_indices in (
        lambda: loop(*partition_range(count)),
        lambda: itertools.chain.from_iterable(iterate_tiles(count, size, partitioned=True)),
    ):
        get_visited_indices, partitions = (
            compile_index_recorder(iterate_indices),
            itertools.pairwise([0, *sorted(boundaries), PARTITION_SCALE]),
        )
        assert [index for start, stop in partitions for index in get_visited_indices(start=start, stop=stop)] == list(
            range(count)
        )


def test_unpartitioned_function_runs_only_in_the_first_partition():
    get_visited_indices = compile_index_recorder(lambda: loop(3))
    assert (get_visited_indices(stop=PARTITION_SCALE // 2), get_visited_indices(start=PARTITION_SCALE // 2)) == (
        [0, 1, 2],
        [],
    )
