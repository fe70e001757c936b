"""Trains once per fold, scores every sample with the model that did not see it, and ranks the labels by doubt.

It takes the options of training, and writes no run directory.

examples:
  partrain cross-validate --data photos --output labels.csv
  partrain cross-validate --data photos --freeze backbone     the features are computed once for all folds
  partrain cross-validate --data scans.csv --group-column patient --folds 10 --json
"""

import argparse
import sys
from typing import TYPE_CHECKING

from partrain.api import DEFAULT_FOLD_COUNT, SINGLE_RUN_OPTIONS, launch_cross_validation
from partrain.cli.arguments import add_option_argument, validate_output_path
from partrain.training.options import FIELDS, PATH_OPTIONS, OptionGroup, validate_options

if TYPE_CHECKING:
    from partrain.training.out_of_fold import CrossValidation

_SHOWN_SAMPLE_COUNT = 10
_MAX_SHOWN_COLUMN_COUNT = 6
_HELP_TEXTS = {
    "test": "samples that stay out of all folds (default: none; the data's own test split is included)",
    "validation": "the fraction of each fold's training samples that selects its best epoch, or samples for all folds "
    "(default: none; the data's own validation split is included)",
    "split_seed": "the random seed that assigns the folds",
    "group_column": "samples with the same value in this table column stay in one fold",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.usage = "partrain cross-validate --data PATH [--folds N] [--output FILE.csv] [OPTIONS]"
    parser.add_argument(
        "--folds", metavar="N", default=DEFAULT_FOLD_COUNT, help=f"the number of folds (default: {DEFAULT_FOLD_COUNT})"
    )
    parser.add_argument(
        "--output", metavar="FILE.csv", help="write every sample's prediction, the most doubtful label first"
    )
    groups = {group: parser.add_argument_group(group) for group in OptionGroup}
    for name, field in FIELDS.items():
        help_text = argparse.SUPPRESS if name in SINGLE_RUN_OPTIONS else _HELP_TEXTS.get(name)
        add_option_argument(groups[field.metadata["group"]], name, help_text, default=argparse.SUPPRESS)


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.cli.sample_table import encode_sample_table
    from partrain.store.files import write_output
    from partrain.views.formatting import escape_control_characters

    raw_options = vars(arguments)
    fold_count, output = raw_options.pop("folds"), raw_options.pop("output")
    values = validate_options(raw_options)
    if output is not None:
        output = validate_output_path(output, [], *(values.get(name) for name in (*PATH_OPTIONS, "model", "config")))
    result = launch_cross_validation(raw_options, fold_count)
    try:
        if not values.get("json"):
            _show_result(result, has_output=bool(output))
    finally:
        # A closed pipe must not lose the file, nor a full disk the summary.
        if output:
            write_output(output, encode_sample_table(result.samples))
    if output and not values.get("quiet"):
        print(escape_control_characters(f"Wrote {output}."), file=sys.stderr)


def _show_result(result: CrossValidation, has_output: bool) -> None:
    from partrain.cli.sample_table import show_sample_table
    from partrain.training.out_of_fold import get_main_metric
    from partrain.views.formatting import format_decimal, format_percent
    from partrain.views.scores import show_scores

    metric = get_main_metric(result.scores)
    format_value = format_percent if metric.is_fraction else format_decimal
    low, high = map(format_value, result.interval)
    print(f"Cross-validated {metric.label}: {format_value(metric.value)} (95% interval {low} to {high})")
    print(f"By fold: {', '.join(map(format_value, result.results['fold_scores']))}", end="\n\n")
    show_scores(result.scores, sys.stdout)
    names = list(result.samples)
    names = names if len(names) <= _MAX_SHOWN_COLUMN_COUNT else [names[0], names[-1]]
    title = "The most doubtful labels" + ("" if has_output else " (--output FILE.csv ranks them all)")
    show_sample_table(title, {name: result.samples[name][:_SHOWN_SAMPLE_COUNT] for name in names}, sys.stdout)
