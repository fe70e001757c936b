"""Converts a source's labels to class indices or regression targets."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data import multilabel, storage
from partrain.data.limits import MAX_CLASSES, check_sample_shape
from partrain.data.preprocessing import LabelType, Preprocessing
from partrain.data.samples import RawSamples, ReadRequest
from partrain.errors import InputError
from partrain.shapes import Shape

_LABEL_TYPES: dict[str, LabelType] = {"i": "int", "u": "int", "f": "float", "b": "bool"}


class UnlabelledError(InputError):
    """Labels were requested from samples that have none."""


def parse_number(text: str) -> float | None:
    """Return `text` as a finite float, or None if it is not one."""
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and text.isascii() and "_" not in text else None


def infer_classes(samples: RawSamples, request: ReadRequest) -> tuple[tuple[str, ...], Preprocessing]:
    """Return the class names of the training `samples` in output order, and their completed preprocessing.

    For regression there are no classes, and the preprocessing has a `target_shape`.
    """
    if mask_format := samples.preprocessing.mask_format:
        return tuple(map(mask_format.format_value, mask_format.values)), samples.preprocessing
    labels, options = _normalize_labels(samples), request.options
    if multilabel.is_multilabel(samples, labels, request):
        return _infer_label_names(samples, labels)
    if options.task == "regress" or (options.task is None and options.loss == "mse" and not _are_class_labels(labels)):
        return (), replace(samples.preprocessing, target_shape=Shape(*_get_regression_targets(samples).shape[1:]))
    labels = _get_label_vector(samples)
    if options.task is None and not _are_class_labels(labels):
        sample_index = int(np.argmax(labels % 1 != 0))
        raise InputError(
            f"{samples.locate(sample_index)}: the label {labels[sample_index]} is not an integer. "
            "Pass --task regress to predict values, or --task classify if they are classes."
        )
    distinct, counts = np.unique(labels, return_counts=True)
    if len(distinct) > MAX_CLASSES:
        raise InputError(
            f"{samples.origin} has {len(distinct):,} different labels, and the limit is {MAX_CLASSES:,} classes. "
            "Check --label-column, or pass --task regress."
        )
    if counts.max() == 1 and len(labels) > 30 and options.task is None:
        raise InputError(
            f"{samples.origin}: every sample has a label of its own, as row numbers would. "
            "Check --label-column, or pass --task classify or --task regress."
        )
    names = _sort_names(map(_format_label, distinct))
    if len(names) == 1:
        raise InputError(f"{samples.origin}: every sample has the label {names[0]!r}. Training needs two classes.")
    return names, replace(samples.preprocessing, label_type=_LABEL_TYPES.get(labels.dtype.kind, "str"))


def _infer_label_names(samples: RawSamples, labels: NDArray[Any]) -> tuple[tuple[str, ...], Preprocessing]:
    """Return `infer_classes` for multi-label `labels`. The labels of 0/1 columns keep the order of the columns."""
    label_lists = _get_label_lists(samples, labels, ())
    if labels.ndim == 2:
        names = tuple(samples.label_names or map(str, range(labels.shape[1])))
    else:
        names = _sort_names({name for label_list in label_lists for name in label_list})
    if len(set(names)) < len(names):
        raise InputError(f"{samples.origin} has two label columns named {Counter(names).most_common(1)[0][0]!r:.60}.")
    if len(names) > MAX_CLASSES:
        raise InputError(f"{samples.origin} has {len(names):,} different labels, and the limit is {MAX_CLASSES:,}.")
    if len(set(map(frozenset, label_lists))) == 1:
        raise InputError(f"{samples.origin}: every sample has the same labels. Training needs samples that differ.")
    are_integers = all(re.fullmatch(r"0|[1-9][0-9]{0,14}", name) for name in names)
    return names, replace(samples.preprocessing, is_multilabel=True, label_type="int" if are_integers else "str")


def _sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` in the order of their values if all are numbers, else of their code points."""
    ordered = sorted(names)
    if all(parse_number(name) is not None for name in ordered):
        ordered.sort(key=lambda name: int(name) if name.isdecimal() else float(name))
    return tuple(ordered)


