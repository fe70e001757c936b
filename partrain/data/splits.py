"""Stratified splitting by sample content and a seed, independent of the order of the samples."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from partrain.data.duplicates import group_near_duplicates
from partrain.data.samples import DatasetSplit


def hold_out(
    split: DatasetSplit, fraction: float, seed: int, name: str, *, group_similar: bool
) -> tuple[DatasetSplit, DatasetSplit]:
    """Move `fraction` of each class of `split` to a new split called `name`. Return the remainder and the new split.

    `seed` selects the samples. Equal images stay on one side, even under different labels, and with `group_similar`
    so do resized and re-encoded copies. So does each of `split.groups`. Every class keeps a sample in the remainder.
    A sample with several labels, or a mask with several classes, counts for each of them.
    """
    assert split.targets is not None
    # Sorting by a seeded hash both groups the duplicates and shuffles.
    keys = compute_group_keys(split, seed, group_similar=group_similar)
    order = np.argsort(keys)
    starts = np.flatnonzero(np.r_[True, keys[order][1:] != keys[order][:-1]])
    stops = np.r_[starts[1:], len(split)]
    if is_multilabel := split.targets.ndim == 2:
        # Stratum 0 has every sample, so that the size of the split is also a quota.
        positions, strata = np.nonzero(np.c_[np.ones(len(split), bool), split.targets[split.index[order]] > 0])
    else:
        positions = np.arange(len(split))
        strata = split.targets[split.index[order]] if split.targets.ndim == 1 else np.zeros(len(split), np.intp)
    shuffled_strata, bounds = strata.tolist(), np.searchsorted(positions, np.r_[0, stops]).tolist()
    units = [shuffled_strata[start:stop] for start, stop in itertools.pairwise(bounds)]
    counts = np.bincount(strata).tolist()
    if is_multilabel or split.groups is not None:
        is_selected = _approach_quotas(units, counts, fraction, has_exact_total=split.groups is None)
    else:
        is_selected = _fill_quotas(units, counts, fraction)
    is_held_out = np.empty(len(split), bool)
    is_held_out[order] = np.repeat(is_selected, stops - starts)
    return replace(split, index=split.index[~is_held_out]), replace(split, index=split.index[is_held_out], name=name)


def compute_group_keys(split: DatasetSplit, seed: int, *, group_similar: bool) -> NDArray[np.uint64]:
    """Return a seeded random key per sample of `split`, equal for the samples that must stay on one side."""
    images = split.full_images or split.images
    keys = np.array(
        [xxhash.xxh3_64_intdigest(images[row].data, seed % 2**64) for row in split.index.tolist()], np.uint64
    )
    if group_similar:
        keys = group_near_duplicates(split, keys)
    if split.groups is not None:
        keys = _merge_groups(keys, [split.groups[index] for index in split.index.tolist()], seed)
    return keys


def _merge_groups(keys: NDArray[np.uint64], groups: Sequence[str], seed: int) -> NDArray[np.uint64]:
    """Return new keys that are equal for samples that a chain of equal `keys` or equal `groups` connects."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    key_indices = np.unique(keys, return_inverse=True)[1]
    while True:
        previous = keys
        for indices in (group_indices, key_indices):
            minima = np.full(indices.max() + 1, np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(minima, indices, keys)
            keys = minima[indices]
        if np.array_equal(keys, previous):
            break
    # The minimum alone would sort large groups first.
    return np.array([xxhash.xxh3_64_intdigest(key.to_bytes(8), seed % 2**64) for key in keys.tolist()], np.uint64)


def _fill_quotas(units: list[list[int]], counts: list[int], fraction: float) -> list[bool]:
    """Select each of `units`, a list of class indices, that still fits in `fraction` of the classes' `counts`."""
    quotas = _compute_quotas(counts, fraction)
    is_selected = [False] * len(units)
    for index, unit in enumerate(units):
        if quotas[unit[0]] > 0 and all(quotas[stratum] >= unit.count(stratum) for stratum in set(unit)):
            is_selected[index] = True
            for stratum in unit:
                quotas[stratum] -= 1
    return is_selected


def _approach_quotas(units: list[list[int]], counts: list[int], fraction: float, has_exact_total: bool) -> list[bool]:
    """Select `units`, each a list of class indices, so that each class is close to `fraction` of its `counts`.

    Units can be larger than a quota, so this minimizes the chi-square distance to the quotas, one unit at a time.
    With `has_exact_total`, class 0 has every sample, and meets its quota if the units allow it.
    """
    sizes = [sorted(Counter(unit).items()) for unit in units]
    selected_counts, is_selected = [0] * len(counts), [False] * len(units)

    def compute_cost(index: int) -> float:
        """Return the change in distance if unit `index` changes sides: infinite if a class would leave training."""
        cost = 0.0
        for stratum, size in sizes[index]:
            old = selected_counts[stratum]
            new = old - size if is_selected[index] else old + size
            if new == counts[stratum]:
                return math.inf
            cost += (new - old) * (new + old - 2 * fraction * counts[stratum]) / counts[stratum]
        return cost

    def toggle_unit(index: int) -> None:
        is_selected[index] = not is_selected[index]
        for stratum, size in sizes[index]:
            selected_counts[stratum] += size if is_selected[index] else -size

    for index in itertools.chain(*[range(len(units))] * 4):
        if compute_cost(index) < -1e-9:
            toggle_unit(index)
    # A class whose units all exceed its quota by far must still be scored.
    units_by_stratum = defaultdict(list)
    for index, unit in enumerate(units):
        for stratum in set(unit):
            units_by_stratum[stratum].append(index)
    for stratum, indices in sorted(units_by_stratum.items()):
        if not selected_counts[stratum] and fraction * counts[stratum] >= 1:
            cost, index = min((compute_cost(index), index) for index in indices)
            if cost < math.inf:
                toggle_unit(index)
    while has_exact_total and (excess := selected_counts[0] - round(fraction * counts[0])):
        movable = [
            index
            for index in range(len(units))
            if is_selected[index] == (excess > 0) and sizes[index][0][1] <= abs(excess)
        ]
        cost, index = min(((compute_cost(index), index) for index in movable), default=(math.inf, 0))
        if cost == math.inf:
            break
        toggle_unit(index)
    return is_selected


def _compute_quotas(counts: list[int], fraction: float) -> list[int]:
    """Return `fraction` of each of `counts`, rounded by largest remainder so that the total is also `fraction`."""
    quotas = [int(fraction * count) for count in counts]
    candidates = [stratum for stratum, count in enumerate(counts) if quotas[stratum] + 1 < count]
    candidates.sort(key=lambda stratum: quotas[stratum] - fraction * counts[stratum])
    for stratum in candidates[: round(fraction * sum(counts)) - sum(quotas)]:
        quotas[stratum] += 1
    return quotas
