"""Reads image and label arrays, from memory or from any file that supports slicing along the sample axis."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from partrain.data import axes, multilabel, storage
from partrain.data.limits import check_sample_shape
from partrain.data.preprocessing import ImageSurvey, InputRule, Preprocessing
from partrain.data.ragged import stack_ragged
from partrain.data.samples import RawSamples, Reader, ReadRequest, Source
from partrain.errors import InputError

_SPLIT_ALIASES = {"train": ("train",), "validation": ("val", "valid", "validation"), "test": ("test",), "all": ("",)}
_STEMS = (("x", "y"), ("images", "labels", "masks"))
"""The name of an array of images, then the names that its targets may have."""
_MAX_INFERRED_MASK_VALUES = 32
"""A target with more distinct values is more likely an image to regress on."""


class Sliceable(Protocol):
    """An array that is read in consecutive slices of its first axis, each once, so it may be a stream."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, chunk_slice: slice, /) -> NDArray[Any]: ...


class ArrayStream:
    """A `Sliceable` of `shape` and `dtype` whose bytes are read from `file` in C order."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.file, self.shape, self.dtype = file, shape, dtype

    def __getitem__(self, chunk_slice: slice) -> NDArray[Any]:
        shape = (chunk_slice.stop - chunk_slice.start, *self.shape[1:])
        size = math.prod(shape) * self.dtype.itemsize
        if len(content := self.file.read(size)) < size:
            raise EOFError(f"it ends before all {self.shape[0]:,} samples are read")
        # Reading on to the end also makes a compressed stream compare its checksum.
        if chunk_slice.stop == self.shape[0] and self.file.read(1):
            raise EOFError(f"it has extra bytes after its {self.shape[0]:,} samples")
        return np.frombuffer(content, self.dtype).reshape(shape)


def read_arrays(
    origin: str, x: Sliceable, y: Sliceable | None, request: ReadRequest, *, transpose: bool = False
) -> RawSamples:
    """Copy the images `x` into shared memory and read the labels `y`. `origin` names the source in messages.

    `transpose` swaps the height and width of every image.
    """
    if x.dtype.kind not in "buif":
        raise InputError(f"{origin}: the images have dtype {x.dtype}. They must be real numbers, all in one shape.")
    if not 2 <= len(x.shape) <= 4:
        raise InputError(
            f"{origin}: the images have the shape {x.shape}. They must be (samples, height, width), "
            "or have a channel axis first or last; 3D volumes are not supported."
        )
    sample_count, sample_shape = x.shape[0], x.shape[1:]
    if sample_count == 0:
        raise InputError(f"{origin} holds no samples.")
    if request.task != "segment" or not math.prod(sample_shape):
        check_sample_shape(origin, sample_shape)
    labels = None
    if y is not None and request.labelled:
        if y.shape[:1] != (sample_count,):
            raise InputError(f"{origin} has {sample_count:,} images, but labels of shape {y.shape}. Each needs one.")
        labels = multilabel.parse_lists(y[slice(0, sample_count)], request)
    chunks = (x[chunk_slice] for chunk_slice in storage.iterate_slices(sample_count, math.prod(sample_shape)))
    if transpose and len(sample_shape) == 2:
        chunks = (chunk.mT for chunk in chunks)
    if request.task == "segment" or (labels is not None and _are_masks(labels[:16], [sample_shape] * 16, request)):
        images = itertools.chain.from_iterable(chunks)
        masks = None if labels is None else list(labels)
        samples = _store_at_full_size(origin, images, [sample_shape] * sample_count, masks, request)
        return replace(samples, source_dtype=x.dtype)
    samples = store_chunks(origin, chunks, sample_count, lambda index: f"{origin}, sample {index:,}", request)
    return replace(samples, labels=labels, source_dtype=x.dtype)


def _are_masks(targets: Iterable[Any], image_shapes: Iterable[tuple[int, ...]], request: ReadRequest) -> bool:
    """Return whether the task is to be inferred, and `targets` have a few integer values in their images' sizes."""
    for target, image_shape in zip(targets if request.infers_task else (), image_shapes, strict=False):
        size = np.squeeze(target).shape
        if len(size) != 2 or size not in (image_shape[:2], image_shape[-2:]) or target.dtype.kind not in "buif":
            return False
        if len(values := np.unique(target)) > _MAX_INFERRED_MASK_VALUES or (values % 1).any():
            return False
    if request.infers_task:
        request.add_note("The task is inferred to be segment, because the targets are masks of integers (--task).")
    return request.infers_task