def encode_targets(samples: RawSamples, classes: Sequence[str], preprocessing: Preprocessing) -> NDArray[Any]:
    """Return the labels of `samples` as `DatasetSplit.targets` for the training `classes` and `preprocessing`."""
    if preprocessing.mask_format:
        if samples.labels is None:
            raise UnlabelledError(f"{samples.origin} has no masks. Images without masks can only be given to predict.")
        return samples.labels
    if preprocessing.is_multilabel:
        label_lists = _get_label_lists(samples, _normalize_labels(samples), classes)
        rows = np.repeat(np.arange(len(label_lists)), list(map(len, label_lists)))
        names = np.array([name for label_list in label_lists for name in label_list], np.dtypes.StringDType())
        targets = np.zeros((len(label_lists), len(classes)), np.uint8)
        targets[rows, _find_class_indices(names, classes, lambda index: samples.locate(int(rows[index])))] = 1
        return targets
    if shape := preprocessing.target_shape:
        values = _get_regression_targets(samples)
        if values[0].size != shape.size or np.squeeze(values[0]).shape != tuple(size for size in shape if size > 1):
            raise InputError(f"{samples.origin}: its targets are {Shape(*values.shape[1:])}, but training's {shape}.")
        shared = storage.allocate_array(samples.origin, (len(values), *shape), np.float32)
        for chunk_slice in storage.iterate_slices(len(values), shape.size):
            shared[chunk_slice] = storage.to_finite_float32(
                values[chunk_slice], samples.locate, chunk_slice.start
            ).reshape(-1, *shape)
        return shared
    return _find_class_indices(_get_label_vector(samples), classes, samples.locate)


