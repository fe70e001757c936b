"""Parquet and Arrow data sets as the `datasets` library saves them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    encode_png,
    get_load_error,
    load_source,
    read_source,
    save_image,
)

X, Y = create_samples(30)
CLASS_NAMES = ["zebra", "ant", "moose"]
WORDS = np.array(CLASS_NAMES)[Y]


def create_arrow_table(x, y, label_name="species"):
    features = {"img": {"_type": "Image"}, label_name: {"names": CLASS_NAMES, "_type": "ClassLabel"}}
    images = [{"bytes": encode_png(image), "path": None} for image in x]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"img": images, "width": [8] * len(x), label_name: y}, metadata=metadata)


def write_shard(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(table, path)
    return path


@pytest.mark.parametrize(
    "template",
    [
        "{split}-{shard:05}-of-00002.parquet",
        "data/{split}-{shard:05}-of-00002-9fc3a1.parquet",
        "default/{split}/{shard:04}.parquet",
        "{split}/data-{shard:05}-of-00002.arrow",
    ],
)
def test_shards_give_their_splits_and_class_names(tmp_path, template):
    (tmp_path / "README.md").write_text("# Animals")
    save_image(tmp_path / "banner.png", X[0])
    for shard, rows in enumerate((slice(11), slice(11, None))):
        for split, x in (("train", X), ("test", ~X)):
            write_shard(tmp_path / template.format(split=split, shard=shard), create_arrow_table(x[rows], Y[rows]))
    dataset = load_source(tmp_path, None)
    assert_train_split_equals(dataset, X, WORDS)
    assert np.array_equal(dataset.test.images[:, 0], ~X)
    assert np.array_equal(dataset.test.targets, dataset.train.targets)


def test_test_split_labelled_minus_one_is_left_for_predict(tmp_path):
    write_shard(tmp_path / "train.parquet", create_arrow_table(X, Y))
    write_shard(tmp_path / "test.parquet", create_arrow_table(~X, [-1] * 30))
    dataset = load_source(tmp_path, None)
    assert (dataset.summary.records, len(dataset.test)) == (30, 6)
    assert np.array_equal(read_source(tmp_path, dataset).images[:, 0], ~X)
    write_shard(tmp_path / "train.parquet", create_arrow_table(X, [*Y[:-1], -1]))
    assert "sample 29: the label is missing" in get_load_error(tmp_path)


def test_two_configurations_are_not_mixed(tmp_path):
    paths = [write_shard(tmp_path / name / "train-0.parquet", create_arrow_table(X, Y)) for name in ("cropped", "full")]
    assert f"{paths[0]} and {paths[1]}" in get_load_error(tmp_path)
    assert_train_split_equals(load_source(tmp_path / "full"), X, WORDS)


def test_images_that_are_stored_as_paths_are_read_and_named(tmp_path):
    names = [save_image(tmp_path / f"{row}.png", image).name for row, image in enumerate(X)]
    images = [{"bytes": encode_png(X[row]) if row % 2 else None, "path": name} for row, name in enumerate(names)]
    dataset = load_source(write_shard(tmp_path / "a.parquet", pa.table({"image": images, "label": Y})))
    assert_train_split_equals(dataset, X, Y)
    assert list(dataset.train.names) == names


def test_list_columns_keep_their_axes_and_must_have_one_shape(tmp_path):
    x = create_samples(30, (5, 7, 3))[0]
    tags = [["a"] * (row % 3) for row in range(30)]
    path = write_shard(tmp_path / "a.parquet", pa.table({"image": x.tolist(), "tags": tags, "label": Y}))
    assert np.array_equal(load_source(path).train.images, x.transpose(0, 3, 1, 2))
    rows = X.reshape(30, -1).tolist()
    rows[17].pop()
    assert "sample 17: the pixels have" in get_load_error(write_shard(path, pa.table({"x": rows, "y": Y})))


def test_text_labels_are_normalized_and_checked_as_in_text_tables(tmp_path):
    images, y = list(map(encode_png, X)), ["caf\u00e9", "dog"] * 14
    path = write_shard(tmp_path / "a.parquet", pa.table({"image": images, "label": [*y, "cafe\u0301", "dog "]}))
    assert load_source(path).classes == ("caf\u00e9", "dog")
    write_shard(path, pa.table({"image": images, "label": [*y, "dog", "NULL"]}))
    assert "sample 29: the label 'NULL' marks a missing value" in get_load_error(path)
