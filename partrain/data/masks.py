"""Converts segmentation masks to class indices, and back."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partrain.data.image_formats import BandImage
from partrain.data.images import ImageInput, describe_error, open_upright
from partrain.data.preprocessing import IGNORED_CLASS, MaskFormat
from partrain.data.ragged import allocate_ragged
from partrain.data.samples import RawSamples, ReadRequest, format_names
from partrain.data.storage import iterate_slices
from partrain.errors import InputError

type MaskInput = ImageInput | NDArray[Any]
"""An image, or an array of (height, width) with an optional channel axis first or last."""
type _Mode = Literal["gray", "palette", "rgb"]

_GRAY = 0x010101
"""A gray level times this is its color."""
_MAX_LISTED_ERRORS = 10


class _Legend(NamedTuple):
    """The distinct values of one mask. Its pixels are stored as indices into these lists."""

    mode: _Mode
    values: list[int]
    """As `MaskFormat.values`."""
    colors: list[int]
    """As 0xRRGGBB, or -1 for a gray level outside 0..255."""
    counts: NDArray[np.int64]
    is_thresholded: bool


def attach_masks(samples: RawSamples, masks: Sequence[MaskInput], request: ReadRequest) -> RawSamples:
    """Return `samples`, which have `full_images`, with one of `masks` each. Raise InputError for invalid ones."""
    assert samples.full_images is not None
    sizes = [(height, width) for height, width in samples.full_images.sizes.tolist()]
    ragged = allocate_ragged(samples.origin, 1, sizes, np.uint8)

    def locate(index: int) -> str:
        mask = masks[index]
        return os.fspath(mask) if isinstance(mask, str | os.PathLike) else f"The mask of {samples.locate(index)}"

    legends, errors = [], []
    for index, (mask, (height, width)) in enumerate(zip(masks, sizes, strict=True)):
        if isinstance(decoded := decode_mask(mask, request.reader_version), str):
            errors.append(f"{locate(index)} cannot be read as a mask ({decoded})")
        elif (size := decoded[0].shape) != (height, width):
            errors.append(f"{locate(index)} is {size[0]}x{size[1]}, but {samples.locate(index)} is {height}x{width}")
        else:
            ragged[index][0], legend = decoded
            legends.append(legend)
        request.progress(f"Reading the masks of {samples.origin}", index + 1, len(masks))
    if errors:
        raise InputError(
            f"{samples.origin} has invalid masks, {len(errors):,} of {len(masks):,}. Each must have its image's height "
            "and width, and one value per class. Correct them, or remove them with their images:\n  "
            + "\n  ".join(errors[:_MAX_LISTED_ERRORS])
        )
    if thresholded := [locate(index) for index, legend in enumerate(legends) if legend.is_thresholded]:
        request.add_note(
            f"Black and white masks with blurred edges are thresholded at 128: {format_names(thresholded)}."
        )

    mask_format = request.reference.mask_format if request.reference else _infer_format(samples, legends, request)
    assert mask_format is not None
    counts = np.zeros((len(masks), IGNORED_CLASS + 1), np.int64)
    for index, legend in enumerate(legends):
        table = _map_to_classes(locate(index), legend, mask_format, request.options.ignore_index)
        np.add.at(counts[index], table, legend.counts)
        pixels = ragged[index].reshape(-1)
        for chunk_slice in iterate_slices(len(pixels), 1):
            pixels[chunk_slice] = table.take(pixels[chunk_slice])
    if not counts[:, :IGNORED_CLASS].any():
        raise InputError(f"{samples.origin}: every pixel of the masks has the ignored value. Check --ignore-index.")
    preprocessing = replace(
        samples.preprocessing, mask_format=mask_format, label_type="str" if mask_format.mode == "rgb" else "int"
    )
    return replace(
        samples, labels=counts[:, : len(mask_format.values)].copy(), masks=ragged, preprocessing=preprocessing
    )


def write_mask(file: str | os.PathLike[str] | IO[bytes], class_indices: NDArray[Any], mask_format: MaskFormat) -> None:
    """Write the (height, width) `class_indices` to `file` as a PNG with the values and palette of `mask_format`."""
    image = Image.fromarray(mask_format.to_values(class_indices))
    if mask_format.mode == "palette":
        colors = dict(zip(mask_format.values, mask_format.palette, strict=True))
        image.putpalette(b"".join(colors.get(value, 0).to_bytes(3) for value in range(256)))
    image.save(file, "PNG")


def decode_mask(mask: MaskInput, reader_version: int) -> tuple[NDArray[np.uint8], _Legend] | str:
    """Return the (height, width) pixels of `mask` as indices into its legend, or why it is not a mask."""
    try:
        image = (
            BandImage(_move_bands_first(mask)) if isinstance(mask, np.ndarray) else open_upright(mask, reader_version)
        )
        is_lossy, palette = getattr(image, "format", None) in ("JPEG", "MPO"), None
        if isinstance(image, BandImage):
            mode, values = _merge_bands(*image[:2])
        elif image.mode == "P":
            mode, values, palette = "palette", np.asarray(image), bytes(image.getpalette() or ()).ljust(768, b"\0")
        else:
            image = image if image.mode in ("L", "LA", "RGBA") else image.convert("L" if image.mode == "1" else "RGB")
            mode, values = _merge_bands(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), image.mode[-1] == "A")

        distinct, counts = _count_values(values)
        is_blurred = (is_lossy and len(distinct) > 1) or (len(distinct) > 16 and _has_blurred_edges(values, distinct))
        if is_blurred:
            extreme_count = counts[(distinct < 32) | (distinct > 223)].sum()
            if mode != "gray" or not 127 < distinct[-1] <= 255 or extreme_count < 0.8 * values.size:
                raise ValueError(
                    f"it was {'saved as JPEG' if is_lossy else 'interpolated'}, so it has {len(distinct):,} values: "
                    "save masks as PNG, and resize them with nearest-neighbor sampling"
                )
            values = (values > 127) * np.uint8(255)
            distinct, counts = _count_values(values)
        if len(distinct) > IGNORED_CLASS + 1:
            raise ValueError(f"it has {len(distinct):,} values, and the limit is {IGNORED_CLASS} classes")
    except Exception as error:
        return describe_error(error)

    indices = np.empty(values.shape, np.uint8)
    for rows in iterate_slices(*values.shape):
        indices[rows] = np.searchsorted(distinct, values[rows])
    numbers = list(map(int, distinct))
    if palette:
        colors = [int.from_bytes(palette[3 * number : 3 * number + 3]) for number in numbers]
    else:
        colors = numbers if mode == "rgb" else list(map(_convert_gray, numbers))
    return indices, _Legend(mode, numbers, colors, counts, is_blurred)


def _convert_gray(level: int) -> int:
    return level * _GRAY if 0 <= level <= 255 else -1


def _move_bands_first(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise ValueError(f"it has the shape {array.shape} and dtype {array.dtype}, not integers of (height, width)")
    return array[None] if array.ndim == 2 else array.transpose(2, 0, 1) if array.shape[2] < len(array) else array


def _merge_bands(bands: NDArray[Any], has_alpha: bool) -> tuple[_Mode, NDArray[Any]]:
    """Return the (bands, height, width) `bands` as one integer per pixel, which is a gray level or a color."""
    if bands.dtype.kind == "f" and not (np.isfinite(bands) & (bands == bands.round())).all():
        raise ValueError("it has values that are not integers")
    bands = bands.astype(np.uint8) if bands.dtype == bool else bands
    if has_alpha:
        bands, alpha = bands[:-1] * (bands[-1:] > 0), bands[-1:]
        # Annotation tools paint on a transparent layer, and black paint differs from it only in opacity.
        if alpha.any() and not alpha.all() and not bands.any():
            bands = alpha
    if len(bands) in (1, 3) and (bands[1:] == bands[0]).all():
        return "gray", bands[0]
    if len(bands) != 3 or bands.min() < 0 or bands.max() > 255:
        raise ValueError(f"its {len(bands)} channels are not 8-bit colors: store one class index per pixel")
    red, green, blue = bands.astype(np.int32)
    return "rgb", red << 16 | green << 8 | blue


def _count_values(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the sorted distinct `values` and how often each occurs."""
    if values.dtype != np.uint8:
        return np.unique(values, return_counts=True)
    counts = np.sum(
        [np.bincount(values[rows].ravel(), minlength=256) for rows in iterate_slices(*values.shape)], axis=0
    )
    return np.flatnonzero(counts).astype(np.uint8), counts[counts > 0]


