"""Small samples, and the ways of writing them down."""

import gzip
import io
import struct

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from partrain.data.dataset import load_dataset, read_samples
from partrain.data.options import ReaderOptions
from partrain.errors import InputError


def create_samples(count=60, shape=(8, 8), classes=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8), np.arange(count) % classes


def create_smooth_samples(count=30, side=8):
    """Color images, channels first, whose neighboring pixels are alike."""
    random = np.random.default_rng(0)
    ramp = np.add.outer(np.arange(side), np.arange(side)) * random.integers(1, 4, (count, 3, 1, 1))
    return (ramp + random.integers(0, 200, (count, 3, 1, 1))).astype(np.uint8), np.arange(count) % 3


def load_source(data, test=0, validation=None, seed=0, **options):
    return load_dataset(data, test, validation, seed, ReaderOptions(**options))


def read_source(data, dataset, split=None, labelled=False, **options):
    return read_samples(data, dataset.preparation, dataset.classes, split, ReaderOptions(**options), labelled=labelled)


def get_load_error(data, *arguments, **options):
    with pytest.raises(InputError) as caught:
        load_source(data, *arguments, **options)
    return str(caught.value)


def assert_train_split_equals(dataset, x, y):
    assert np.array_equal(dataset.train.images, np.reshape(x, dataset.train.images.shape))
    assert [dataset.classes[target] for target in dataset.train.targets] == [str(label) for label in y]


def create_table(x, y=None, header=True, label_last=False):
    """A table as lists of cells."""
    table = [list(map(str, image.ravel())) for image in x]
    names = [f"pixel{column}" for column in range(x[0].size)]
    if y is not None:
        for row, label in zip([names, *table], ["label", *y], strict=True):
            row.insert(len(row) if label_last else 0, str(label))
    return [names, *table] if header else table


def format_table(table, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in table)


def write_csv(path, table):
    path.write_text(format_table(table))
    return path


def encode_idx(array, code=0x08):
    return struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape) + array.tobytes()


def write_idx(directory, x, y, images="train-images-idx3-ubyte", labels="train-labels-idx1-ubyte"):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in ((images, x), (labels, y)):
        content = encode_idx(array.astype(np.uint8))
        (directory / name).write_bytes(gzip.compress(content) if name.lower().endswith(".gz") else content)
    return directory


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_directory(directory, x, y, suffix="png"):
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        save_image(directory / str(label) / f"{index:04}.{suffix}", image)
    return directory


def write_parquet(directory, x, y):
    pixels = {f"pixel{index}": column.astype(np.int64) for index, column in enumerate(x.reshape(len(x), -1).T)}
    pq.write_table(pa.table(pixels | {"label": y}), directory / "a.parquet", row_group_size=len(x) // 3)
    return directory / "a.parquet"


def write_npz(directory, x, y):
    np.savez_compressed(directory / "a.npz", x=x.astype(np.float64), y=y)
    return directory / "a.npz"


def write_hdf5(directory, x, y):
    with h5py.File(directory / "a.h5", "w") as file:
        file.create_dataset("x", data=x[..., None].astype(">i2"), compression="gzip")
        file["y"] = np.eye(y.max() + 1)[y]
    return directory / "a.h5"


WRITERS = {
    "idx": write_idx,
    "csv": lambda directory, x, y: write_csv(directory / "a.csv", create_table(x, y)),
    "parquet": write_parquet,
    "npz": write_npz,
    "hdf5": write_hdf5,
    "memory": lambda directory, x, y: (np.asfortranarray(x.astype(np.float16)), y.tolist()),
}


def write_matlab(path, **matrices):
    """Write `matrices`, which have MATLAB's shapes, as `save -v7.3` does: with reversed axes, after a header."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, matrix in matrices.items():
            file[name] = np.asarray(matrix, np.float64).T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


def encode_png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
