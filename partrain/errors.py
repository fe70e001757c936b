"""The exceptions that users see. Each message names the parameter, the value and the remedy."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad options or input: exit status 2."""


class RunError(RuntimeError):
    """A failure while running: exit status 1."""


class DivergenceError(RunError):
    """The loss or a weight became NaN or infinite in `step`, which counts from 0."""

    def __init__(self, step: int) -> None:
        super().__init__(f"The loss or a weight stopped being finite in step {step + 1:,}.")
        self.step = step


def format_suggestion(value: str, valid_values: Iterable[str]) -> str:
    """Return a sentence that names the closest of `valid_values` to `value`, or lists all if none is close."""
    choices = list(valid_values)
    if matches := difflib.get_close_matches(value.lower(), choices, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from: {', '.join(choices)}."
