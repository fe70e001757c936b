"""Shows a run's layers, data, progress and settings.

examples:
  partrain inspect runs/digits-1
  partrain inspect runs/digits-1 --settings > same.toml    then: partrain --config same.toml
"""

import argparse
import json
import sys

from partrain.cli.arguments import (
    add_run_argument,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_argument(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--settings", action="store_true", help="print only the settings, as a file for --config")
    formats.add_argument("--profile", action="store_true", help="print only the time per phase and layer")
    formats.add_argument("--json", action="store_true", help="print one JSON object")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.views.inspection import Inspection

    inspection = Inspection.from_run(arguments.run)
    if arguments.json:
        print(json.dumps(inspection.to_dict()))
    elif arguments.settings:
        print(inspection.config, end="")
    else:
        from partrain.views.profile import show_profile
        from partrain.views.tables import show_inspection

        if arguments.profile:
            show_profile(inspection.checkpoint, sys.stdout)
        else:
            show_inspection(inspection, sys.stdout)
