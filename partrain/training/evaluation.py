"""Selects the samples that a trained model predicts or scores. Training samples are scored only on explicit request."""

import contextlib
import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from partrain.data.dataset import Dataset, load_dataset, read_samples
from partrain.data.duplicates import drop_copies
from partrain.data.options import ReaderOptions
from partrain.data.preprocessing import InputRule
from partrain.data.samples import SPLIT_NAMES, DatasetSplit, ProgressCallback, ignore_progress
from partrain.data.sources import describe_source
from partrain.data.value_ranges import estimate_value_range
from partrain.errors import InputError
from partrain.store.checkpoint import Checkpoint
from partrain.training.adaptation import drop_source_samples
from partrain.training.config import resolve_data_options
from partrain.training.options import OptionValues, parse_stored_options, validate_options


class Selection(NamedTuple):
    """The samples that --data and --part select."""

    splits: list[DatasetSplit]
    is_run_dataset: bool
    copy_count: int = 0
    """The number of samples that were left out as copies of training samples."""


def reload_dataset(checkpoint: Checkpoint, values: OptionValues, progress: ProgressCallback) -> Dataset:
    """Read and split the data that the options `values` name, by the rules that the run of `checkpoint` used."""
    preprocessing = checkpoint.preparation
    has_rule = checkpoint.settings.get("resize") or preprocessing.mask_format
    rule = InputRule(preprocessing.shape, preprocessing.resize_rule) if has_rule else None
    dataset = load_dataset(
        *resolve_data_options(values),
        progress,
        reader_version=preprocessing.reader_version,
        select_input=lambda _: rule,
    )
    return drop_source_samples(dataset, checkpoint.source_hashes)


def load_run_dataset(
    checkpoint: Checkpoint,
    data: Any = None,
    progress: ProgressCallback = ignore_progress,
    image_directory: str | None = None,
) -> Dataset:
    """Load the dataset of `checkpoint` with its original splits. `data` and `image_directory` override stored paths.

    Raise InputError if it cannot be read or its fingerprint differs.
    """
    if not checkpoint.is_run:
        raise InputError(f"{checkpoint.summary.source} is not a run, so it has no dataset. Pass samples with --data.")
    overrides = validate_options({"data": data, "image_directory": image_directory})
    values = parse_stored_options(checkpoint.settings) | overrides
    if "data" not in values:
        raise InputError("This run was trained on arrays, which it does not store. Pass the samples with --data.")
    try:
        dataset = reload_dataset(checkpoint, values, progress)
    except InputError as error:
        raise InputError(f"{error}\nThis is the run's dataset. If it has moved, pass its path with --data.") from None
    if dataset.fingerprint != checkpoint.fingerprint:
        raise InputError(
            f"The samples in {describe_source(values['data'])} differ from the run's dataset, so its held-out split is "
            "unknown. Pass the original with --data, or pass --data and --part all to score every sample."
        )
    return dataset


def read_model_samples(
    checkpoint: Checkpoint,
    data: Any,
    part: str | None,
    options: ReaderOptions,
    progress: ProgressCallback = ignore_progress,
    *,
    labelled: bool,
    require_part: bool = False,
) -> DatasetSplit:
    """Return `read_samples` of `data` with the preprocessing, classes and value range of `checkpoint`."""
    preprocessing = checkpoint.preparation
    if preprocessing.reader_version == 1:
        preprocessing = estimate_value_range(preprocessing, checkpoint.mean, checkpoint.std)
    return read_samples(
        data, preprocessing, checkpoint.classes, part, options, progress, labelled=labelled, require_part=require_part
    )


def select_prediction_samples(
    checkpoint: Checkpoint,
    data: Any,
    part: str | None,
    options: ReaderOptions,
    progress: ProgressCallback = ignore_progress,
    *,
    labelled: bool = False,
    require_part: bool = False,
) -> DatasetSplit:
    """Return the split `part` of `data`. If `data` is the run's dataset, that is the split that `evaluate` scores."""
    # A test directory without labels is not the run's test split, and exists to be predicted.
    has_default_test = checkpoint.settings.get("test") is None and "test: the source's" not in checkpoint.summary.split
    if part == "test" and has_default_test:
        with contextlib.suppress(InputError):
            return read_model_samples(checkpoint, data, part, options, progress, labelled=labelled)
    if part in SPLIT_NAMES and (dataset := _try_load_run_dataset(checkpoint, data, options, progress)):
        return select_run_splits(dataset, part).splits[0]
    return read_model_samples(checkpoint, data, part, options, progress, labelled=labelled, require_part=require_part)


