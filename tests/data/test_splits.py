import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight

from partrain.data.dataset import HeldOut
from tests.data.samples import create_samples, create_table, get_load_error, load_source, write_csv, write_idx


def test_rows_sorted_by_label_are_split_class_by_class():
    y = np.repeat([0, 1, 2], [600, 200, 100])
    dataset = load_source((create_samples(900)[0], y), None, 0.1)
    counts = [np.bincount(y[split.index]).tolist() for split in (dataset.test, dataset.validation)]
    assert counts == [[120, 40, 20], [48, 16, 8]]
    assert dataset.summary.counts == (432, 144, 72)
    assert dataset.class_weights() == pytest.approx(compute_class_weight("balanced", classes=np.arange(3), y=y))


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), max_size=120), st.floats(0.1, 0.9), st.integers(0))
def test_split_keeps_duplicates_together_and_every_class_in_training(pairs, fraction, seed):
    image_indices, y = np.array([(50 + index, index % 2) for index in range(20)] + pairs).T
    dataset = load_source((create_samples(70)[0][image_indices], y), fraction, seed=seed)
    train, test = dataset.train.index, dataset.test.index
    assert sorted([*train, *test]) == list(range(len(y)))
    assert not set(image_indices[train]) & set(image_indices[test])
    assert set(y[train]) == set(y)
    assert len(test) <= math.ceil(fraction * len(y))


def test_test_split_depends_on_the_split_seed_but_not_on_validation():
    data = create_samples()
    assert load_source(data, 0.2).test.index.tolist() == load_source(data, 0.2, 0.3).test.index.tolist()
    assert load_source(data, 0.2).test.index.tolist() != load_source(data, 0.2, seed=1).test.index.tolist()


def test_fraction_replaces_the_sources_own_test_split_and_says_so(tmp_path):
    write_idx(write_idx(tmp_path, *create_samples()), *create_samples(9, seed=1), "t10k-images.idx", "t10k-labels.idx")
    assert [load_source(tmp_path, test).summary.test_records for test in (None, 0.5, 0)] == [9, 30, 0]
    assert "own test split is ignored" in load_source(tmp_path, 0.5).summary.guesses[0]
    assert len(load_source(create_samples(), tmp_path).test) == 9


@pytest.mark.parametrize("fraction", [1, -0.1, math.nan, 0.001])
def test_fraction_that_cuts_nothing_or_everything_is_refused(fraction):
    assert f"--test {fraction}" in get_load_error(create_samples(), fraction)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x * np.uint16(257), lambda x: x / 255, lambda x: x / 16 + 1e6, lambda x: x - 128.0],
)
def test_statistics_are_the_exact_ones_of_the_training_split(convert):
    x, y = create_samples(40, (2, 6, 5))
    x = convert(x).astype(np.float32)
    dataset = load_source((x, y), 0.25)
    train = x[dataset.train.index]
    for channel, actual in enumerate(zip(*dataset.normalization("standard"), strict=True)):
        values = [Fraction(value) for value in train[:, channel].ravel().tolist()]
        mean = sum(values) / len(values)
        variance = sum((value - mean) ** 2 for value in values) / len(values)
        assert actual == (np.float32(float(mean)), np.float32(math.sqrt(variance)))
    low, width = dataset.normalization("unit")
    assert (low.tolist(), width.tolist()) == ([train.min()] * 2, [np.ptp(train)] * 2)
    assert [array.tolist() for array in dataset.normalization("none")] == [[0, 0], [1, 1]]


@pytest.mark.parametrize("shape", [(300, 28, 28), (3, 700, 700)])
@pytest.mark.parametrize("max_value", [255, 65535])
def test_statistics_stay_exact_over_many_bright_pixels(shape, max_value):
    x = (max_value - np.random.default_rng(0).integers(0, 2, shape)).astype(np.uint16)
    mean, std = load_source((x, np.arange(len(x)) % 2)).normalization("standard")
    assert (mean[0], std[0]) == (np.float32(x.mean()), np.float32(x.std()))


@pytest.mark.parametrize("value", [0, 7, 0.1])
@pytest.mark.parametrize("kind", ["standard", "unit"])
def test_constant_channel_is_not_divided_by_zero(kind, value):
    mean, std = load_source((np.full((4, 5, 5), value), [0, 1, 0, 1])).normalization(kind)
    assert (mean.tolist(), std.tolist()) == ([np.float32(value)], [1])


def test_column_of_split_names_gives_the_splits(tmp_path):
    x, y = create_samples(30)
    usage = ["Training"] * 18 + ["val"] * 6 + ["PublicTest", "PrivateTest"] * 3
    table = [[*row, cell] for row, cell in zip(create_table(x, y), ["Usage", *usage], strict=True)]
    path = write_csv(tmp_path / "a.csv", table)
    dataset = load_source(path, None)
    splits = (dataset.train, dataset.validation, dataset.test)
    assert [split.index.tolist() for split in splits] == [[*range(18)], [*range(18, 24)], [*range(24, 30)]]
    assert load_source(path, 1 / 3).test.index.max() < 18
    table[-1][0] = "7"
    assert "line 31: no training row" in get_load_error(write_csv(path, table))


def test_merged_splits_join_the_training_split(tmp_path):
    x, y = create_samples(30)
    np.savez(tmp_path / "a.npz", x_train=x[:18], y_train=y[:18], x_test=x[18:], y_test=y[18:])
    dataset = load_source(tmp_path / "a.npz", HeldOut.MERGED, HeldOut.MERGED)
    assert (dataset.test, dataset.validation, dataset.summary.counts) == (None, None, (10, 10, 10))
    assert np.array_equal(dataset.train.images[dataset.train.index, 0], x)
