"""HDF5 files as MATLAB, interrupted writers and notebooks leave them."""

import h5py
import numpy as np
import pytest

from partrain.data.dataset import load_dataset
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    get_load_error,
    load_source,
    read_source,
    write_matlab,
)

X, Y = create_samples(shape=(6, 8))


@pytest.mark.parametrize("labels", [Y[:, None], Y[None], np.eye(3)[Y], np.eye(3)[Y].T], ids=lambda y: str(y.shape))
@pytest.mark.parametrize(
    "images", [X, X.transpose(1, 2, 0), X.transpose(1, 2, 0)[:, :, None]], ids=lambda x: str(x.shape)
)
def test_matlab_images_are_read_upright(tmp_path, images, labels):
    path = write_matlab(tmp_path / "a.mat", XTrain=images, YTrain=labels)
    dataset = load_source(path)
    assert dataset.shape == (1, 6, 8)
    assert_train_split_equals(dataset, X, Y)
    assert np.array_equal(read_source(path, dataset).images[:, 0], X)


def test_matlab_color_images_keep_their_channels(tmp_path):
    x = create_samples(shape=(3, 6, 8))[0]
    path = write_matlab(tmp_path / "a.h5", X=x.transpose(2, 3, 1, 0), y=Y[:, None])
    assert np.array_equal(load_source(path).train.images, x)


def test_older_matlab_file_names_the_remedy(tmp_path):
    (path := tmp_path / "a.mat").write_bytes(b"MATLAB 5.0 MAT-file".ljust(256))
    assert "-v7.3" in get_load_error(path)


@pytest.mark.parametrize("chunks", [None, X.shape])
@pytest.mark.parametrize(("start", "stop"), [(30, 60), (59, 60), (20, 40)])
def test_partly_written_file_is_refused(tmp_path, chunks, start, stop):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", X.shape, "u1", chunks=chunks)
        file.create_dataset("y", Y.shape, "i8")
        for rows in (slice(start), slice(stop, None)):
            file["x"][rows], file["y"][rows] = X[rows], Y[rows] + 1
    assert f"samples {start} to {stop - 1} are all zeros" in get_load_error(path)
    assert len(load_source(path, allow_out_of_range=True).train) == 60


def test_scattered_blank_images_are_samples(tmp_path):
    x = X * (Y != 2)[:, None, None]
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update(x=x, y=Y)
    assert_train_split_equals(load_source(path), x, Y)


@pytest.mark.parametrize("mode", ["r", "r+", "w"])
def test_file_that_the_caller_has_open_is_read_and_stays_open(tmp_path, mode):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update(x=X, y=Y)
    with h5py.File(path, mode) as file:
        if mode == "w":
            file.update(x=X, y=Y)
        images = file["x"]
        assert_train_split_equals(load_source(path), X, Y)
        assert np.array_equal(images[0], X[0])


def test_byte_labels_must_be_utf_8_except_for_runs_of_reader_version_1(tmp_path):
    words = np.array(["é", "è", "a"])[Y]
    for encoding in ("utf-8", "latin-1"):
        with h5py.File(tmp_path / f"{encoding}.h5", "w") as file:
            file.update(x=X, y=np.strings.encode(words, encoding))
    assert_train_split_equals(load_source(tmp_path / "utf-8.h5"), X, words)
    assert r"sample 0: the label b'\xe9' is not UTF-8" in get_load_error(tmp_path / "latin-1.h5")
    assert load_dataset(tmp_path / "latin-1.h5", reader_version=1).classes == ("a", "\ufffd")
