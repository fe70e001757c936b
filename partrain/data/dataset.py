"""The entry points of the package: `load_dataset` for training, and `read_samples` for a trained model."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.data import labels, sources, splits, statistics, storage
from partrain.data.duplicates import drop_copies, hash_samples
from partrain.data.options import ReaderOptions
from partrain.data.preprocessing import READER_VERSION, InputPolicy, Preprocessing
from partrain.data.ragged import join_arrays
from partrain.data.samples import (
    SPLIT_NAMES,
    DatasetSplit,
    ProgressCallback,
    RawSamples,
    Reader,
    ReadRequest,
    Source,
    ignore_progress,
)
from partrain.data.sources import Data
from partrain.data.split_names import find_split_name, is_split_column, resolve_split_name
from partrain.data.summary import DatasetSummary
from partrain.data.value_ranges import check_outliers, check_value_range, measure_value_range
from partrain.errors import InputError
from partrain.shapes import Shape

DEFAULT_TEST_FRACTION = 0.2
_DEFAULT_OPTIONS = ReaderOptions()


class HeldOut(enum.Enum):
    """A value for `test` or `validation` of `load_dataset` that is neither a source nor a fraction."""

    MERGED = enum.auto()
    """Nothing is held out, and the source's own split of that name joins the training split if it has labels."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a training run, with their preprocessing and summary."""

    train: DatasetSplit
    validation: DatasetSplit | None
    test: DatasetSplit | None
    preparation: Preprocessing
    summary: DatasetSummary
    train_hashes: NDArray[np.uint64]
    """The sorted hash of every training image, for `duplicates.drop_copies`."""

    @property
    def shape(self) -> Shape:
        """The shape of one sample."""
        return self.preparation.shape

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names in output order: by value if all are numbers, else by code point.

        Multi-label columns keep their own order, and regression has no classes.
        """
        return self.summary.classes

    @cached_property
    def fingerprint(self) -> str:
        """A digest that depends on the samples and their split, but not on their file format or path."""
        return statistics.compute_fingerprint((self.train, self.validation, self.test), self.classes)

    def normalization(self, method: statistics.NormalizationMethod) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the training split's mean and std under `method`, each of shape (channels,)."""
        return statistics.compute_normalization(self.train, method)

    def class_weights(self) -> tuple[float, ...]:
        """Return one weight per class, inversely proportional to its number of training samples or pixels."""
        counts = self.summary.counts
        return tuple(sum(counts) / (len(counts) * max(count, 1)) for count in counts)


