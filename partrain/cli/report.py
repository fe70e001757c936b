"""Writes one HTML page with a run's findings, mistakes, doubtful labels, metrics and curves. It works offline.

examples:
  partrain report runs/digits-1                        writes runs/digits-1/report.html
  partrain report runs/digits-* --output seeds.html    compares runs, with mean and standard deviation over seeds
"""

import argparse

from partrain.cli.arguments import (
    validate_output_path,
)
from partrain.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run directories or checkpoints")
    parser.add_argument(
        "--output",
        metavar="FILE.html",
        help="the output file (default: report.html in the run's directory; comparison.html in the first of several)",
    )
    parser.add_argument("--data", metavar="PATH", help="the current path of the runs' data, if it has moved")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.store.files import write_output
    from partrain.views import create_observer
    from partrain.views.formatting import escape_control_characters
    from partrain.views.inspection import Inspection

    runs = [Inspection.from_run(run) for run in dict.fromkeys(arguments.runs)]
    default_output = runs[0].file.with_name("report.html" if len(runs) == 1 else "comparison.html")
    output = validate_output_path(
        arguments.output or str(default_output), [run.checkpoint for run in runs], arguments.data
    )
    if output.is_file() and output.stat().st_size and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} exists and is not an HTML file. Pass an --output that ends in .html.")
    with create_observer() as observer:
        from partrain.views.report.page import render_page

        text = render_page(runs, arguments.data, observer)
    write_output(output, [text.encode()])
    print(escape_control_characters(output))
