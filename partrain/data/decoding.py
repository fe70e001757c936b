"""Reads a sequence of images: surveys them, selects their common shape, and decodes them in threads."""

import contextlib
import itertools
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from partrain.data import storage
from partrain.data.images import (
    DTYPES,
    DecodeReport,
    ImageInput,
    PixelFormat,
    decode_image,
    decode_images,
    read_metadata,
)
from partrain.data.limits import check_sample_shape
from partrain.data.masks import MaskInput, attach_masks, decode_mask
from partrain.data.preprocessing import ImageSurvey, InputRule, Preprocessing, ResizeRule
from partrain.data.ragged import RaggedArray, allocate_ragged, join_arrays
from partrain.data.samples import RawSamples, ReadRequest
from partrain.errors import InputError
from partrain.shapes import Shape
from partrain_workers import system

LONGEST_SIDE = 128
"""Larger images shrink to this, unless --shape or the model says otherwise."""
_PROBE_FILE_COUNT = 64
_MIN_PIXELS_FOR_THREADS = 96 * 96
"""Decoding a smaller image mostly holds the interpreter lock, so threads would only contend for it."""
_MAX_PIXELS_FOR_THREADS = 2**24
_MAX_THREAD_COUNT = 16


def read_images(
    origin: str,
    images: Sequence[ImageInput],
    request: ReadRequest,
    labels: NDArray[Any] | None = None,
    *,
    masks: Sequence[MaskInput] | None = None,
    names: Sequence[str | int] | None = None,
    groups: Sequence[str] | None = None,
    columns: Mapping[str, Sequence[str]] | None = None,
    line_numbers: Sequence[int] | None = None,
) -> RawSamples:
    """Decode `images` into one (samples, channels, height, width) array. `origin` names their source in messages.

    For segmentation, which `masks` imply, the images keep their sizes instead.
    `labels`, `masks`, `names`, `groups`, `line_numbers` and each of `columns` have one entry per image. Raise
    InputError that lists all undecodable images, or with `skip_invalid_images` drop them and their entries.
    """
    if len(images) == 0:
        raise InputError(f"{origin} holds no samples.")
    if labels is not None and labels.shape[:1] != (len(images),):
        raise InputError(f"There are {len(images):,} images, but labels of shape {labels.shape}. Each image needs one.")
    paths = [
        os.fspath(image)
        if isinstance(image, str | os.PathLike)
        else f"{origin}, image {index if names is None else names[index]}"
        for index, image in enumerate(images)
    ]
    if names is None:
        names = paths if all(isinstance(image, str | os.PathLike) for image in images) else range(len(images))

    has_masks = masks is not None or request.task == "segment"

    def decode(preprocessing: Preprocessing) -> tuple[NDArray[Any] | RaggedArray | None, DecodeReport]:
        if has_masks:
            return _decode_at_full_size(origin, images, masks, preprocessing, request)
        return _decode_all(origin, images, paths, preprocessing, request)

    if request.reference:
        preprocessing = request.reference
    else:
        survey = replace(_survey_images(origin, images, paths, request.reader_version), has_masks=has_masks)
        preprocessing = _select_preprocessing(survey, request)
    pixels, report = decode(preprocessing)
    # The survey read only some of the files. If another has color or more bits, all are read again to keep that.
    if not request.reference and report.pixel_formats:
        channels, depth = _merge_pixel_formats(report.pixel_formats)
        if (channels, depth) != (survey.channels, survey.depth):
            survey, previous = replace(survey, channels=channels, depth=depth), preprocessing
            preprocessing = _select_preprocessing(survey, request)
            if preprocessing != replace(previous, survey=survey):
                del pixels
                pixels, report = decode(preprocessing)
    if pixels is None or (report.errors and not request.options.skip_invalid_images):
        raise _create_decode_error(origin, paths, report.errors)
    _check_common_scale(origin, report.pixel_formats, preprocessing, request)
    _add_notes(origin, paths, preprocessing, report, request)

    is_valid = [index not in report.errors for index in range(len(images))]

    def select_valid[T](values: Sequence[T]) -> Sequence[T]:
        return list(itertools.compress(values, is_valid)) if report.errors else values

    is_resized = report.resized_count > 0 or preprocessing.resize
    samples = RawSamples(
        origin,
        pixels.create_previews() if isinstance(pixels, RaggedArray) else pixels,
        labels[is_valid] if labels is not None and report.errors else labels,
        replace(preprocessing, resize=is_resized),
        paths=select_valid(paths),
        line_numbers=None if line_numbers is None else select_valid(line_numbers),
        names=select_valid(names),
        groups=None if groups is None else select_valid(groups),
        columns={name: select_valid(cells) for name, cells in (columns or {}).items()},
        full_images=pixels if isinstance(pixels, RaggedArray) else None,
    )
    return samples if masks is None else attach_masks(samples, select_valid(masks), request)


