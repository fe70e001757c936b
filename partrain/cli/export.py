"""Writes a trained model as ONNX, or a fine-tuned timm model in timm's format, with its normalization and class names.

examples:
  partrain export runs/digits-1 --output digits.onnx
  partrain export runs/photos-1 --output my-model --format timm
"""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from partrain.cli.arguments import add_run_argument, validate_output_path
from partrain.errors import InputError

if TYPE_CHECKING:
    from partrain.store.checkpoint import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments to `parser`."""
    add_run_argument(parser)
    parser.add_argument("--output", metavar="PATH", required=True, help="the ONNX file, or the directory for timm")
    parser.add_argument("--format", choices=("onnx", "timm"), default="onnx", help="the format (default: onnx)")


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    from partrain.store.run_directory import read_checkpoint
    from partrain.views.formatting import escape_control_characters

    if arguments.format == "onnx" and not importlib.util.find_spec("onnx"):
        raise InputError("Export requires the package onnx. Install partrain with its extra: partrain[onnx]")
    checkpoint = read_checkpoint(arguments.run)
    output = (_write_onnx_file if arguments.format == "onnx" else _write_timm_directory)(checkpoint, arguments.output)
    input_shape, output_shape = (
        "x".join(map(str, shape)) for shape in (checkpoint.graph.input_shape, checkpoint.output_shape)
    )
    message = f"Wrote {output}: images Nx{input_shape}, outputs Nx{output_shape}."
    print(escape_control_characters(message), file=sys.stderr)


def _write_onnx_file(checkpoint: Checkpoint, output: str) -> Path:
    from partrain.store.export import build_onnx_model
    from partrain.store.files import write_output
    from partrain.store.output_paths import validate_output_suffix

    path = validate_output_path(output, [checkpoint])
    validate_output_suffix(output, "an ONNX file", [".onnx"])
    write_output(path, [build_onnx_model(checkpoint).SerializeToString()])
    return path


def _write_timm_directory(checkpoint: Checkpoint, output: str) -> Path:
    from partrain.store.files import write_output
    from partrain.store.output_paths import validate_output_suffix
    from partrain.store.timm_export import export_timm_files
    from partrain.training.option_parsers import parse_path

    files, directory = export_timm_files(checkpoint), Path(parse_path(output or "."))
    validate_output_suffix(output, "a directory with two files", [])
    if any((directory / name).exists() for name in files) and not all((directory / name).exists() for name in files):
        raise InputError(f"{directory} has a {' or '.join(files)} that is not of a model. Choose another --output.")
    try:
        directory.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the directory {directory}: {error.strerror}. Choose another --output."
        ) from None
    paths = [validate_output_path(str(directory / name), [checkpoint]) for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        write_output(path, [content])
    return directory
