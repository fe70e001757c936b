"""Writes each sample's embedding, the input of the model's head, as a row of a float32 .npy file.

examples:
  partrain embed runs/photos --data photos --output features.npy --records features.csv
  partrain embed timm/resnet18.a1_in1k --data photos --output features.npy
"""

import argparse
import io
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from partrain.cli.arguments import (
    add_data_arguments,
    add_run_argument,
    describe_selection,
    parse_data_arguments,
    validate_output_path,
)
from partrain.errors import InputError

if TYPE_CHECKING:
    from partrain.tasks.base import FloatArray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_argument(parser)
    parser.add_argument(
        "--data", metavar="PATH", required=True, help="a table, an array file, a directory or one image"
    )
    parser.add_argument("--output", metavar="FILE.npy", required=True, help="the array of (samples, features)")
    parser.add_argument("--records", metavar="FILE.csv", help="also write each row's index and record, as in predict")
    add_data_arguments(parser, "the split to embed (default: the data's test split if it has one, else all)")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.cli.sample_table import encode_sample_table
    from partrain.store.files import write_output
    from partrain.training.embedding import get_backbone
    from partrain.training.evaluation import select_prediction_samples
    from partrain.training.model import load
    from partrain.views import create_observer
    from partrain.views.formatting import escape_control_characters

    data, reader_options = parse_data_arguments(arguments)
    with (
        load(arguments.run, arguments.workers, precision=arguments.precision) as model,
        create_observer(arguments.quiet) as observer,
    ):
        checkpoint, input_paths = model.checkpoint, (data, reader_options.image_directory)
        # An unsuitable model is refused before the samples are read.
        get_backbone(checkpoint)
        output = validate_output_path(arguments.output, [checkpoint], *input_paths)
        records = arguments.records and validate_output_path(arguments.records, [checkpoint], *input_paths)
        if records and records.resolve() == output.resolve():
            raise InputError(f"--records and --output both name {output}. Choose another --records.")
        split = select_prediction_samples(checkpoint, data, arguments.part, reader_options, observer.on_progress)
        for note in (*split.guesses, f"Embedding {describe_selection(split.name, len(split), data)}."):
            observer.on_note(note)
        write_output(output, _encode_npy(model.iterate_embeddings(split, observer.on_progress), len(split)))
        if records:
            columns = {"record": [split.names[index] for index in split.index], "row": range(len(split))}
            write_output(records, encode_sample_table(columns))
    if not arguments.quiet:
        print(escape_control_characters(f"Wrote {output}."), file=sys.stderr)


def _encode_npy(chunks: Iterable[FloatArray], row_count: int) -> Iterator[bytes]:
    """Yield a .npy file of `row_count` rows, which `chunks` provide, without holding them all in memory."""
    from numpy.lib import format as npy

    for chunk_index, chunk in enumerate(chunks):
        if chunk_index == 0:
            header = io.BytesIO()
            npy.write_array_header_1_0(
                header, {"descr": chunk.dtype.str, "fortran_order": False, "shape": (row_count, chunk.shape[1])}
            )
            yield header.getvalue()
        yield chunk.tobytes()