def _store_at_full_size(
    origin: str,
    images: Iterable[NDArray[Any]],
    shapes: Sequence[tuple[int, ...]],
    masks: Sequence[NDArray[Any]] | None,
    request: ReadRequest,
) -> RawSamples:
    """Return samples for segmentation from `images`, which have `shapes` and are not resized, and their `masks`."""
    from partrain.data.masks import attach_masks

    if shape := next((shape for shape in shapes if len(shape) not in (2, 3) or not all(shape)), None):
        raise InputError(f"{origin}: an image has the shape {shape}. Segmentation needs a height and a width.")
    # The notes would name every size.
    layouts = {shape: axes.infer_image_layout(origin, shape, replace(request, notes=[])) for shape in set(shapes)}
    channel_counts, heights, widths = zip(*(layouts[shape].shape for shape in shapes), strict=True)

    def convert_image(index: int, image: NDArray[Any]) -> NDArray[Any]:
        if image.dtype.kind not in "buif":
            raise InputError(f"{origin}, sample {index:,}: the image has dtype {image.dtype}. It must be real numbers.")
        batch = layouts[image.shape].to_channels_first(image)
        return np.asarray(storage.narrow_dtype(batch, lambda _: f"{origin}, sample {index:,}")[0])

    arrays = itertools.starmap(convert_image, enumerate(images))
    first_array = next(arrays)
    height, width = statistics.median_high(heights), statistics.median_high(widths)
    survey = ImageSurvey(len(shapes), height, width, max(channel_counts), 8 * first_array.itemsize, has_masks=True)
    shape = request.reference.shape if request.reference else request.select_crop_shape(survey)
    if count := next(
        (count for count in channel_counts if count != shape.channels and (count, shape.channels) != (1, 3)), 0
    ):
        raise InputError(f"{origin} has images of {count} channels, but the model's input has {shape.channels}.")
    sizes = list(zip(heights, widths, strict=True))
    ragged = stack_ragged(origin, shape.channels, sizes, itertools.chain([first_array], arrays))
    preprocessing = Preprocessing(
        shape, 8 * ragged.values.itemsize, maps_axis=layouts[shapes[0]].maps_axis, survey=survey
    )
    samples = RawSamples(origin, ragged.create_previews(), None, preprocessing, full_images=ragged)
    return samples if masks is None else attach_masks(samples, [np.asarray(mask) for mask in masks], request)


def store_chunks(
    origin: str, chunks: Iterator[NDArray[Any]], sample_count: int, locate: Callable[[int], str], request: ReadRequest
) -> RawSamples:
    """Return the images in `chunks`, `sample_count` at most, resized if `request` requires it, and without labels.

    A chunk is (samples, values) or has the axes of an image after the first. `locate` names a sample in messages.
    """
    first_chunk, reference = next(chunks), request.reference
    if is_flat := first_chunk.ndim == 2:
        layout = axes.infer_flat_layout(origin, first_chunk, request)
    else:
        layout = axes.infer_image_layout(origin, first_chunk.shape[1:], request)
    chunks = map(layout.to_channels_first, itertools.chain([first_chunk], chunks))
    channels, height, width = layout.shape
    if reference:
        survey, selected, depth = reference.survey, None, reference.depth
        rule = InputRule(reference.shape, reference.resize_rule)
        can_repeat_channel = reference.resize and survey is not None and survey.channels == 1
    else:
        depth = 8 * storage.narrow_dtype(first_chunk, locate).itemsize
        survey = ImageSurvey(sample_count, height, width, channels, depth)
        selected = request.select_input(survey) if request.select_input else None
        rule = selected or InputRule(request.shape or layout.shape)
        can_repeat_channel = selected is not None
    if (shape := rule.shape) != layout.shape:
        has_channels = shape.channels == channels or (can_repeat_channel and (channels, shape.channels) == (1, 3))
        if not has_channels or (reference and not reference.resize):
            shape_origin = "the model's input is" if selected else "--shape is"
            raise InputError(
                f"{origin}: the samples are {layout.shape}, but "
                f"{'the training samples are' if reference else shape_origin} {shape}. Resize the samples."
            )
        check_sample_shape(origin, shape)
        # Chunks must stay small after resizing too.
        chunks = (chunk[part] for chunk in chunks for part in storage.iterate_slices(len(chunk), shape.size))
        if shape[1:] != (height, width):
            from partrain.data.resizing import resize_samples

            request.add_note(f"Samples of {layout.shape} are {rule.resize_rule.describe_effect(shape)}.")
            # Version 1 resizes 16-bit integers to floats.
            depth = depth if request.reader_version > 1 else 32
            chunks = (resize_samples(chunk, shape, rule.resize_rule, depth) for chunk in chunks)
        chunks = (np.broadcast_to(chunk, (len(chunk), *shape)) for chunk in chunks)
    images = storage.concatenate_chunks(
        origin, chunks, sample_count, locate, lambda done: request.progress(f"Reading {origin}", done, sample_count)
    )
    preprocessing = Preprocessing(
        shape,
        depth=8 * images.itemsize,
        resize=shape != layout.shape or selected is not None,
        maps_axis=layout.maps_axis,
        flat_maps_axis=layout.maps_axis if is_flat else None,
        resize_rule=rule.resize_rule,
        survey=survey,
    )
    return RawSamples(origin, images, None, preprocessing)


