"""--group-column keeps the samples of a patient or specimen on one side of every split."""

import numpy as np
import pandas as pd
import pytest

from partrain.data.dataset import load_dataset
from tests.data.samples import create_samples, get_load_error, load_source


def create_frame(groups, y, seed=0):
    pixels = create_samples(len(y), seed=seed)[0].reshape(len(y), -1)
    return pd.DataFrame(pixels).add_prefix("pixel").assign(patient=groups, label=y)


def get_groups(frame, split):
    return set(frame.patient.iloc[split.index])


@pytest.mark.parametrize("seed", range(8))
def test_groups_stay_together_and_classes_keep_their_share(tmp_path, seed):
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(90), random.integers(1, 9, 90)))
    y = groups % 3 if seed % 2 else random.integers(0, 3, len(groups))
    frame = create_frame(groups, y)
    frame.to_csv(tmp_path / "a.csv", index=False)
    dataset = load_source(tmp_path / "a.csv", 0.2, 0.25, seed, group_column="patient")
    assert dataset.shape == (1, 8, 8)
    splits = [get_groups(frame, split) for split in (dataset.train, dataset.validation, dataset.test)]
    assert sum(map(len, splits)) == len(set().union(*splits)) == 90
    for split in (dataset.validation, dataset.test):
        assert np.bincount(y[split.index]) / np.bincount(y) == pytest.approx(0.2, abs=0.03)

    shuffled = frame.sample(frac=1, random_state=seed)
    for data in (shuffled, (shuffled.drop(columns="label"), shuffled.label)):
        assert get_groups(shuffled, load_source(data, 0.2, seed=seed, group_column="patient").test) == splits[2]


def test_groups_that_share_an_image_stay_together():
    frame = create_frame(np.arange(120) // 3, np.arange(120) // 6 % 2)
    frame.iloc[3::6, :64] = frame.iloc[::6, :64].to_numpy()
    groups = get_groups(frame, load_source(frame, 0.3, group_column="patient").test)
    assert groups == {group ^ 1 for group in groups}


def test_groups_larger_than_the_fraction_still_give_each_class_a_test_group():
    groups = np.arange(80) % 4
    dataset = load_source(create_frame(groups, groups % 2), None, group_column="patient")
    assert np.bincount(dataset.test.targets[dataset.test.index]).tolist() == [20, 20]
    assert "No group" in get_load_error(create_frame(groups % 2, groups % 2), None, group_column="patient")


def test_groups_shared_with_a_test_source_are_dropped_or_refused():
    y = np.arange(20) % 2
    train = create_frame(np.arange(20) // 2, y)
    dataset = load_source(train, create_frame(np.arange(20) // 2 + 7.0, y, seed=1), group_column="patient")
    assert dataset.test.index.tolist() == list(range(6, 20))
    assert "All 20 test samples share" in get_load_error(train, create_frame(3, y, seed=1), group_column="patient")


def test_missing_groups_are_refused():
    y = np.arange(20) % 2
    assert "Did you mean patient?" in get_load_error(create_frame(y, y), group_column="patients")
    assert "sample 19: the value of --group" in get_load_error(create_frame([*y[1:], None], y), group_column="patient")
    assert "needs a table" in get_load_error(create_samples(), group_column="patient")


def test_source_with_a_validation_split_trains_on_all_of_its_training_split(tmp_path):
    x, y = create_samples()
    np.savez(path := tmp_path / "a.npz", x_train=x, y_train=y, x_val=~x, y_val=y)
    assert [len(load_dataset(path, reader_version=version).train) for version in (1, 2)] == [48, 60]
    assert len(load_dataset(path, 0.1).train) == 54
