"""Arguments that several commands share."""

import argparse
import io
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from partrain.data.options import ReaderOptions
from partrain.errors import InputError
from partrain.training.options import FIELDS, PATH_OPTIONS, READER_OPTIONS, format_flag, validate_options
from partrain.views.formatting import format_count

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from partrain.data.samples import DatasetSplit
    from partrain.store.checkpoint import Checkpoint

_OUTPUT_MARKER = "Software", "partrain"
"""The PNG text chunk that tells a result from a user's image."""
_IMAGE_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")
"""A table's cell may lack its suffix, so a numeric one, as in "1.25", is part of the stem."""


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    """Add the positional argument RUN."""
    parser.add_argument(
        "run", metavar="RUN", help="a run directory (its best.h5, else its checkpoint.h5) or a checkpoint file"
    )


def add_data_arguments(parser: argparse.ArgumentParser, part_help: str) -> None:
    """Add --part with the help text `part_help`, the reader options, --workers, --precision and --quiet."""
    parser.add_argument("--part", choices=("train", "validation", "test", "all"), help=part_help)
    for name in (*READER_OPTIONS, "workers", "precision", "quiet"):
        add_option_argument(parser, name)


def add_option_argument(
    parser: argparse._ActionsContainer, name: str, help_text: str | None = None, **keywords: Any
) -> None:
    """Add the flag of the option `name`, with `help_text` in place of its own. `keywords` go to `add_argument`."""
    metadata = FIELDS[name].metadata
    keywords |= {"metavar": metadata["metavar"]} if metadata["metavar"] else {"action": "store_true"}
    parser.add_argument(format_flag(name), help=help_text or metadata["help"], **keywords)


def parse_data_arguments(arguments: argparse.Namespace) -> tuple[Any, ReaderOptions]:
    """Return the validated value of --data, or None, and the reader options."""
    values = validate_options({name: getattr(arguments, name) for name in (*READER_OPTIONS, "data")})
    return values.pop("data", None), ReaderOptions(**values)


def validate_output_path(output: str, checkpoints: Sequence[Checkpoint], *input_paths: str | None) -> Path:
    """Return --output as a path.

    Raise InputError if it is unwritable, or would overwrite a checkpoint, `input_paths`, or the data or the starting
    model of `checkpoints`.
    """
    from partrain.store.output_paths import validate_output_paths

    path = Path(os.path.expanduser(output))  # noqa: PTH111  Path raises an error for an unknown ~user.
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a directory" if path.is_dir() else f"the directory {path.parent} does not exist"
        raise InputError(f"Cannot write {path}: {cause}. Choose another --output.")
    validate_output_paths([path], _list_input_paths(checkpoints, input_paths))
    # An image can be named by a table, and an IDX label file is found beside its images, so neither is listed above.
    name = path.resolve().name
    is_sample_file = (mimetypes.guess_file_type(name)[0] or "").startswith("image/") or re.search(r"idx\d-\w+", name)
    if path.suffix == ".h5" or (is_sample_file and path.is_file()):
        raise InputError(f"Writing {path} could overwrite data or a checkpoint. Choose another --output.")
    return path


def plan_output_images(
    output: str, split: DatasetSplit, checkpoint: Checkpoint, *input_paths: str | None
) -> list[Path]:
    """Return a path STEM.png in the directory `output` for each sample of `split`, and create the directory.

    If stems repeat, every name starts with the directories that tell the samples apart, and a name that still repeats
    gets a number. Raise InputError if the files would join the data of `checkpoint` or `input_paths`, or replace a file
    that `encode_output_image` did not write.
    """
    from partrain.store.output_paths import validate_output_paths

    directory = Path(os.path.expanduser(output))  # noqa: PTH111  Path raises an error for an unknown ~user.
    paths = [directory / f"{stem}.png" for stem in _create_unique_stems([split.names[i] for i in split.index])]
    validate_output_paths(paths[:1], _list_input_paths([checkpoint], input_paths))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path in filter(os.path.lexists, paths):
            if not (path.is_file() and _has_output_marker(path)):
                raise InputError(f"Writing {path} would replace a file that is no result. Choose another --output.")
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}. Choose another --output.") from None
    return paths


def encode_output_image(pixels: NDArray[Any], palette: bytes = b"") -> bytes:
    """Return `pixels` as a PNG file that a later command may replace.

    They are RGB (height, width, 3), or (height, width) uint8 or uint16 values, which index `palette` if there is one.
    """
    from PIL import Image, PngImagePlugin

    buffer, metadata = io.BytesIO(), PngImagePlugin.PngInfo()
    metadata.add_text(*_OUTPUT_MARKER)
    image = Image.fromarray(pixels)
    if palette:
        image.putpalette(palette)
    image.save(buffer, "PNG", pnginfo=metadata, compress_level=1)
    return buffer.getvalue()


def _has_output_marker(path: Path) -> bool:
    with path.open("rb") as file:
        return "\0".join(_OUTPUT_MARKER).encode() in file.read(1024)


def _create_unique_stems(names: Sequence[str | int]) -> list[str]:
    """Return a file name without a suffix for each of `names`. No two are equal, even if case is ignored."""
    parts = [re.split(r"[/\\]", _IMAGE_SUFFIX.sub("", str(name)).replace("\0", "")) for name in names]
    start = -1
    if len({each[-1].casefold() for each in parts}) < len(parts):
        start = next((i for i, names in enumerate(zip(*parts, strict=False)) if len(set(names)) > 1), -1)
    stems, counts = [], Counter[str]()
    for each in parts:
        # File systems allow 255 bytes.
        stem = base = os.fsencode("-".join(filter(None, each[start:])))[-240:].decode(errors="ignore") or "image"
        while counts[stem.casefold()]:
            counts[base.casefold()] += 1
            stem = f"{base}-{counts[base.casefold()]}"
        counts[stem.casefold()] = 1
        stems.append(stem)
    return stems


def _list_input_paths(checkpoints: Sequence[Checkpoint], input_paths: Sequence[object]) -> list[str]:
    """Return the paths among `input_paths`, and those of the data and the starting model of `checkpoints`."""
    stored_paths = [checkpoint.settings.get(name) for checkpoint in checkpoints for name in PATH_OPTIONS]
    stored_paths += [checkpoint.origin.source for checkpoint in checkpoints if checkpoint.origin]
    return [name for name in (*input_paths, *stored_paths) if isinstance(name, str)]


def describe_selection(split_name: str, sample_count: int, source: str) -> str:
    """Return a phrase for the samples that --part selected from `source`."""
    selection = "all" if split_name == "all" else f"the {split_name} split"
    return f"{selection} of {source}: {format_count(sample_count, 'sample')}"