def load_dataset(
    data: Data,
    test: Data | float | HeldOut | None = None,
    validation: Data | float | HeldOut | None = None,
    split_seed: int = 0,
    options: ReaderOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
    *,
    reader_version: int = READER_VERSION,
    select_input: InputPolicy | None = None,
) -> Dataset:
    """Read, validate and split the samples of `data`.

    `test` and `validation` are each a source, a fraction that `split_seed` selects, or None for the default.
    To reproduce a stored run's splits, pass its `Preprocessing.reader_version` as `reader_version`.
    `select_input` chooses the shape and resize rule once the size of the training images is known.
    """
    request = ReadRequest(options, progress, reader_version=reader_version, select_input=select_input)
    if request.task != "segment" and (options.mask_column or options.ignore_index is not None):
        option_name = "--mask-column" if options.mask_column else "--ignore-index"
        raise InputError(f"{option_name} applies to --task segment, not to --task {options.task}. Remove one of them.")
    source = sources.open_source(data, request)
    samples = _run_reader(_select_reader(data, source, "train"), request)
    if options.group_column and samples.groups is None:
        raise InputError(f"--group-column {options.group_column} needs a table, which {samples.origin} is not.")
    classes, preprocessing = labels.infer_classes(samples, request)
    train = _create_split("train", samples, classes, preprocessing)
    assert train.targets is not None
    if reader_version > 1:
        preprocessing = replace(preprocessing, value_range=measure_value_range(samples.images))
    if request.checks_values:
        check_outliers(samples.images, samples.locate, "value")
        if not classes:
            check_outliers(train.targets, samples.locate, "target")
    request = replace(request, reference=preprocessing, classes=classes)

    own_splits: dict[str, DatasetSplit] = {}
    if len(source) == 1 and reader_version > 1:
        own_splits = _divide_by_split_column(train, samples, classes, request)
        train = own_splits.pop("train", train)
    own_names = {*source, *own_splits}
    for name, option in (("test", test), ("validation", validation)):
        if option is not None and option is not HeldOut.MERGED:
            own_splits.pop(name, None)
        elif name in source:
            try:
                own_splits[name] = _read_held_out(name, source[name], request, classes, train)
            except labels.UnlabelledError:
                request.add_note(f"The source's {name} split has no labels, so it is left for predict.")
        if option is HeldOut.MERGED and (merged := own_splits.pop(name, None)):
            request.add_note(f"The source's own {name} split is included.")
            if merged.images is train.images:
                train = replace(train, index=np.union1d(train.index, merged.index))
            else:
                train = replace(_concatenate_splits(samples.origin, [train, merged]), name="train")
    has_own_validation = "validation" in own_splits and reader_version > 1
    test_fraction = 0 if has_own_validation else DEFAULT_TEST_FRACTION

    held_out: dict[str, DatasetSplit] = {}
    descriptions = []
    # The test split is selected first, so that it does not depend on --validation.
    for name, option, default in (("test", test, test_fraction), ("validation", validation, 0)):
        if option is HeldOut.MERGED:
            continue
        if name in own_splits:
            held_out[name] = own_splits[name]
            descriptions.append(f"{name}: the source's own")
        elif option is not None and not isinstance(option, int | float):
            reader = _select_reader(option, sources.open_source(option, request), name)
            held_out[name] = _read_held_out(name, reader, request, classes, train)
            descriptions.append(f"{name}: {sources.describe_source(option)}")
        elif fraction := default if option is None else option:
            if not 0 < fraction < 1:
                raise InputError(f"--{name} {fraction} is not a fraction. Pass one from 0 to below 1, or a path.")
            train, split = splits.hold_out(train, fraction, split_seed, name, group_similar=reader_version > 1)
            if split:
                held_out[name] = split
                descriptions.append(f"{name}: {100 * fraction:g}% of the training part, split seed {split_seed}")
            elif train.groups is not None:
                raise InputError(
                    f"No group of --group-column {options.group_column} can be held out for {name} while every class "
                    f"keeps one in training. Pass --{name} a path or 0, or choose another column."
                )
            elif option is not None:
                raise InputError(f"--{name} {fraction} selects none of so few distinct samples. Raise it, or pass 0.")
        if option is not None and name in own_names:
            request.add_note(f"The source's own {name} split is ignored, because --{name} is given.")

    if train.groups is not None:
        _drop_shared_groups(held_out, train, request)
    train_hashes = np.sort(hash_samples(train))
    copy_counts = _drop_held_out_copies(held_out, train_hashes, request) if reader_version > 1 else {}
    assert train.targets is not None
    summary = DatasetSummary(
        source=sources.describe_source(data),
        shape=preprocessing.shape,
        dtype=train.images.dtype.name,
        classes=classes,
        counts=_count_classes(train.targets[train.index]) if classes else (),
        train_records=len(train),
        validation_records=len(held_out.get("validation", ())),
        test_records=len(held_out.get("test", ())),
        split="; ".join(descriptions) or "nothing is held out",
        guesses=tuple(request.notes),
        validation_copy_count=copy_counts.get("validation", 0),
        test_copy_count=copy_counts.get("test", 0),
    )
    return Dataset(train, held_out.get("validation"), held_out.get("test"), preprocessing, summary, train_hashes)