def _survey_images(origin: str, images: Sequence[ImageInput], paths: Sequence[str], reader_version: int) -> ImageSurvey:
    """Return the median size and the common channel count and bit depth of evenly spaced `images`."""
    probe_count = min(len(images), _PROBE_FILE_COUNT)
    headers, errors = [], {}
    # The second pass is for when none of the evenly spaced images is valid.
    for indices in ([index * len(images) // probe_count for index in range(probe_count)], range(len(images))):
        for index in indices:
            if isinstance(header := read_metadata(images[index], reader_version), str):
                errors[index] = header
            else:
                headers.append(header)
        if headers:
            pixel_formats, heights, widths = zip(*headers, strict=True)
            channels, depth = _merge_pixel_formats(Counter(pixel_formats))
            height, width = statistics.median_high(heights), statistics.median_high(widths)
            ratios = [rows / columns for rows, columns in zip(heights, widths, strict=True)]
            median_ratio = statistics.median_high(ratios)
            uniform_count = sum(abs(ratio / median_ratio - 1) <= 0.05 for ratio in ratios)
            return ImageSurvey(len(images), height, width, channels, depth, uniform_count >= 0.9 * len(ratios))
    raise _create_decode_error(origin, paths, errors)


def _merge_pixel_formats(counts: Counter[PixelFormat]) -> tuple[int, int]:
    """Return the channel count and bit depth for images whose formats occur `counts` times."""
    channels = statistics.median_high(pixel_format.channels for pixel_format in counts.elements())
    # Gray images join color ones. Any other channel count is an error in the images that differ from the majority.
    compatible_counts = (1, 3) if channels in (1, 3) else (channels,)
    formats = [pixel_format for pixel_format in counts if pixel_format.channels in compatible_counts]
    channels = max(pixel_format.channels for pixel_format in formats)
    # Programs declare a fourth band, such as near infrared, as opacity. It is kept if every image has one.
    has_extra_band = all(other.alpha != "none" and other.channels == channels for other in formats) and any(
        other.alpha == "varying" for other in formats
    )
    return channels + has_extra_band, max(pixel_format.depth for pixel_format in formats)


def _check_common_scale(
    origin: str, formats: Counter[PixelFormat], preprocessing: Preprocessing, request: ReadRequest
) -> None:
    """Raise InputError if images of `formats` cannot share the scale of `preprocessing.depth`."""
    depths = {pixel_format.depth for pixel_format in formats}
    if preprocessing.depth < 32:
        is_mixed = 32 in depths
    else:
        # Among signed or rescaled images, some happen to fit 16 bits. Among floats, they would be on another scale.
        has_floats = any(pixel_format.is_float for pixel_format in formats) or request.reader_version == 1
        is_mixed = 8 in depths or (16 in depths and has_floats)
    if is_mixed:
        raise InputError(
            f"{origin}: unsigned integers, and floats or signed integers, have no common scale, but these images and "
            "the training samples include both. Pass all samples in one way: as arrays, or as images of one kind."
        )


def _select_preprocessing(survey: ImageSurvey, request: ReadRequest) -> Preprocessing:
    if survey.has_masks:
        return Preprocessing(request.select_crop_shape(survey), survey.depth, survey=survey)
    selected = request.select_input(survey) if request.select_input else None
    scale = min(1, LONGEST_SIDE / max(survey.height, survey.width))
    shape = Shape(survey.channels, *(max(1, round(side * scale)) for side in (survey.height, survey.width)))
    rule = selected or InputRule(request.options.shape or shape)
    return Preprocessing(rule.shape, survey.depth, selected is not None, resize_rule=rule.resize_rule, survey=survey)


def _decode_all(
    origin: str,
    images: Sequence[ImageInput],
    paths: Sequence[str],
    preprocessing: Preprocessing,
    request: ReadRequest,
) -> tuple[NDArray[Any] | None, DecodeReport]:
    """Return the valid `images` in shared memory, if any, and a report whose `errors` has the indices of the others."""
    shape, survey = preprocessing.shape, preprocessing.survey
    check_sample_shape(origin, shape)
    pixel_count = max(survey.height * survey.width if survey else 0, shape.height * shape.width)
    # New images may be much larger than the training images, and a JPEG has about 4 pixels for each byte.
    if request.reference and isinstance(images[0], str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):
            pixel_count = max(pixel_count, 4 * os.path.getsize(images[0]))  # noqa: PTH202
    chunk_slices = list(storage.iterate_slices(len(images), pixel_count * shape.channels))
    # A Pillow image loads lazily, which is not thread-safe, and may be in the sequence twice.
    is_parallel = len(chunk_slices) > 1 and pixel_count >= _MIN_PIXELS_FOR_THREADS and not hasattr(images[0], "mode")
    decode = partial(decode_images, images, preprocessing=preprocessing, reader_version=request.reader_version)
    report = DecodeReport()

    def iterate_chunks(results: Iterator[tuple[NDArray[Any], DecodeReport]]) -> Iterator[NDArray[Any]]:
        for chunk_slice, (chunk, chunk_report) in zip(chunk_slices, results, strict=True):
            report.update(chunk_report)
            request.progress(f"Reading {origin}", chunk_slice.stop, len(images))
            if len(chunk):
                yield chunk

    def locate(sample_index: int) -> str:
        return [path for index, path in enumerate(paths) if index not in report.errors][sample_index]

    with _start_threads(is_parallel) as map_chunks:
        chunks = iterate_chunks(map_chunks(decode, chunk_slices))
        if (first_chunk := next(chunks, None)) is None:
            return None, report
        return storage.concatenate_chunks(origin, itertools.chain([first_chunk], chunks), len(images), locate), report


def _decode_at_full_size(
    origin: str,
    images: Sequence[ImageInput],
    masks: Sequence[MaskInput] | None,
    preprocessing: Preprocessing,
    request: ReadRequest,
) -> tuple[RaggedArray | None, DecodeReport]:
    """Like `_decode_all`, without resizing. With `skip_invalid_images`, an image is invalid if its mask is."""
    report, sizes, version = DecodeReport(), {}, request.reader_version
    for index, image in enumerate(images):
        if isinstance(header := read_metadata(image, version), str):
            report.errors[index] = header
        elif (
            masks
            and request.options.skip_invalid_images
            and isinstance(cause := decode_mask(masks[index], version), str)
        ):
            report.errors[index] = f"its mask: {cause}"
        else:
            sizes[index] = header[1:]
    ragged = allocate_ragged(origin, preprocessing.shape.channels, list(sizes.values()), DTYPES[preprocessing.depth])

    def decode(index: int, sample: NDArray[Any]) -> DecodeReport:
        image_report = DecodeReport()
        if cause := decode_image(images[index], sample, ResizeRule(), version, image_report):
            image_report.errors[index] = cause
        return image_report

    # Each thread holds a second copy of its image, so large images are decoded one at a time.
    is_parallel = all(height * width <= _MAX_PIXELS_FOR_THREADS for height, width in sizes.values())
    with _start_threads(is_parallel and not hasattr(images[0], "mode")) as map_images:
        for index, image_report in zip(sizes, map_images(decode, sizes, ragged) if sizes else (), strict=True):
            report.update(image_report)
            request.progress(f"Reading {origin}", index + 1, len(images))
    if len(report.errors) == len(images):
        return None, report
    if report.errors.keys() & sizes.keys():
        ragged = join_arrays(
            origin, [array for index, array in zip(sizes, ragged, strict=True) if index not in report.errors]
        )
    return ragged, report


@contextlib.contextmanager
def _start_threads(is_parallel: bool) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a function like `map`, which runs on all cores if `is_parallel`."""
    thread_count = min(system.count_cores(), _MAX_THREAD_COUNT) if is_parallel else 1
    executor = ThreadPoolExecutor(thread_count)
    try:
        # The bounded buffer keeps decoded images from accumulating while a slow disk stores them.
        yield partial(executor.map, buffersize=4 * thread_count) if thread_count > 1 else map
    finally:
        executor.shutdown(cancel_futures=True)


def _create_decode_error(origin: str, paths: Sequence[str], errors: Mapping[int, str]) -> InputError:
    listing = "\n  ".join(f"{paths[index]} cannot be decoded ({errors[index]})" for index in sorted(errors))
    if len(paths) == 1:
        return InputError(f"{listing}. Replace it, or save it again as PNG or JPEG.")
    remedy = "Replace them" if len(errors) == len(paths) else "Replace or remove them, or pass --skip-invalid-images"
    return InputError(f"{origin} has invalid images, {len(errors):,} of {len(paths):,}. {remedy}:\n  {listing}")


def _add_notes(
    origin: str, paths: Sequence[str], preprocessing: Preprocessing, report: DecodeReport, request: ReadRequest
) -> None:
    """Add a note to `request` for each way in which the samples differ from their files."""
    shape, depth = preprocessing.shape, preprocessing.depth
    for index, cause in report.errors.items():
        request.add_note(f"{paths[index]} cannot be decoded ({cause}), and is skipped.")
    if report.resized_count:
        verb = "is" if report.resized_count == 1 else "are"
        subject = origin if paths[0] == origin else f"{report.resized_count:,} of the images in {origin}"
        option = "" if request.reference else " (--shape)"
        request.add_note(f"{subject} {verb} {preprocessing.resize_rule.describe_effect(shape)}{option}.")
    if shape.channels in (1, 3) and any(other.channels == 4 - shape.channels for other in report.pixel_formats):
        request.add_note("Gray images are read as color." if shape.channels == 3 else "Color images are read as gray.")
    if shape.channels not in (1, 3) and not request.reference:
        request.add_note(f"Each of the images' {shape.channels} bands or pages is a channel.")
    if depth < 32 and any(pixel_format.depth != depth for pixel_format in report.pixel_formats):
        request.add_note(f"Images of 8 and 16 bits are all scaled to {depth} bits.")
    if report.animated_count:
        request.add_note(f"Only the first frame is read of {report.animated_count:,} of the images in {origin}.")