def select_evaluation_samples(
    checkpoint: Checkpoint,
    data: Any,
    part: str | None,
    options: ReaderOptions,
    progress: ProgressCallback = ignore_progress,
) -> Selection:
    """Return the split `part` of `data`, by default of the run's dataset.

    Unless `part` is "train" or "all", copies of training samples are left out. Raise InputError if none remain.
    """
    if data is None or (part != "all" and _is_same_path(data, checkpoint.settings.get("data"))):
        return select_run_splits(load_run_dataset(checkpoint, data, progress, options.image_directory), part)
    try:
        split = read_model_samples(checkpoint, data, part, options, progress, labelled=True)
    except InputError:
        if dataset := _try_load_run_dataset(checkpoint, data, options, progress):
            return select_run_splits(dataset, part)
        raise
    if part == "all":
        return Selection([split], False)
    # `data` may be a copy of the run's dataset. It is read again to compare fingerprints only if its size allows that.
    summary = checkpoint.summary
    has_run_size = summary.train_records <= len(split) <= summary.records
    if has_run_size and (dataset := _try_load_run_dataset(checkpoint, data, options, progress)):
        return select_run_splits(dataset, part)
    if part == "train":
        return Selection([split], False)

    hashes = checkpoint.sample_hashes
    if hashes is None and (dataset := _try_load_run_dataset(checkpoint, None, ReaderOptions(), progress)):
        hashes = dataset.train_hashes
    if hashes is not None and checkpoint.source_hashes is not None:
        hashes = np.union1d(hashes, checkpoint.source_hashes)
    remainder, copy_count = drop_copies(split, np.array(checkpoint.witnesses, np.uint64) if hashes is None else hashes)
    if copy_count and (hashes is None or not remainder):
        # Format 1 stores the hashes of only 64 samples, so without the run's dataset the other copies are unknown.
        extent = "contains" if remainder else "contains only"
        raise InputError(
            f"{describe_source(data)} {extent} samples that the model was trained on. Pass held-out samples, or "
            'score these anyway with --part all (in Python, part="all").'
        )
    return Selection([remainder], False, copy_count)


def select_run_splits(dataset: Dataset, part: str | None) -> Selection:
    """Return the split `part` of a run's `dataset`: by default its test split, else its validation split."""
    splits = {name: dataclasses.replace(split, name=name) for name in SPLIT_NAMES if (split := getattr(dataset, name))}
    if part == "all":
        return Selection(list(splits.values()), True)
    name = next((name for name in ([part] if part else ["test", "validation"]) if name in splits), None)
    if name is None:
        raise InputError(
            f"The run has no {part or 'held-out'} split. "
            f"Pass other samples with --data, or pass --part {' or '.join(splits)} (in Python, part=)."
        )
    if name == "train":
        return Selection([splits[name]], True)
    # Only reader version 1 leaves copies in the held-out splits.
    split, copy_count = drop_copies(splits[name], dataset.train_hashes)
    if not split:
        raise InputError(f"The run's {name} split has only copies of training samples. Pass others with --data.")
    return Selection([split], True, copy_count + getattr(dataset.summary, f"{name}_copy_count"))


def _try_load_run_dataset(
    checkpoint: Checkpoint, data: Any, options: ReaderOptions, progress: ProgressCallback
) -> Dataset | None:
    try:
        return load_run_dataset(checkpoint, data, progress, options.image_directory)
    except InputError:
        return None


def _is_same_path(data: object, stored_path: object) -> bool:
    if not (isinstance(data, str | os.PathLike) and isinstance(stored_path, str)):
        return False
    return os.path.realpath(data) == os.path.realpath(stored_path)