def read_samples(
    data: Data,
    preprocessing: Preprocessing,
    classes: Sequence[str],
    part: str | None = None,
    options: ReaderOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback = ignore_progress,
    *,
    labelled: bool = True,
    require_part: bool = False,
) -> DatasetSplit:
    """Read `data` for a model that was trained with `preprocessing` and `classes`, and check its value range.

    `part` is a split name or "all". None selects the test split if there is one and otherwise all samples, or with
    `require_part` raises InputError if the source has several splits. Labels are read only if `labelled`.
    """
    request = ReadRequest(options, progress, preprocessing, labelled, preprocessing.reader_version, classes=classes)
    source, origin = sources.open_source(data, request), sources.describe_source(data)
    if part is None and require_part and len(source) > 1:
        choices = " or ".join(f'part="{name}"' for name in (*source, "all"))
        raise InputError(f"{origin} has the splits {', '.join(source)}. Pass {choices}.")
    if part is None and "test" in source:
        part = "test"
    if part is None or part == "all":
        split_names = [name for name in (*SPLIT_NAMES, "all") if name in source]
    elif part in source:
        split_names = [part]
    else:
        raise InputError(f"{origin} has no {part} part. Pass --part {' or '.join(source | {'all': None})}.")

    selected = []
    for name in split_names:
        samples = _run_reader(source[name], request)
        if preprocessing.value_range and not options.allow_out_of_range:
            check_value_range(samples, preprocessing.value_range)
        selected.append(_create_split(name, samples, classes, preprocessing, labelled))
    split = selected[0] if len(selected) == 1 else _concatenate_splits(origin, selected)
    return replace(split, guesses=tuple(request.notes))


def _count_classes(targets: NDArray[Any]) -> tuple[int, ...]:
    return tuple((np.bincount(targets) if targets.ndim == 1 else targets.sum(axis=0)).tolist())


def _select_reader(data: Data, source: Source, split_name: str) -> Reader:
    """Return the reader of the split `split_name`, or of the whole `source` if it has no splits."""
    for name in (split_name, "all"):
        if name in source:
            return source[name]
    raise InputError(f"{sources.describe_source(data)} has no {split_name} part, only {' and '.join(source)}. Add one.")


def _run_reader(reader: Reader, request: ReadRequest) -> RawSamples:
    samples = reader(request)
    return replace(samples, preprocessing=replace(samples.preprocessing, reader_version=request.reader_version))


def _create_split(
    name: str, samples: RawSamples, classes: Sequence[str], preprocessing: Preprocessing, labelled: bool = True
) -> DatasetSplit:
    count = len(samples.images)
    targets = labels.encode_targets(samples, classes, preprocessing) if labelled else None
    names = range(count) if samples.names is None else samples.names
    index = np.arange(count, dtype=np.int64)
    return DatasetSplit(
        samples.images,
        targets,
        index,
        names,
        name,
        groups=samples.groups,
        columns=samples.columns,
        full_images=samples.full_images,
        masks=samples.masks,
    )


def _divide_by_split_column(
    split: DatasetSplit, samples: RawSamples, classes: Sequence[str], request: ReadRequest
) -> dict[str, DatasetSplit]:
    """Return the splits that a column of the table `samples` divides `split` into, or none if no column does."""
    assert split.targets is not None
    for column_name, cells in samples.columns.items():
        if column_name == samples.preprocessing.label_name or not is_split_column(column_name, cells):
            continue
        words = {cell: str(find_split_name(cell)) for cell in set(cells)}
        all_words = set(words.values())
        if "train" not in all_words or len(all_words) == 1:
            continue
        names = np.array([resolve_split_name(words[cell], all_words) for cell in cells])
        if split.targets.ndim == 1 and not (is_known := np.isin(split.targets, split.targets[names == "train"])).all():
            sample_index = int(is_known.argmin())
            raise InputError(
                f"{samples.locate(sample_index)}: no training row of column {column_name!r} has the label "
                f"{classes[split.targets[sample_index]]!r}. Correct it, remove the row, or remove that column."
            )
        request.add_note(f"The splits are those of column {column_name!r} of {samples.origin}.")
        return {name: replace(split, index=split.index[names == name], name=name) for name in set(names.tolist())}
    return {}


