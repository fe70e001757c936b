import gzip
import struct

import numpy as np
import pytest

from partrain.data.dataset import load_dataset
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    encode_idx,
    get_load_error,
    load_source,
    read_source,
    write_idx,
)

X, Y = create_samples()


@pytest.mark.parametrize(
    "form",
    [
        "{}-{}-idx{}-ubyte",
        "{}-{}-idx{}-ubyte.gz",
        "{}-{}.idx{}-ubyte",
        "qmnist-digits-{}-{}-idx{}-ubyte.gz",
        "KMNIST_{}_{}.IDX{}",
    ],
)
@pytest.mark.parametrize("test", ["t10k", "test"])
def test_idx_files_are_found_under_the_names_people_have(tmp_path, form, test):
    write_idx(tmp_path, X[:40], Y[:40], form.format("train", "images", 3), form.format("train", "labels", 1))
    write_idx(tmp_path, X[40:], Y[40:], form.format(test, "images", 3), form.format(test, "labels", 1))
    dataset = load_source(tmp_path, None)
    assert_train_split_equals(dataset, X[:40], Y[:40])
    assert np.array_equal(dataset.test.images[:, 0], X[40:])
    assert (
        read_source(tmp_path / form.format(test, "images", 3), dataset, labelled=True).targets.tolist()
        == Y[40:].tolist()
    )


def test_one_of_several_sets_is_named_by_its_prefix(tmp_path):
    for name, y in (("digits", Y), ("letters", Y + 1)):
        write_idx(tmp_path, X, y, f"emnist-{name}-train-images-idx3-ubyte", f"emnist-{name}-train-labels-idx1-ubyte")
    assert "'emnist-digits', 'emnist-letters'" in get_load_error(tmp_path)
    assert_train_split_equals(load_source(tmp_path / "emnist-letters"), X.mT, Y + 1)


@pytest.mark.parametrize(("code", "dtype"), [(0x09, "i1"), (0x0B, ">i2"), (0x0C, ">i4"), (0x0D, ">f4"), (0x0E, ">f8")])
def test_every_idx_type_is_read(tmp_path, code, dtype):
    x = X.astype(int) - 128
    (write_idx(tmp_path, X, Y) / "train-images-idx3-ubyte").write_bytes(encode_idx(x.astype(dtype), code))
    assert_train_split_equals(load_source(tmp_path), x, Y)


def corrupt_checksum(content):
    compressed = bytearray(gzip.compress(content))
    compressed[-6] ^= 1
    return compressed


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "ends before all 60 samples"),
        (lambda content: content[:9], "within its header"),
        (lambda content: content + b"\0", "extra bytes after"),
        (lambda content: gzip.compress(content)[:-20], "truncated"),
        (corrupt_checksum, "damaged"),
        (lambda content: b"<html>Not found</html>", "does not begin like an IDX file"),
        (lambda content: content[:4] + struct.pack(">3I", *[2**32 - 1] * 3), "more than it holds"),
        (lambda content: encode_idx(X[:59]), "59 images, but labels of shape (60,)"),
    ],
)
def test_damaged_idx_file_is_refused_by_name(tmp_path, damage, cause):
    path = write_idx(tmp_path, X, Y) / "train-images-idx3-ubyte"
    path.write_bytes(damage(path.read_bytes()))
    message = get_load_error(tmp_path)
    assert str(path) in message
    assert cause in message


def test_images_without_their_labels_can_only_be_predicted(tmp_path):
    (write_idx(tmp_path, X, Y) / "train-labels-idx1-ubyte").unlink()
    assert "no file of labels" in get_load_error(tmp_path)
    assert len(read_source(tmp_path, load_source((X, Y)))) == 60


def test_emnist_is_read_upright_except_for_runs_of_reader_version_1(tmp_path):
    x, y = create_samples(shape=(6, 8))
    write_idx(tmp_path, x.mT, y, "emnist-letters-train-images-idx3-ubyte", "emnist-letters-train-labels-idx1-ubyte")
    for dataset, expected in ((load_dataset(tmp_path), x), (load_dataset(tmp_path, reader_version=1), x.mT)):
        assert np.array_equal(dataset.train.images[:, 0], expected)
        assert np.array_equal(read_source(tmp_path, dataset).images[:, 0], expected)
