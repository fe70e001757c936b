"""Maps exceptions to messages and exit statuses."""

import contextlib
import signal
import sys

from partrain.errors import InputError, RunError

EXPECTED_ERRORS = (InputError, RunError, OSError, MemoryError, KeyboardInterrupt)
"""These are printed without a traceback. Any other exception is a bug in partrain."""


def get_exit_status(error: BaseException) -> int:
    """Return 2 for bad input, 128 + the signal number for an interrupt, and 1 for any other `error`."""
    if isinstance(error, KeyboardInterrupt):
        return 128 + int(getattr(error, "signal_number", signal.SIGINT))
    return 2 if isinstance(error, InputError) else 1


def suppress_error_message(error: BaseException) -> None:
    """Make `print_error` skip `error`, because another rank prints the same message."""
    vars(error)["is_message_suppressed"] = True


def print_error(error: BaseException, prefix: str = "") -> None:
    """Write `prefix` and the message of `error` to stderr. A failed write is ignored."""
    message = str(error)
    if isinstance(error, MemoryError):
        message = "The machine ran out of memory. Try a smaller --batch-size, --shape or model."
    # Messages quote names from users' files, whose escape sequences must not reach the terminal.
    text = "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in message)
    if text and not vars(error).get("is_message_suppressed"):
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{prefix}{text}\n")
            sys.stderr.flush()
