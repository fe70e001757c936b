"""Turns the system's refusals at start-up into messages."""

import contextlib
from collections.abc import Iterator

from partrain.errors import InputError, RunError
from partrain_workers.system import InsufficientMemoryError


@contextlib.contextmanager
def translate_startup_errors(hint: str) -> Iterator[None]:
    """Raise InputError, which ends with `hint`, if memory is short, and RunError if a mapping is refused."""
    try:
        yield
    except InsufficientMemoryError as error:
        required, free = (f"{size / 2**30:,.1f} GiB" for size in (error.needed, error.free))
        raise InputError(f"This needs {required} of memory, but {free} are free. {hint}") from None
    except OSError as error:
        raise RunError(f"The system refused shared or executable memory: {error}.") from error
