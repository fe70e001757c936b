"""An argument parser that raises InputError and suggests the closest option."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from typing import NoReturn

from partrain.errors import InputError


class CommandParser(argparse.ArgumentParser):
    """The parser of the command `prog`, whose --help starts with `description`."""

    def __init__(self, prog: str, description: str | None) -> None:
        # A script that abbreviates an option would break once a new option has the same prefix.
        super().__init__(
            prog, description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )
        self.create_epilog: Callable[[], str | None] = lambda: None
        """Called only for --help, so that it can import what is slow to load."""

    def format_help(self) -> str:
        """Return the text of --help."""
        self.epilog = self.create_epilog()
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        """Raise InputError with `message`, instead of printing the usage and exiting."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse_arguments(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse `argv`. Raise InputError for the first unknown argument."""
        arguments, unknown = self.parse_known_args(argv)
        if not unknown:
            return arguments
        flag = unknown[0].partition("=")[0]
        if not flag.startswith("-"):
            self.error(f"unexpected argument {unknown[0]!r}. A value with spaces needs quotes around it")
        flags = list(self._option_string_actions)
        matches = [name for name in flags if name.startswith(flag)] or difflib.get_close_matches(
            flag, flags, cutoff=0.7
        )
        hint = f"Did you mean {matches[0]}?" if matches else f"See {self.prog} --help."
        raise InputError(f"There is no option {flag}. {hint}")
