"""Lane shuffles are exact, and the staged math functions are accurate to float32 precision."""

import numpy as np
import pytest

from partrain_workers.staging import math as staged_math
from partrain_workers.staging.control import loop
from partrain_workers.staging.lanes import sum_lanes, transpose
from partrain_workers.staging.processor import flush_denormals
from partrain_workers.staging.vectors import fma
from partrain_workers.target import LANES
from tests.workers.native import run_function


def apply_staged(function, values):
    """Return the padded `values` and the staged `function` of them, in the driver's floating-point mode."""
    values = np.resize(values, -(-len(values) // LANES) * LANES).astype(np.float32)

    def emit_body(source, output):
        with flush_denormals():
            for index in loop(len(values) // LANES):
                output.store(index * LANES, function(source.load(index * LANES)))

    run_function(emit_body, values, results := np.empty_like(values))
    return values.astype(np.float64), results


def load_rows(memory):
    return [memory.load(row * LANES) for row in range(LANES)]


def test_transpose_matches_numpy():
    def emit_body(source, output):
        for row, vector in enumerate(transpose(load_rows(source))):
            output.store(row * LANES, vector)

    square = np.arange(LANES**2, dtype=np.float32).reshape(LANES, LANES)
    run_function(emit_body, square, result := np.empty_like(square))
    assert (result == square.T).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sum_lanes_adds_each_lane_once(dtype):
    """The values are small integers, so the sums are exact in any order."""
    square = (2 ** np.arange(LANES) * np.arange(1, 2 * LANES, 2)[:, None]).astype(dtype)
    run_function(
        lambda source, output: output.store(0, sum_lanes(load_rows(source))), square, sums := np.empty(LANES, dtype)
    )
    assert (sums == square.sum(axis=1)).all()


TINY = np.geomspace(1e-30, 1, 20_000)
EXPONENTS = np.concatenate([np.linspace(-87, 88, 200_000), TINY, -TINY, [0]])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("exp", EXPONENTS),
        ("expm1", EXPONENTS),
        ("log1p", np.concatenate([np.linspace(0, 1, 100_000), TINY])),
        ("log", np.concatenate([np.geomspace(1, 3e38, 200_000), 1 + TINY])),
    ],
)
def test_math_functions_are_within_3_ulp(name, values):
    inputs, results = apply_staged(getattr(staged_math, name), values)
    expected = getattr(np, name)(inputs)
    np.testing.assert_array_max_ulp(results, expected.astype(np.float32), 3)


def test_exp_saturates_and_propagates_nan():
    _, (large, small, nan_result, *_) = apply_staged(staged_math.exp, [np.inf, -np.inf, np.nan])
    assert 1e38 < large < np.inf and 0 <= small < 1e-37 and np.isnan(nan_result)


def test_fma_rounds_once():
    _, results = apply_staged(lambda x: fma(x, x, -1), [1 + 2**-13])
    assert results[0] == 2**-12 + 2**-26


def test_denormals_are_flushed_only_inside_the_context():
    _, results = apply_staged(lambda x: x * 0.5, [1.5e-38, 1e-40])
    assert not results.any()
    assert np.float32(1.5e-38) * np.float32(0.5) > 0
