"""Float32 exponentials and logarithms from basic operations, because libm results differ between systems."""

import math
from collections.abc import Sequence

from partrain_workers.dtypes import DType
from partrain_workers.staging.vectors import Vector, fma, maximum, minimum, sqrt, where

__all__ = ["exp", "expm1", "fma", "log", "log1p", "maximum", "minimum", "normal_cdf", "sigmoid", "sqrt", "where"]

_ROUNDING_BIAS = 1.5 * 2**23 + 127
"""Adding this rounds to an integer n, and leaves the biased float32 exponent of 2ⁿ in the low bits."""
_LN2_HIGH = 355 / 512
_NORMAL_LIMIT = 5.4
_NORMAL_NUMERATOR = 0.39894223, 0.033372283, 0.0046508545, 0.00016432226, 6.3600264e-06, 2.3386713e-08
_NORMAL_DENOMINATOR = 1, 0.250318, 0.028378718, 0.0018589847, 7.2400384e-05, 1.2165908e-06
"""A minimax fit of (Φ(x) − 1/2) / x in x², up to `_NORMAL_LIMIT`."""


def evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Return Σ coefficients[n] * x**n, by Horner's method."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _reduce_range(x: Vector) -> tuple[Vector, Vector]:
    """Return 2ⁿ and eʳ − 1, where x = n·ln 2 + r. `x` is first clamped to −87..88."""
    x = minimum(88, maximum(-87, x))
    rounded = fma(x, 1 / math.log(2), _ROUNDING_BIAS)
    n = rounded - _ROUNDING_BIAS
    r = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    series = evaluate_polynomial(r, [1 / math.factorial(power) for power in range(2, 8)])
    return (rounded.bitcast(DType.INT32) << 23).bitcast(DType.FLOAT32), fma(series, r * r, r)


def exp(x: Vector) -> Vector:
    """Return eˣ, with `x` clamped to −87..88."""
    power, fraction = _reduce_range(x)
    return fma(fraction, power, power)


def expm1(x: Vector) -> Vector:
    """Return eˣ − 1, with `x` clamped to −87..88."""
    power, fraction = _reduce_range(x)
    return fma(fraction, power, power - 1)


def sigmoid(x: Vector) -> Vector:
    """Return 1 / (1 + e⁻ˣ), with `x` clamped to −87..87.

    With e⁻ˣ = 2ⁿ·2ʳ, 2ʳ is the Padé approximant (even + odd) / (even − odd), which shares the one division.
    """
    x, ln2 = minimum(87, maximum(-87, x)), math.log(2)
    rounded = fma(x, -1 / ln2, _ROUNDING_BIAS)
    r = fma(x, -1 / ln2, _ROUNDING_BIAS - rounded)
    square = r * r
    even, odd = fma(square, ln2**2 / 10, 1), r * fma(square, ln2**3 / 120, ln2 / 2)
    denominator = even - odd
    return denominator / fma((rounded.bitcast(DType.INT32) << 23).bitcast(DType.FLOAT32), even + odd, denominator)


def normal_cdf(x: Vector) -> Vector:
    """Return Φ(x), the normal distribution function, within 1.6e-7."""
    x = minimum(_NORMAL_LIMIT, x)
    square = x * x
    ratio = evaluate_polynomial(square, _NORMAL_NUMERATOR) / evaluate_polynomial(square, _NORMAL_DENOMINATOR)
    return where(x > -_NORMAL_LIMIT, fma(x, ratio, 0.5), 0)


def log1p(x: Vector) -> Vector:
    """Return ln(1 + x) for `x` in 0..1, computed as 2·artanh(x / (2 + x))."""
    s = x / (2 + x)
    return s * evaluate_polynomial(s * s, [2 / odd for odd in range(1, 17, 2)])


def log(x: Vector) -> Vector:
    """Return ln x for `x` of at least 1."""
    bits = x.bitcast(DType.INT32)
    mantissa = (bits & (2**23 - 1) | 127 << 23).bitcast(DType.FLOAT32)
    return fma(((bits >> 23) - 127).to(DType.FLOAT32), math.log(2), log1p(mantissa - 1))