def _find_class_indices(
    labels: NDArray[Any], classes: Sequence[str], locate: Callable[[int], str]
) -> NDArray[np.int32]:
    """Return the index in `classes` of each of `labels`. For one that is unknown, raise InputError with `locate`."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    by_name = {name: index for index, name in enumerate(classes)}
    # "Cat" finds "cat", and "1.0" finds "1", unless training told them apart.
    key_counts = Counter(map(get_match_key, classes))
    by_key = {get_match_key(name): index for name, index in by_name.items() if key_counts[get_match_key(name)] == 1}
    class_indices = [by_name.get(name, by_key.get(get_match_key(name), -1)) for name in map(_format_label, distinct)]
    targets = np.array(class_indices, np.int32)[inverse]
    if len(targets) and targets[index := int(targets.argmin())] < 0:
        raise InputError(
            f"{locate(index)}: the training data does not have the label {_format_label(labels[index])!r}. "
            "Correct it, remove the sample, or train with that class."
        )
    return targets


def get_match_key(name: str) -> str | float:
    """Return a key that is equal for spellings of `name` that differ only in case or in number format."""
    if (value := parse_number(name)) is not None and abs(value) < 2**53:
        return value
    return unicodedata.normalize("NFC", name).casefold()


def _format_label(label: Any) -> str:
    return str(int(label)) if isinstance(label, np.floating) and float(label).is_integer() else str(label)


def _normalize_labels(samples: RawSamples) -> NDArray[Any]:
    """Return the labels as an array of numbers, strings or tuples of labels, with a single column flattened."""
    if (labels := samples.labels) is None:
        raise UnlabelledError(f"{samples.origin} has no labels. Samples without labels can only be given to predict.")
    if isinstance(next(labels.flat, None), multilabel.LabelList):
        return labels
    if labels.ndim > 1:
        check_sample_shape(f"{samples.origin}, labels", labels.shape[1:])
        labels = labels.ravel() if labels.size == len(labels) else labels
    if labels.dtype.kind in "OS":
        items = labels.ravel().tolist()
        for index, item in enumerate(items):
            if isinstance(item, bytes):
                # A run of reader version 1 was trained with replacement characters in its class names.
                is_strict = samples.preprocessing.reader_version > 1
                try:
                    items[index] = item.decode(errors="strict" if is_strict else "replace")
                    continue
                except UnicodeDecodeError:
                    problem = "is not UTF-8 text. Save the labels as UTF-8 or as strings"
            elif isinstance(item, str | int | float | np.number | np.bool) and item == item:
                continue
            else:
                problem = "is neither a number nor a string. Correct it"
            raise InputError(f"{samples.locate(index * len(labels) // len(items))}: the label {item!r:.60} {problem}.")
        labels = np.array(items).reshape(labels.shape)
    if labels.dtype.kind not in "buifUT":
        raise InputError(f"{samples.origin}: the labels have dtype {labels.dtype}. They must be numbers or strings.")
    return labels


def _is_one_hot(labels: NDArray[Any]) -> NDArray[np.bool]:
    """Return for each row of `labels` whether it has one 1 and otherwise zeros."""
    return np.asarray(((labels == 1).sum(axis=1) == 1) & (np.count_nonzero(labels, axis=1) == 1))


def _are_class_labels(labels: NDArray[Any]) -> bool:
    if labels.ndim == 1:
        return labels.dtype.kind != "f" or bool((labels == np.floor(labels)).all())
    return labels.ndim == 2 and bool(_is_one_hot(labels).all())


def _get_label_vector(samples: RawSamples) -> NDArray[Any]:
    """Return one label per sample, decoding one-hot rows."""
    labels = _normalize_labels(samples)
    if labels.ndim > 2:
        raise InputError(
            f"{samples.origin}: targets of shape {labels.shape} are not labels. "
            "Pass --task regress, or for masks --task segment."
        )
    if labels.ndim == 2:
        if not (is_valid := _is_one_hot(labels)).all():
            raise InputError(
                f"{samples.locate(int(is_valid.argmin()))}: its row of labels does not hold exactly one 1. "
                "Correct it, or pass --task multilabel or --task regress."
            )
        # The one-hot columns of a data frame that is passed as `y` are numbered, like those of an array.
        names = samples.label_names if samples.preprocessing.label_name else range(labels.shape[1])
        return np.asarray(np.take(names or range(labels.shape[1]), labels.argmax(axis=1)))
    missing = labels == "" if labels.dtype.kind in "UT" else ~np.isfinite(labels)
    if missing.any():
        raise InputError(f"{samples.locate(int(missing.argmax()))}: the label is missing. Add it or remove the sample.")
    return labels


def _get_label_lists(samples: RawSamples, labels: NDArray[Any], classes: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the names of each sample's labels. Unnamed 0/1 columns are the training `classes`, if there are any."""
    if labels.dtype == object:
        return list(labels)
    if labels.ndim == 1:
        if len(classes) != 1:
            return [(_format_label(label),) for label in _get_label_vector(samples)]
        labels = labels[:, None]
    names = samples.label_names or classes or list(map(str, range(labels.shape[1])))
    if labels.shape[1:] != (len(names),):
        raise InputError(
            f"{samples.origin}: multi-label targets must have the shape (samples, {len(names):,}), not {labels.shape}."
        )
    if not (is_valid := multilabel.is_binary(labels)).all():
        row, column = np.argwhere(~is_valid)[0].tolist()
        raise InputError(
            f"{samples.locate(row)}: the label {names[column]!r:.60} is {labels[row, column]}. It must be 0 or 1."
        )
    return [tuple(names[column] for column in np.flatnonzero(row).tolist()) for row in labels.astype(np.float32)]


def _get_regression_targets(samples: RawSamples) -> NDArray[Any]:
    """Return targets as (samples, channels, height, width). The source's channel axis is that of its images."""
    labels = _normalize_labels(samples)
    if labels.dtype.kind in "UT":
        sample_index = next((row for row, label in enumerate(labels) if parse_number(str(label)) is None), 0)
        raise InputError(
            f"{samples.locate(sample_index)}: regression needs numbers, not {str(labels[sample_index])!r}."
        )
    match labels.ndim:
        case 1 | 2:
            return labels.reshape(len(labels), -1, 1, 1)
        case 3:
            return labels[:, None]
        case 4:
            return labels.transpose(0, 3, 1, 2) if samples.preprocessing.maps_axis == "last" else labels
    raise InputError(
        f"{samples.origin}: targets of shape {labels.shape} have more axes than channels, height and width."
    )
