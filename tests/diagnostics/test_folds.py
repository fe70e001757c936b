import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from partrain.errors import InputError
from partrain.tasks.base import Metric
from partrain.training.folds import assign_folds
from partrain.training.out_of_fold import compute_interval


def create_keys(count):
    return np.random.default_rng(0).permutation(count).astype(np.uint64)


@given(st.lists(st.integers(0, 6), min_size=5, max_size=80), st.integers(2, 5))
def test_class_counts_and_fold_sizes_differ_by_at_most_one(labels, fold_count):
    labels = np.array(labels)
    folds = assign_folds(labels, create_keys(len(labels)), fold_count)
    for label in set(labels):
        assert np.ptp(np.bincount(folds[labels == label], minlength=fold_count)) <= 1
    assert np.ptp(np.bincount(folds, minlength=fold_count)) <= 1


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=2, max_size=60), st.data())
def test_groups_stay_together_and_no_fold_is_empty(samples, data):
    labels, groups = np.array(samples).T
    groups[:2] = 0, 1
    fold_count = data.draw(st.integers(2, len(set(groups))))
    folds = assign_folds(labels, groups.astype(np.uint64), fold_count)
    assert set(folds) == set(range(fold_count))
    assert all(len(set(folds[groups == group])) == 1 for group in set(groups))


def test_rare_labels_reach_every_fold():
    targets = np.random.default_rng(1).random((200, 3)) < [0.5, 0.3, 0]
    targets[:5, 2] = True
    folds = assign_folds(targets.astype(np.uint8), create_keys(200), 5)
    assert sorted(folds[:5]) == [0, 1, 2, 3, 4]
    assert np.ptp(np.bincount(folds)) <= 4


def test_regression_folds_cover_the_range_of_the_targets():
    targets = np.arange(100, dtype=np.float32).reshape(-1, 1, 1, 1)
    folds = assign_folds(targets, create_keys(100), 5)
    assert all(np.bincount(decile).tolist() == [2] * 5 for decile in folds.reshape(10, 10))


def test_more_folds_than_groups_are_refused():
    with pytest.raises(InputError, match=r"--folds 5 exceeds the number of independent samples, 3\..*--folds 3 or"):
        assign_folds(np.arange(30) % 2, np.arange(30, dtype=np.uint64) % 3, 5)


@pytest.mark.parametrize("fold_count", [2, 3, 5, 10, 500])
def test_interval_is_students(fold_count):
    values = np.random.default_rng(0).normal(100, 1, fold_count)
    expected = stats.t.interval(0.95, fold_count - 1, values.mean(), stats.sem(values))
    np.testing.assert_allclose(compute_interval(Metric("error", values.mean()), values.tolist()), expected, rtol=1e-7)
