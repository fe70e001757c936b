"""Writes each image, as the model sees it, under a Grad-CAM heat map: light regions raise the score of the class.

examples:
  partrain explain runs/photos --data new --output heatmaps
  partrain explain runs/photos --data cat.jpg --target dog --output heatmaps
"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partrain.cli.arguments import (
    add_data_arguments,
    add_run_argument,
    describe_selection,
    encode_output_image,
    parse_data_arguments,
    plan_output_images,
)
from partrain.errors import InputError
from partrain_workers import system

if TYPE_CHECKING:
    from numpy.typing import NDArray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_argument(parser)
    parser.add_argument(
        "--data", metavar="PATH", required=True, help="a table, an array file, a directory or one image"
    )
    parser.add_argument("--output", metavar="DIRECTORY", required=True, help="where to write STEM.png for each image")
    parser.add_argument(
        "--target",
        metavar="CLASS",
        help="the class to explain (default: each image's predicted class); for regression, an output's index from 0",
    )
    add_data_arguments(parser, "the split to explain (default: the data's test split if it has one, else all)")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from concurrent.futures import ThreadPoolExecutor

    from partrain.training.evaluation import select_prediction_samples
    from partrain.training.grad_cam import find_output_index, split_at_last_feature_map
    from partrain.training.model import load
    from partrain.views import create_observer
    from partrain.views.formatting import escape_control_characters, format_count

    data, reader_options = parse_data_arguments(arguments)
    with (
        load(arguments.run, arguments.workers, precision=arguments.precision) as model,
        create_observer(arguments.quiet) as observer,
    ):
        # An unsuitable model or target is refused before the samples are read.
        split_at_last_feature_map(model.graph)
        find_output_index(model.checkpoint, arguments.target)
        split = select_prediction_samples(model.checkpoint, data, arguments.part, reader_options, observer.on_progress)
        paths = plan_output_images(arguments.output, split, model.checkpoint, data, reader_options.image_directory)
        for note in (*split.guesses, f"Explaining {describe_selection(split.name, len(split), data)}."):
            observer.on_note(note)
        # Encoding a PNG file takes as long as a small model's forward pass, and releases the GIL.
        with ThreadPoolExecutor(min(model.workers or system.count_cores(), system.count_cores())) as pool:
            start = 0
            for heatmaps in model.iterate_heatmaps(split, arguments.target, observer.on_progress):
                rows = slice(start, start := start + len(heatmaps))
                list(pool.map(_write_overlay, paths[rows], split.images[split.index[rows]], heatmaps))
    if not arguments.quiet:
        message = f"Wrote {format_count(len(paths), 'heat map')} to {paths[0].parent}."
        print(escape_control_characters(message), file=sys.stderr)


def _write_overlay(path: Path, image: NDArray[Any], heatmap: NDArray[Any]) -> None:
    from partrain.store.files import stage_file
    from partrain.training.grad_cam import overlay_heatmap

    try:
        with stage_file(path, [encode_output_image(overlay_heatmap(image, heatmap))], durable=False):
            pass
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
