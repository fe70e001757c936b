"""Staged integers. Each is a linear form with known bounds, so most index arithmetic is folded during staging."""

import math
from typing import NamedTuple

from partrain_workers.staging.function import get_current_function

UNBOUNDED = 2**62

type Int = int | Index
type Bool = bool | Condition


class RuntimeValue(NamedTuple):
    """An int64 SSA value within `lower..upper`. Sorting by `depth` adds the terms of outer loops first."""

    depth: int
    name: str
    lower: int
    upper: int


def create_index(name: str, lower: int = 0, upper: int = UNBOUNDED) -> Index:
    """Return an index for the int64 SSA value `name`, which lies within `lower..upper` inclusive."""
    return Index({RuntimeValue(get_current_function().get_depth(name), name, lower, upper): 1}, 0)


def get_lower_bound(value: Int) -> int:
    """Return the smallest value that `value` can have."""
    if isinstance(value, int):
        return value
    return value.constant + sum(
        factor * (term.lower if factor > 0 else term.upper) for term, factor in value.terms.items()
    )


def get_upper_bound(value: Int) -> int:
    """Return the largest value that `value` can have."""
    return -get_lower_bound(-value)


def format_operand(value: Int) -> str:
    """Emit the arithmetic for `value` and return it as an LLVM operand."""
    if isinstance(value, int):
        return str(value)
    emit_pure, total = get_current_function().emit_pure, ""
    for term, factor in sorted(value.terms.items()):
        product = term.name if factor == 1 else emit_pure(f"mul i64 {term.name}, {factor}")
        total = emit_pure(f"add i64 {total}, {product}") if total else product
    return emit_pure(f"add i64 {total}, {value.constant}") if value.constant else total


def assume_bounds(value: Int, lower: int, upper: int) -> Int:
    """Return `value`, assumed without a check to lie within `lower..upper` inclusive."""
    return (
        value
        if isinstance(value, int)
        else lower
        if lower == upper
        else create_index(format_operand(value), lower, upper)
    )


def _create_linear_form(terms: dict[RuntimeValue, int], constant: int) -> Int:
    return Index(terms, constant) if terms else constant


def _emit_binary(operation: str, a: Int, b: Int, lower: int, upper: int) -> Index:
    return create_index(
        get_current_function().emit_pure(f"{operation} i64 {format_operand(a)}, {format_operand(b)}"), lower, upper
    )


class Index:
    """The integer `constant` + Σ factor · value over `terms`. Division by an `Index` is unsigned."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[RuntimeValue, int], constant: int) -> None:
        self.terms, self.constant = terms, constant

    def __add__(self, other: Int) -> Int:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        terms = self.terms.copy()
        for term, factor in other.terms.items():
            if total := terms.pop(term, 0) + factor:
                terms[term] = total
        return _create_linear_form(terms, self.constant + other.constant)

    def __mul__(self, other: Int) -> Int:
        if isinstance(other, Index):
            extremes = [
                a * b
                for a in (get_lower_bound(self), get_upper_bound(self))
                for b in (get_lower_bound(other), get_upper_bound(other))
            ]
            return _emit_binary("mul", self, other, min(extremes), max(extremes))
        return other and Index({term: factor * other for term, factor in self.terms.items()}, self.constant * other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, divisor: Int) -> Int:
        if isinstance(divisor, Index):
            return _emit_binary("udiv", self, divisor, 0, get_upper_bound(self))
        return self._divide(divisor, remainder=False)

    def __rfloordiv__(self, dividend: int) -> Int:
        return dividend and _emit_binary("udiv", dividend, self, 0, dividend)

    def __mod__(self, divisor: int) -> Int:
        return self._divide(divisor, remainder=True)

    def _divide(self, divisor: int, *, remainder: bool) -> Int:
        """Factor out multiples of `divisor` first, so that adjacent indices share one division or need none."""
        quotient = _create_linear_form(
            {term: factor // divisor for term, factor in self.terms.items() if factor % divisor == 0}, 0
        )
        quotient += get_lower_bound(self - quotient * divisor) // divisor
        residue = self - quotient * divisor
        if isinstance(residue, int) or get_upper_bound(residue) < divisor:
            return residue if remainder else quotient
        common_factor = math.gcd(divisor, *residue.terms.values())
        reduced = Index(
            {term: factor // common_factor for term, factor in residue.terms.items()}, residue.constant // common_factor
        )
        if remainder:
            return (
                _emit_binary("urem", reduced, divisor // common_factor, 0, divisor // common_factor - 1) * common_factor
                + residue.constant % common_factor
            )
        return quotient + _emit_binary(
            "udiv", reduced, divisor // common_factor, 0, get_upper_bound(residue) // divisor
        )

    def __lt__(self, other: Int) -> Bool:
        difference = other - self
        if get_lower_bound(difference) > 0 or get_upper_bound(difference) <= 0:
            return get_lower_bound(difference) > 0
        return Condition(
            get_current_function().emit_pure(f"icmp slt i64 {format_operand(self)}, {format_operand(other)}")
        )

    def __le__(self, other: Int) -> Bool:
        return self < other + 1

    def __gt__(self, other: Int) -> Bool:
        return negate(self <= other)

    def __ge__(self, other: Int) -> Bool:
        return negate(self < other)


class Condition:
    """A boolean that is known only at run time. `name` is its SSA name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __and__(self, other: Bool) -> Bool:
        if isinstance(other, bool):
            return other and self
        return Condition(get_current_function().emit_pure(f"and i1 {self.name}, {other.name}"))

    def __or__(self, other: Bool) -> Bool:
        return negate(negate(self) & negate(other))

    __rand__, __ror__ = __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("A Condition has no value during staging. Use `for _ in when(condition)` instead of `if`.")


def negate(condition: Bool) -> Bool:
    """Return `not condition`."""
    return (
        not condition
        if isinstance(condition, bool)
        else Condition(get_current_function().emit_pure(f"xor i1 {condition.name}, true"))
    )


def is_equal(a: Int, b: Int) -> Bool:
    """Return `a == b`."""
    return (a <= b) & (a >= b)


def is_in_range(value: Int, count: Int) -> Bool:
    """Return `0 <= value < count`."""
    return (value >= 0) & (value < count)


def min_index(a: Int, b: Int) -> Int:
    """Return the smaller of `a` and `b`."""
    a_is_smaller = a <= b
    if isinstance(a_is_smaller, bool):
        return a if a_is_smaller else b
    name = get_current_function().emit_pure(
        f"select i1 {a_is_smaller.name}, i64 {format_operand(a)}, i64 {format_operand(b)}"
    )
    return create_index(name, min(get_lower_bound(a), get_lower_bound(b)), min(get_upper_bound(a), get_upper_bound(b)))


def max_index(a: Int, b: Int) -> Int:
    """Return the larger of `a` and `b`."""
    return -min_index(-a, -b)


def clamp_index(value: Int, count: int) -> Int:
    """Return `value` clamped to `range(count)`."""
    return min_index(max_index(value, 0), count - 1)
