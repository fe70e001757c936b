import io
import zipfile

import h5py
import numpy as np
import pytest

from partrain.data import storage
from partrain.data.dataset import read_samples
from partrain.errors import InputError
from partrain.shapes import Shape
from tests.data.samples import assert_train_split_equals, create_samples, get_load_error, load_source, read_source

X, Y = create_samples()


def write(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.mark.parametrize("name", ["a.npz", "a.h5"])
@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test x_val y_val",
        "X_train Y_train X_test Y_test X_valid Y_valid",
        "train_images train_labels test_images test_labels val_images val_labels",
    ],
)
def test_array_file_provides_its_own_splits(tmp_path, name, keys):
    arrays = X[:30], Y[:30, None], X[30:50], Y[30:50, None], X[50:], Y[50:, None]
    path = write(tmp_path / name, **dict(zip(keys.split(), arrays, strict=True)))
    dataset = load_source(path, None)
    assert_train_split_equals(dataset, X[:30], Y[:30])
    assert np.array_equal(dataset.validation.images[:, 0], X[50:])
    assert np.array_equal(dataset.test.images[:, 0], X[30:50])
    assert [
        (split.name, len(split)) for split in (read_source(path, dataset, name) for name in (None, "train", "all"))
    ] == [
        ("test", 20),
        ("train", 30),
        ("all", 60),
    ]


@pytest.mark.parametrize("dtype", ["bool", "int8", ">u2", "int64", "uint64", "float16", ">f4", "float64", "longdouble"])
@pytest.mark.parametrize("order", "CF")
def test_any_ordinary_dtype_and_order_gives_the_same_samples(tmp_path, dtype, order):
    x = np.array(X % 2, dtype, order=order)
    for data in ((x, Y), write(tmp_path / "a.npz", x=x, y=Y)):
        assert load_source(data).fingerprint == load_source((X % 2, Y)).fingerprint


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 8, 6), (4, 5, 9), (3, 4, 4)])
def test_channels_are_found_first_or_last(shape):
    x, y = create_samples(shape=shape)
    for given, axis in ((x, "first"), (x.transpose(0, 2, 3, 1), "last")):
        dataset = load_source((given, y))
        assert np.array_equal(dataset.train.images, x)
        assert axis in dataset.summary.guesses[0]


def test_volumes_are_not_read_as_channels_by_default():
    x, y = create_samples(shape=(8, 8, 8))
    assert "3D volumes" in get_load_error((x, y))
    assert "3D volumes" in get_load_error((x[:, None], y))
    dataset = load_source((x, y), maps_axis="last")
    assert np.array_equal(dataset.train.images, x.transpose(0, 3, 1, 2))
    assert np.array_equal(read_source(x, dataset).images, dataset.train.images)


def test_one_faulty_row_among_one_hot_rows_is_named():
    for row in ([1, 1, 0], [0, 0, 0], [0.5, 0.5, 0]):
        y = np.eye(3)[Y]
        y[17] = row
        message = get_load_error((X, y))
        assert "sample 17: " in message and "--task multilabel" in message


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (Y * 5.0, [0.0, 5.0, 10.0]),
        (Y > 0, [False, True]),
        (Y.astype(str), ["0", "1", "2"]),
        (np.array([b"b", b"a", "é".encode()])[Y], ["a", "b", "é"]),
        (np.array(["b", "a", "c"], object)[Y], ["a", "b", "c"]),
        (Y + 2**60, [2**60, 2**60 + 1, 2**60 + 2]),
    ],
)
def test_labels_come_back_as_they_were_given(y, labels):
    dataset = load_source((X, y))
    actual = dataset.preparation.labels(dataset.classes)
    assert (actual, type(actual[0])) == (labels, type(labels[0]))


@pytest.mark.parametrize("shape", [(), (5,), (3, 3), (2, 3, 3)])
def test_other_targets_under_mse_mean_regression(shape):
    y = np.random.default_rng(0).normal(size=(60, *shape))
    dataset = load_source((X, y), 0.2, loss="mse")
    assert (dataset.classes, len(dataset.test), dataset.train.targets.dtype) == ((), 12, np.float32)
    assert np.array_equal(dataset.train.targets.reshape(y.shape), y.astype(np.float32))
    assert "--task regress" in get_load_error((X, y))


def test_labels_under_mse_stay_labels_unless_the_task_says_otherwise():
    assert (
        load_source((X, Y), loss="mse").classes == load_source((X, np.eye(3)[Y]), loss="mse").classes == ("0", "1", "2")
    )
    assert load_source((X, Y), task="regress").preparation.target_shape == (1, 1, 1)