def _has_blurred_edges(values: NDArray[Any], distinct: NDArray[Any]) -> bool:
    """Return whether `values` is mostly uniform regions, although most of its `distinct` values fill no 2x2 block."""
    corner = values[1:, 1:]
    is_uniform = (corner == values[:-1, 1:]) & (corner == values[1:, :-1]) & (corner == values[:-1, :-1])
    return bool(2 * is_uniform.sum() > corner.size and 2 * len(np.unique(corner[is_uniform])) < len(distinct))


def _infer_format(samples: RawSamples, legends: list[_Legend], request: ReadRequest) -> MaskFormat:
    """Return the format of the training masks, whose distinct values are in `legends`."""
    modes = {legend.mode for legend in legends}
    pairs = {
        pair
        for legend in legends
        if legend.mode == "palette"
        for pair in zip(legend.values, legend.colors, strict=True)
    }
    palette = dict(pairs)
    colors = {color for legend in legends for color in legend.colors}
    are_gray = all(color < 0 or color == (color & 255) * _GRAY for color in colors)
    # Programs that optimize PNG files give each one its own palette, in which only the colors identify the classes.
    mode: _Mode
    if "rgb" not in modes and len(palette) == len(pairs) and (modes == {"palette"} or not are_gray):
        mode, value_sets = "palette", [set(legend.values) for legend in legends]
    elif are_gray:
        mode = "gray"
        value_sets = [
            set(legend.values) if legend.mode == "gray" else {color & 255 for color in legend.colors}
            for legend in legends
        ]
    else:
        mode, value_sets = "rgb", [set(legend.colors) for legend in legends]
    values = sorted(set().union(*value_sets))

    ignored = request.options.ignore_index
    if ignored is not None:
        ignored = _convert_gray(ignored) if mode == "rgb" and ignored <= 255 else ignored
        if ignored not in values:
            request.add_note(f"No mask of {samples.origin} has --ignore-index {request.options.ignore_index}.")
    elif values == [0, 1, 255] and not any({1, 255} <= value_set for value_set in value_sets):
        first, second = (
            samples.locate([value in value_set for value_set in value_sets].index(True)) for value in (1, 255)
        )
        raise InputError(
            f"The mask of {first} has the foreground value 1, but that of {second} has 255. "
            "Save them alike, or pass --ignore-index 255."
        )
    elif (
        mode != "rgb"
        and len(values) > 2
        and (values[0] < 0 or (values[-1] == 255 and values[-2] < max(32, 2 * len(values))))
    ):
        ignored = values[0] if values[0] < 0 else 255
        request.add_note(f"The mask value {ignored} is inferred to mark unlabelled pixels (--ignore-index).")
    values = [value for value in values if value != ignored]
    if not 2 <= len(values) <= IGNORED_CLASS or values[0] < 0 or (mode != "rgb" and values[-1] >= 2**16):
        raise InputError(
            f"The masks of {samples.origin} have the values {format_names(values, 5) or 'none'}. Apart from "
            f"--ignore-index, training needs 2 to {IGNORED_CLASS} classes, as colors or as values from 0 to 65,535."
        )
    class_colors = [palette.get(value, _convert_gray(value)) for value in values] if mode == "palette" else []
    return MaskFormat(mode, tuple(values), ignored, tuple(class_colors))


