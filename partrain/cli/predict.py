"""Writes a trained model's predictions as CSV, one row per sample in input order, or as one PNG mask per image.

examples:
  partrain predict runs/digits-1 --data seven.png
  partrain predict runs/digits-1 --data test.csv --columns ImageId=number,Label=prediction --output submission.csv
  partrain predict runs/cells --data slides --output masks
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING

from partrain.cli.arguments import (
    add_data_arguments,
    add_run_argument,
    describe_selection,
    encode_output_image,
    parse_data_arguments,
    plan_output_images,
    validate_output_path,
)
from partrain.errors import InputError

if TYPE_CHECKING:
    from partrain.data.samples import DatasetSplit
    from partrain.training.model import Model
    from partrain.training.observer import Observer

_MAX_BUFFERED_BYTES = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_argument(parser)
    parser.add_argument(
        "--data", metavar="PATH", required=True, help="a table, an array file, a directory or one image"
    )
    parser.add_argument(
        "--output",
        metavar="PATH",
        help="the CSV file (default: stdout); for segmentation, the directory that gets STEM.png for each image",
    )
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class or label")
    parser.add_argument(
        "--columns",
        metavar="[TITLE=]NAME,...",
        help="select and rename columns: record (the path, or the row from 0), number (from 1), prediction, "
        "confidence, or a column of the input table",
    )
    parser.add_argument(
        "--verbatim", action="store_true", help="write no apostrophe before names that a spreadsheet would evaluate"
    )
    add_data_arguments(parser, "the split to predict (default: the data's test split if it has one, else all)")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.training.model import load
    from partrain.views import create_observer
    from partrain.views.formatting import escape_control_characters

    # Rows wait in `buffer`, so that a failure writes none of them and the progress view does not mix with them.
    with tempfile.SpooledTemporaryFile(_MAX_BUFFERED_BYTES) as buffer:
        with (
            load(arguments.run, arguments.workers, precision=arguments.precision) as model,
            create_observer(arguments.quiet) as observer,
        ):
            is_dense = model.task.is_dense
            result = (
                _write_masks(arguments, model, observer)
                if is_dense
                else _write_table(arguments, model, observer, buffer)
            )
        buffer.seek(0)
        shutil.copyfileobj(buffer, sys.stdout.buffer)
    if result and not arguments.quiet:
        print(escape_control_characters(f"Wrote {result}."), file=sys.stderr)


def _announce_samples(split: DatasetSplit, data: str, observer: Observer) -> None:
    for note in (*split.guesses, f"Predicting {describe_selection(split.name, len(split), data)}."):
        observer.on_note(note)


def _write_table(arguments: argparse.Namespace, model: Model, observer: Observer, buffer: IO[bytes]) -> str | None:
    """Write the CSV to --output and return that path, or else write it to `buffer`."""
    from partrain.store.files import write_output
    from partrain.store.output_paths import validate_output_suffix
    from partrain.training.evaluation import select_prediction_samples
    from partrain.training.prediction_table import PredictionTable
    from partrain.views.formatting import escape_control_characters

    (data, reader_options), output = parse_data_arguments(arguments), None
    if arguments.output:
        output = validate_output_path(arguments.output, [model.checkpoint], data, reader_options.image_directory)
        validate_output_suffix(arguments.output, "a CSV table", [".csv", ".txt"])
    # Even through a pipe, stdout may end at a terminal.
    escape_text = str if output else escape_control_characters
    split = select_prediction_samples(model.checkpoint, data, arguments.part, reader_options, observer.on_progress)
    table = PredictionTable(
        model.task, arguments.columns, arguments.probabilities, escape_text, arguments.verbatim, split.columns
    )
    _announce_samples(split, data, observer)
    output_chunks = (chunk.outputs for chunk in model.iterate_results(split, observer.on_progress))
    rows = (text.encode(errors="backslashreplace") for text in table.format_csv(split, output_chunks))
    if output:
        write_output(output, rows)
    else:
        buffer.writelines(rows)
    if table.escaped_text:
        observer.on_note(
            f"Names such as {table.escaped_text!r} get a leading apostrophe, so that spreadsheets show them as "
            "text. Pass --verbatim to write them unchanged."
        )
    return str(output) if output else None


def _write_masks(arguments: argparse.Namespace, model: Model, observer: Observer) -> str:
    """Write a PNG file for each image into the directory --output, and return a description of them."""
    from partrain.store.files import write_output
    from partrain.store.output_paths import validate_output_suffix
    from partrain.training.evaluation import select_prediction_samples
    from partrain.views.formatting import format_count

    if not arguments.output:
        raise InputError("A segmentation model writes a PNG mask for each image. Pass --output DIRECTORY.")
    if name := next((name for name in ("probabilities", "columns", "verbatim") if getattr(arguments, name)), None):
        raise InputError(f"--{name} applies to a CSV table, but a segmentation model writes PNG masks. Remove it.")
    if not Path(arguments.output).is_dir():
        validate_output_suffix(arguments.output, "a directory with a PNG mask for each image", [])
    (data, reader_options), mask_format = parse_data_arguments(arguments), model.checkpoint.preparation.mask_format
    assert mask_format is not None
    split = select_prediction_samples(model.checkpoint, data, arguments.part, reader_options, observer.on_progress)
    paths = plan_output_images(arguments.output, split, model.checkpoint, data, reader_options.image_directory)
    _announce_samples(split, data, observer)
    colors = dict(zip(mask_format.values, mask_format.palette, strict=False))
    palette = b"".join(colors.get(value, 0).to_bytes(3) for value in range(256)) if colors else b""
    for path, mask in zip(paths, model.iterate_masks(split, observer.on_progress), strict=True):
        write_output(path, [encode_output_image(mask_format.to_values(mask), palette)])
    return f"{format_count(len(paths), 'mask')} to {paths[0].parent}"