def _read_held_out(
    name: str, reader: Reader, request: ReadRequest, classes: Sequence[str], train: DatasetSplit
) -> DatasetSplit:
    """Read a test or validation source, and check its values and regression targets against those of `train`."""
    assert request.reference is not None
    samples = _run_reader(reader, request)
    split = _create_split(name, samples, classes, request.reference)
    if request.checks_values and request.reference.value_range:
        check_value_range(samples, request.reference.value_range)
        if not classes:
            assert split.targets is not None and train.targets is not None
            check_outliers(split.targets, samples.locate, "target", reference=train.targets)
    return split


def _drop_shared_groups(held_out: dict[str, DatasetSplit], train: DatasetSplit, request: ReadRequest) -> None:
    """Drop from each split in `held_out` the groups that also occur in `train` or in a split before it."""
    assert train.groups is not None
    seen_groups = {train.groups[index] for index in train.index.tolist()}
    option = f"--group-column {request.options.group_column}"
    for name, split in held_out.items():
        if split.groups is None:
            request.add_note(f"The {name} samples have no {option}, so they are not checked for shared groups.")
            continue
        groups = [split.groups[index] for index in split.index.tolist()]
        is_shared = np.array([group in seen_groups for group in groups])
        other_splits = "training or test" if name == "validation" and "test" in held_out else "training"
        if is_shared.all():
            raise InputError(
                f"All {len(split):,} {name} samples share their {option} with {other_splits} samples. "
                f"Pass --{name} with other groups, a fraction, or 0."
            )
        if is_shared.any():
            held_out[name] = replace(split, index=split.index[~is_shared])
            request.add_note(
                f"Dropped {is_shared.sum():,} of {len(split):,} {name} samples, such as those of "
                f"{groups[is_shared.argmax()]!r:.60}, because they share their {option} with {other_splits} samples."
            )
        seen_groups.update(groups)


def _drop_held_out_copies(
    held_out: dict[str, DatasetSplit], train_hashes: NDArray[np.uint64], request: ReadRequest
) -> dict[str, int]:
    """Drop copies of training images from the splits in `held_out`, and copies of test images from validation.

    Return the number of samples dropped from each split.
    """
    copy_counts = {}
    for name, split in held_out.items():
        hashes, originals = train_hashes, "training"
        if name == "validation" and "test" in held_out:
            hashes, originals = np.sort(np.r_[train_hashes, hash_samples(held_out["test"])]), "training or test"
        held_out[name], copy_counts[name] = drop_copies(split, hashes)
        if not held_out[name]:
            raise InputError(
                f"All {len(split):,} {name} samples are copies of {originals} samples. "
                f"Pass --{name} with other samples, a fraction, or 0."
            )
        if copy_counts[name]:
            request.add_note(
                f"Dropped {copy_counts[name]:,} of {len(split):,} {name} samples as copies of {originals} samples."
            )
    return copy_counts


def _concatenate_splits(origin: str, selected: list[DatasetSplit]) -> DatasetSplit:
    """Return the `selected` splits, each of which has all samples of its source, as one."""
    count = sum(map(len, selected))
    full_images = masks = None
    if selected[0].masks:
        masks = join_arrays(origin, [mask for split in selected for mask in split.masks or ()])
    if selected[0].full_images:
        full_images = join_arrays(origin, [image for split in selected for image in split.full_images or ()])
        images = full_images.create_previews()
    else:
        arrays = [split.images for split in selected]
        images = storage.allocate_array(origin, (count, *arrays[0].shape[1:]), np.result_type(*arrays))
        np.concatenate(arrays, out=images)
    targets = [split.targets for split in selected if split.targets is not None]
    has_text_names = all(isinstance(split.names[0], str) for split in selected)
    groups = [group for split in selected for group in split.groups or ()]
    column_names = dict.fromkeys(name for split in selected for name in split.columns)
    return DatasetSplit(
        images,
        np.concatenate(targets) if targets else None,
        np.arange(count, dtype=np.int64),
        [name for split in selected for name in split.names] if has_text_names else range(count),
        groups=groups if len(groups) == count else None,
        columns={
            name: [cell for split in selected for cell in split.columns.get(name, [""] * len(split))]
            for name in column_names
        },
        full_images=full_images,
        masks=masks,
    )