def _map_to_classes(
    origin: str, legend: _Legend, mask_format: MaskFormat, ignore_index: int | None
) -> NDArray[np.uint8]:
    """Return the class index of each entry of `legend`. Either its values or its colors identify the classes."""
    mode, palette = mask_format.mode, mask_format.palette
    by_value = {value: index for index, value in enumerate(mask_format.values)}
    if mask_format.ignored_value is not None:
        by_value[mask_format.ignored_value] = IGNORED_CLASS
    if ignore_index is not None:
        by_value[_convert_gray(ignore_index) if mode == "rgb" and ignore_index <= 255 else ignore_index] = IGNORED_CLASS
    if mode == "palette":
        by_color = {color: by_value[value] for color, value in zip(palette, mask_format.values, strict=True)}
    else:
        by_color = by_value if mode == "rgb" else {_convert_gray(value): index for value, index in by_value.items()}

    readings = [[by_color.get(color, -1) if color >= 0 else -1 for color in legend.colors]]
    if "rgb" not in (mode, legend.mode):
        indices = [by_value.get(value, -1) for value in legend.values]
        has_same_palette = mode == "palette" and all(
            index in (-1, IGNORED_CLASS) or palette[index] == color
            for index, color in zip(indices, legend.colors, strict=True)
        )
        readings.insert(0 if legend.mode == "gray" or has_same_palette else 1, indices)
    for reading in readings:
        if -1 not in reading:
            return np.array(reading, np.uint8)
    value = legend.values[readings[0].index(-1)]
    raise InputError(
        f"{origin} has the value {f'#{value:06x}' if legend.mode == 'rgb' else value}, which no training mask has. "
        f"Correct it, or pass --ignore-index {value}."
    )
