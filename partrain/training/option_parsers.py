"""Parsers of option values. Each accepts a command-line string, a TOML value or a Python value."""

import contextlib
import math
import os
import re
from collections.abc import Callable
from typing import Any

from partrain.errors import format_suggestion
from partrain.shapes import MAX_CHANNELS, MAX_SIDE, Shape

type OptionParser = Callable[[Any], Any]


class InvalidValueError(ValueError):
    """`expected` completes the sentence "--option must be …". `hint` is an optional further sentence."""

    def __init__(self, expected: str, hint: str = "") -> None:
        super().__init__(expected)
        self.hint = hint


def _convert_to_float(value: Any) -> float:
    """Return NaN, which fails every range check, if `value` is not a number."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return math.nan if isinstance(value, bool) else float(value)
    return math.nan


def make_int_parser(minimum: int, maximum: int) -> OptionParser:
    """Return a parser of integers in [minimum, maximum]."""

    def parse_int(value: Any) -> int:
        number = _convert_to_float(value)
        if not (minimum <= number <= maximum and number.is_integer()):
            raise InvalidValueError(f"an integer from {minimum} to {maximum:,}")
        return int(number)

    return parse_int


def make_float_parser(minimum: float, limit: float) -> OptionParser:
    """Return a parser of numbers in [minimum, limit)."""

    def parse_float(value: Any) -> float:
        if not minimum <= _convert_to_float(value) < limit:
            raise InvalidValueError(f"a number of at least {minimum:g} and below {limit:g}")
        return float(value)

    return parse_float


def make_choice_parser(*choices: str) -> OptionParser:
    """Return a case-insensitive parser of the lowercase `choices`."""

    def parse_choice(value: Any) -> str:
        if (name := str(value).lower()) not in choices:
            hint = format_suggestion(name, choices)
            # Without a close match the hint would only repeat the choices.
            raise InvalidValueError(" or ".join(choices), hint if hint.endswith("?") else "")
        return name

    return parse_choice


def parse_bool(value: Any) -> bool:
    """Parse yes, no, true or false, in any case."""
    if (text := str(value).lower()) not in ("yes", "no", "true", "false"):
        raise InvalidValueError("yes or no")
    return text in ("yes", "true")


def parse_text(value: Any) -> str:
    """Accept a string that is not blank."""
    if not isinstance(value, str) or not value.strip():
        raise InvalidValueError("a non-empty string")
    return value


def parse_model(value: Any) -> str:
    """Accept text or a path object, and expand a leading ~."""
    return parse_path(value) if isinstance(value, os.PathLike) or parse_text(value).startswith("~") else str(value)


def parse_column(value: Any) -> str:
    """Accept a column's name or number."""
    return str(value) if type(value) is int else parse_text(value)


def parse_freeze(value: Any) -> str | float:
    """Parse none, backbone or a fraction in [0, 1]."""
    if (name := str(value).lower()) in ("none", "backbone"):
        return name
    if not 0 <= (fraction := _convert_to_float(value)) <= 1:
        raise InvalidValueError("none, backbone or a fraction from 0 to 1")
    return fraction


def parse_path(value: Any) -> str:
    """Parse a string or path object, and expand a leading ~."""
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not path or "\0" in path:
        raise InvalidValueError("a path")
    return os.path.expanduser(path)  # noqa: PTH111  Path would turn the directory ./mnist into the dataset name mnist.


def parse_source(value: Any) -> Any:
    """Parse a path, a dataset name, a data frame or a pair (images, targets)."""
    if hasattr(value, "iloc") and value.ndim == 2:
        return value
    if isinstance(value, tuple | list) and len(value) == 2 and not isinstance(value[0], str | int | float):
        return tuple(value)
    if not isinstance(value, str | os.PathLike):
        raise InvalidValueError("a path, or in Python a pair (images, labels) or a data frame")
    return parse_path(value)


def parse_source_or_fraction(value: Any) -> Any:
    """Parse a fraction in [0, 1), or what `parse_source` accepts."""
    if not isinstance(value, str | int | float) and not hasattr(type(value), "is_integer"):
        return parse_source(value)
    number = _convert_to_float(value)
    if 0 <= number < 1:
        return number
    if isinstance(value, str) and (math.isnan(number) or os.path.lexists(value)):
        return parse_path(value)
    raise InvalidValueError("a path, or a fraction of at least 0 and below 1")


def parse_shape(value: Any) -> Shape:
    """Parse CHANNELSxHEIGHTxWIDTH, or a sequence of those three integers."""
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if match := re.fullmatch(r"(\d{1,9})x(\d{1,9})x(\d{1,9})", text.strip(), re.ASCII | re.IGNORECASE):
        channels, height, width = map(int, match.groups())
        if 1 <= channels <= MAX_CHANNELS and 1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE:
            return Shape(channels, height, width)
    raise InvalidValueError(f"CHANNELSxHEIGHTxWIDTH, such as 1x28x28, with height and width from 1 to {MAX_SIDE:,}")