def read_memory(x: Any, y: Any, request: ReadRequest) -> RawSamples:
    """Read the images `x` and the labels `y`, which may be None: anything that NumPy converts to arrays."""
    if isinstance(x, list | tuple) and len({image.shape for image in x if isinstance(image, np.ndarray)}) > 1:
        x, masks = list(map(np.asarray, x)), list(map(np.asarray, y)) if y is not None and request.labelled else None
        if masks is not None and len(masks) != len(x):
            raise InputError(f"x has {len(x):,} images, but y has {len(masks):,} targets. Each image needs one.")
        shapes = [image.shape for image in x]
        if request.task == "segment" or (masks and _are_masks(masks[:16], shapes, request)):
            return _store_at_full_size("(x, y)" if masks else "x", x, shapes, masks, request)
    try:
        images, labels = np.asarray(x), None if y is None else multilabel.to_label_array(y)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"x and y must be arrays, with all samples in one shape ({error}).") from None
    if request.reference and request.reference.mask_format:
        channels = (request.reference.survey or request.reference.shape).channels
        has_channel_axis = images.ndim == 3 and (images.shape[2] == channels or 1 < channels == len(images))
        if images.ndim == 2 or has_channel_axis:
            images = images[None]
            labels = labels if labels is None or labels.shape[:1] == (1,) else labels[None]
    elif request.reference and images.shape[1:] != ((shape := request.reference.shape).size,):
        is_single_sample = images.shape in ((shape.size,), shape, (*shape[1:], shape.channels))
        if is_single_sample or (1, *images.shape) == shape:
            images = images[None]
            labels = labels if labels is None or labels.shape[:1] == (1,) else labels[None]
    return read_arrays("(x, y)" if y is not None else "x", images, labels, request)


def create_named_source(origin: str, names: Collection[str], reader: Callable[[str, str | None], Reader]) -> Source:
    """Group a file's array `names` into splits. `reader` takes the names of a split's image and label arrays."""
    original_names = {name.lower(): name for name in names}
    source = {}
    for split_name, aliases in _SPLIT_ALIASES.items():
        for alias, stems, template in itertools.product(aliases, _STEMS, ("{0}_{1}", "{1}_{0}")):
            x, *ys = (original_names.get(template.format(stem, alias).strip("_")) for stem in stems)
            if x:
                source[split_name] = reader(x, next(filter(None, ys), None))
    if len(names) == 1 and not source:
        source["all"] = reader(next(iter(names)), None)
    if not source:
        raise InputError(
            f"{origin} holds {', '.join(list(names)[:8]) or 'no arrays'}. Name its arrays x and y; "
            "or x_train, y_train, x_test and y_test; or train_images, train_labels and so on."
        )
    if "all" in source and len(source) > 1:
        if "train" in source:
            raise InputError(f"{origin} holds both x and x_train. Remove one of the two.")
        source = {"train": source.pop("all")} | source
    return source
