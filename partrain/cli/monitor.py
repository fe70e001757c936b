"""Shows the live view of a run that another process is training, until that run ends.

This only reads the run directory, so it works from any terminal or host that can access it.
Ctrl-C does not stop the run.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="a run directory, or one of its checkpoint files")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.views import create_observer
    from partrain.views.follow import follow_run

    with create_observer() as observer:
        follow_run(arguments.run, observer)