def test_one_sample_is_enough_for_regression():
    dataset = load_source((X[:1], np.arange(9).reshape(1, 3, 3)), None, loss="mse")
    assert (len(dataset.train), dataset.test) == (1, None)


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (X, Y[1:], "60 images, but labels of shape (59,)"),
        (X, Y * 0, "every sample has the label '0'"),
        (X, np.where(Y == 2, np.nan, Y), "sample 2: the label is missing"),
        (X, [None, *Y[1:]], "sample 0"),
        (np.where(np.arange(60)[:, None, None] == 9, np.inf, X), Y, "sample 9: inf is not a finite"),
        (X[:0], Y[:0], "no samples"),
        (X[:, :0], Y, "hold no values"),
        (X * 1j, Y, "real numbers"),
        ([X[0], X[1, :4]], Y[:2], "in one shape"),
        (X, None, "has no labels"),
        (np.broadcast_to(np.uint8(0), (2, 9000, 9000)), [0, 1], "too large"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(x, y, cause):
    assert cause in get_load_error((x, y))


def test_shape_scales_arrays_and_new_ones_follow():
    x = np.full((60, 8, 16), 200, np.uint8)
    dataset = load_source((x, Y), shape=Shape(1, 4, 4))
    assert dataset.train.images[0, 0].tolist() == [[0] * 4, [200] * 4, [200] * 4, [0] * 4]
    assert np.array_equal(read_source(x, dataset).images, dataset.train.images)
    with pytest.raises(InputError, match="are 1x8x16, but the training samples are 1x8x8"):
        read_source(x, load_source((X, Y)))


def test_one_image_or_a_single_array_can_be_predicted(tmp_path):
    dataset = load_source((X, Y))
    np.save(tmp_path / "a.npy", X[:1])
    np.savez(tmp_path / "a.npz", X[:1])
    for data in (
        X[0],
        X[0].ravel(),
        X[:1],
        X[:1].reshape(1, -1),
        X[0, ..., None],
        tmp_path / "a.npy",
        tmp_path / "a.npz",
    ):
        assert np.array_equal(read_source(data, dataset).images, X[:1, None])


def test_chunks_of_hdf5_need_not_line_up_with_those_of_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_SIZE", 7 * 64)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(25, 3, 8), compression="lzf")
        file["y"] = ["cat", "dog", "owl"] * 20
    assert_train_split_equals(load_source(tmp_path / "a.h5"), X, ["cat", "dog", "owl"] * 20)


def test_unknown_array_names_are_listed(tmp_path):
    assert "holds a, b. Name its arrays x and y" in get_load_error(write(tmp_path / "a.npz", a=X, b=Y))


def test_npz_file_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "pickled" in get_load_error(write(tmp_path / "a.npz", x=X[:1], y=np.array([Marker()])))
    assert not (tmp_path / "ran").exists()


def test_npz_file_cannot_declare_more_than_it_holds(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": True, "shape": (10**9, 28, 28)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert "more than it holds" in get_load_error(tmp_path / "a.npz")


def create_virtual(file, other):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource(other, "x", X.shape)
    file.create_virtual_dataset("x", layout)


def create_half_written(file, other):
    file.create_dataset("x", X.shape, X.dtype, chunks=(10, 8, 8))[:30] = X[:30]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda file, other: file.update(x=h5py.ExternalLink(other, "x")), "is a link"),
        (lambda file, other: file.update(x=h5py.SoftLink("/y")), "is a link"),
        (lambda file, other: file.create_dataset("x", X.shape, "u1", external=[(other, 0, X.size)]), "other files"),
        (create_virtual, "other files"),
        (lambda file, other: file.create_dataset("x", (10**9, 28, 28), "u1", chunks=True), "more than it holds"),
        (lambda file, other: file.create_dataset("x", X.shape, "u1"), "never written"),
        (create_half_written, "never written"),
        (lambda file, other: file.create_dataset("x", data=X, compression=32015, allow_unknown_filter=True), "filter"),
        (lambda file, other: file.create_group("x"), "not an array"),
    ],
)
def test_hdf5_file_cannot_refer_to_other_files(tmp_path, make, cause):
    other = write(tmp_path / "other.h5", x=X)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["y"] = Y
        make(file, str(other))
    assert cause in get_load_error(tmp_path / "a.h5")


def test_require_part_refuses_to_choose_among_splits(tmp_path):
    path = write(tmp_path / "a.npz", x_train=X[:40], y_train=Y[:40], x_test=X[40:], y_test=Y[40:])
    dataset = load_source(path)
    model = dataset.preparation, dataset.classes
    with pytest.raises(InputError, match='part="train" or part="test" or part="all"'):
        read_samples(path, *model, require_part=True)
    assert len(read_samples(path, *model, "all", require_part=True)) == 60
    assert len(read_samples((X, Y), *model, require_part=True)) == 60
