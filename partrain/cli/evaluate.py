"""Scores a trained model on labeled samples.

examples:
  partrain evaluate runs/digits-1                  the samples that the run held out
  partrain evaluate runs/digits-1 --data new.csv   other samples
"""

import argparse
import json
import sys

from partrain.cli.arguments import (
    add_data_arguments,
    add_run_argument,
    describe_selection,
    parse_data_arguments,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_argument(parser)
    parser.add_argument("--data", metavar="PATH", help="labeled samples in any format (default: the run's dataset)")
    add_data_arguments(
        parser, "the split to score (default: the held-out split, or the data's test split if it has one)"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.training.evaluation import select_evaluation_samples
    from partrain.training.model import load
    from partrain.views import create_observer

    data, reader_options = parse_data_arguments(arguments)
    with (
        load(arguments.run, arguments.workers, precision=arguments.precision) as model,
        create_observer(arguments.quiet) as observer,
    ):
        checkpoint = model.checkpoint
        selection = select_evaluation_samples(checkpoint, data, arguments.part, reader_options, observer.on_progress)
        splits, is_run_dataset, _ = selection
        split_name = splits[0].name if len(splits) == 1 else "all"
        for note in () if is_run_dataset else splits[0].guesses:
            observer.on_note(note)
        source = f"the run's dataset {data or checkpoint.summary.source}" if is_run_dataset else data
        warning = " The model was trained on these." if is_run_dataset and split_name == "train" else ""
        observer.on_note(f"Scoring {describe_selection(split_name, sum(map(len, splits)), source)}.{warning}")
        scores = model.evaluate_selection(selection, observer.on_progress)

    if arguments.json:
        print(json.dumps({"run": arguments.run, "part": split_name, **scores.to_json()}))
    else:
        from partrain.views.scores import show_scores

        show_scores(scores, sys.stdout)
