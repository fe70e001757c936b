import numpy as np
import pandas as pd
import pytest

from partrain.errors import InputError
from tests.data.samples import create_samples, create_table, load_source, read_source, write_csv

X, Y = create_samples()
PERMUTATION = np.random.default_rng(0).permutation(64)
COLUMN_NAMES = {
    "numbered": [f"pixel{index}" for index in range(64)],
    "grid": [f"{row}{column}" for row in "abcdefgh" for column in "stuvwxyz"],
    "default": None,
    "descending": list(range(64, 0, -1)),
}


@pytest.mark.parametrize("names", COLUMN_NAMES.values(), ids=COLUMN_NAMES)
def test_columns_are_matched_by_name(names):
    frame = pd.DataFrame(X.reshape(60, -1), columns=names)
    shuffled = frame.iloc[:, PERMUTATION]
    dataset = load_source((frame[:40], Y[:40]), (shuffled[40:], Y[40:]))
    assert np.array_equal(dataset.test.images[:, 0], X[40:])
    for x in (shuffled, frame.to_numpy()):
        assert np.array_equal(read_source(x, dataset).images[:, 0], X)
    assert np.array_equal(read_source(shuffled.iloc[7], dataset).images[:, 0], X[7:8])


def test_data_frames_and_tables_share_their_column_names(tmp_path):
    frame = pd.DataFrame(X.reshape(60, -1), columns=COLUMN_NAMES["numbered"])
    table_dataset = load_source(write_csv(tmp_path / "a.csv", create_table(X, Y)))
    assert np.array_equal(read_source(frame.iloc[:, ::-1].assign(label="cat"), table_dataset).images[:, 0], X)
    frame.iloc[:, PERMUTATION].to_csv(tmp_path / "b.csv", index=False)
    assert np.array_equal(read_source(tmp_path / "b.csv", load_source((frame, Y))).images[:, 0], X)


def test_missing_column_is_named():
    frame = pd.DataFrame(X.reshape(60, -1), columns=COLUMN_NAMES["grid"])
    with pytest.raises(InputError, match="lacks 1 of the 64 training columns, such as 'bs'"):
        read_source(frame.rename(columns={"bs": "other"}), load_source((frame, Y)))
