"""The rich console configuration that all views share."""

from typing import TextIO

from rich.console import Console


def create_console(stream: TextIO) -> Console:
    """Return a console on `stream` that ignores markup and emoji codes in strings.

    User text must still pass through `escape_control_characters`.
    """
    return Console(file=stream, force_jupyter=False, markup=False, emoji=False, highlight=False)
