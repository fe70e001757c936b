"""Dispatches to a command, and converts its exceptions into messages and exit statuses.

A command is a module of this package with a docstring, `add_arguments(parser)` and `run_command(arguments)`.
"""

import atexit
import difflib
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from partrain.cli.parser import CommandParser
from partrain.errors import InputError, format_suggestion
from partrain.training.error_handling import EXPECTED_ERRORS, get_exit_status, print_error
from partrain_workers import system

COMMANDS = (
    "train",
    "cross-validate",
    "evaluate",
    "predict",
    "embed",
    "explain",
    "export",
    "inspect",
    "monitor",
    "report",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: the process's arguments), and return its exit status."""
    system.open_standard_descriptors()
    # Imports and staging allocate many long-lived objects. Collecting them, here and at exit, costs short runs 5%.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Python sets a stream to None if its descriptor was closed at start-up.
    sys.stdout, sys.stderr = (stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    # Pillow warns about metadata that does not affect the pixels.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        _dispatch_command(list(sys.argv[1:] if argv is None else argv))
        print(end="", flush=True)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except EXPECTED_ERRORS as error:
        print_error(error)
        return get_exit_status(error)
    finally:
        _drop_unwritable_output()
    return 0


def _dispatch_command(argv: list[str]) -> None:
    if sys.platform == "win32":
        raise InputError("partrain requires Linux or macOS. On Windows, run it in WSL: https://aka.ms/wsl")
    name = argv.pop(0) if argv and not argv[0].startswith("-") else "train"
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {_suggest_command(name)}")
    command = importlib.import_module(f"partrain.cli.{name.replace('-', '_')}")
    parser = CommandParser("partrain" if name == "train" else f"partrain {name}", command.__doc__)
    command.add_arguments(parser)
    command.run_command(parser.parse_arguments(argv))


def _suggest_command(name: str) -> str:
    if name in ("resume", "help", "version"):
        return f"Did you mean --{name}?"
    if (os.path.lexists(name) or Path(name).suffix) and not difflib.get_close_matches(name, COMMANDS):
        return f"To train on it, write --data {name}"
    return format_suggestion(name, COMMANDS)


def _drop_unwritable_output() -> None:
    """Python flushes once more as it exits, and a failure there would replace the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
