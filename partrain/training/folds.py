"""Divides labeled samples into stratified folds that keep groups and duplicates together."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError


def assign_folds(targets: NDArray[Any], group_keys: NDArray[np.uint64], fold_count: int) -> NDArray[np.intp]:
    """Return each sample's fold, from 0 to `fold_count` - 1. Raise InputError if there are fewer groups than folds.

    `targets` are class indices (samples,), label or pixel counts (samples, classes), or regression targets (samples,
    channels, height, width). Samples with equal `group_keys` share a fold, and the order of the keys breaks ties.
    Groups are placed from the largest down, each in the fold that has the smallest share of its classes so far.
    """
    _, group_indices, group_sizes = np.unique(group_keys, return_inverse=True, return_counts=True)
    if len(group_sizes) < fold_count:
        remedy = f"Pass --folds {len(group_sizes)} or fewer." if len(group_sizes) > 1 else "Add other samples."
        raise InputError(
            f"--folds {fold_count} exceeds the number of independent samples, {len(group_sizes)}. Duplicate images, "
            f"and samples with the same --group-column, count as one. {remedy}"
        )
    sample_indices, strata = _list_strata(targets, group_keys, fold_count)
    totals = np.bincount(strata)
    cells, cell_counts = np.unique(group_indices[sample_indices] * len(totals) + strata, return_counts=True)
    cell_groups, cell_strata = np.divmod(cells, len(totals))
    bounds = np.searchsorted(cell_groups, np.arange(len(group_sizes) + 1))
    cell_weights = cell_counts / totals[cell_strata]
    # A rare label has few samples to spread over the folds, so strata are placed one by one from the rarest on.
    stratum_ranks, group_ranks = totals.argsort(kind="stable").argsort(), np.full(len(group_sizes), len(totals))
    np.minimum.at(group_ranks, cell_groups, stratum_ranks[cell_strata])

    counts, fold_sizes = np.zeros((len(totals), fold_count)), np.zeros(fold_count)
    group_folds = np.empty(len(group_sizes), np.intp)
    for group in np.lexsort((group_ranks, -group_sizes)).tolist():
        own = slice(bounds[group], bounds[group + 1])
        # This is the growth of the chi-square distance from equal folds. `sum` keeps one order on every processor.
        costs = (cell_weights[own, None] * counts[cell_strata[own]]).sum(axis=0)
        fold = group_folds[group] = np.lexsort((fold_sizes, costs))[0]
        counts[cell_strata[own], fold] += cell_counts[own]
        fold_sizes[fold] += group_sizes[group]
    return group_folds[group_indices]


def _list_strata(
    targets: NDArray[Any], group_keys: NDArray[np.uint64], fold_count: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return pairs of a sample's index and a stratum that it belongs to, as two arrays."""
    if targets.ndim == 2:
        # Stratum 0 has every sample, which balances the sizes of the folds.
        sample_indices, strata = np.nonzero(np.c_[np.ones(len(targets), bool), targets > 0])
        return sample_indices, strata
    if targets.ndim > 2:
        # The strata of a regression are up to ten quantiles of each sample's mean target.
        order = np.lexsort((group_keys, targets.reshape(len(targets), -1).mean(axis=1)))
        return order, np.arange(len(targets)) * min(10, len(targets) // fold_count) // len(targets)
    return np.arange(len(targets)), targets.astype(np.intp)
