"""Multi-label targets: 0/1 columns, lists in a cell, and multi-hot arrays."""

import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import (
    create_samples,
    create_table,
    encode_png,
    get_load_error,
    load_source,
    read_source,
    save_image,
    write_csv,
)

NAMES = ("crack", "dent", "rust", "scratch")
X, _ = create_samples(40)
Y = (np.random.default_rng(1).random((40, 4)) < 0.4).astype(np.uint8)
LISTS = [[name for name, is_set in zip(NAMES, row, strict=True) if is_set] for row in Y]


@pytest.fixture
def write_labels(tmp_path):
    for index, image in enumerate(X):
        save_image(tmp_path / "images" / f"{index}.png", image)

    def write_table(header, rows, name="labels.csv"):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([["file", *header], *([f"{index}.png", *row] for index, row in enumerate(rows))])
        return tmp_path / name

    return write_table


def assert_has_labels(dataset, classes=NAMES):
    assert (dataset.preparation.task, dataset.classes) == ("multilabel", classes)
    assert dataset.train.targets.dtype == np.uint8
    assert np.array_equal(dataset.train.targets, Y)
    assert dataset.summary.counts == tuple(Y.sum(axis=0))


@pytest.mark.parametrize("dtype", [int, float, bool])
def test_indicator_columns_are_labels_in_column_order(write_labels, dtype):
    names = ("sea", "desert", "trees", "mountains")
    assert_has_labels(load_source(write_labels(names, Y.astype(dtype).tolist())), names)


@pytest.mark.parametrize(
    "format_list", [";".join, "|".join, ",".join, ", ".join, " ".join, str, json.dumps, lambda row: str(tuple(row))]
)
def test_lists_in_a_cell_are_split(write_labels, format_list):
    assert [] in LISTS
    assert_has_labels(load_source(write_labels(["tags"], [[format_list(row)] for row in LISTS])))


@pytest.mark.parametrize(
    "format_row", [lambda row: " ".join(map(str, np.flatnonzero(row))), lambda row: str(row.tolist()), str]
)
def test_numbers_in_a_cell_are_indices_or_multi_hot_rows(write_labels, format_row):
    dataset = load_source(write_labels(["target"], [[format_row(row)] for row in Y]))
    assert_has_labels(dataset, ("0", "1", "2", "3"))
    assert dataset.preparation.labels(dataset.classes) == [0, 1, 2, 3]


@pytest.mark.parametrize("y", [Y, Y.astype(bool), Y.astype(np.float32), Y.tolist(), [np.flatnonzero(row) for row in Y]])
def test_multi_hot_arrays_and_index_lists_are_multilabel(y):
    assert_has_labels(load_source((X, y)), ("0", "1", "2", "3"))


@pytest.mark.parametrize("y", [LISTS, list(map(set, LISTS)), pd.Series(LISTS), list(map(";".join, LISTS))])
def test_python_lists_of_names_are_multilabel(y):
    assert_has_labels(load_source((X, y)))
    assert_has_labels(load_source((list(map(encode_png, X)), y)))


def test_a_data_frame_of_labels_gives_their_names():
    assert_has_labels(load_source((X, pd.DataFrame(Y, columns=NAMES))))


def test_list_columns_of_parquet_use_hugging_face_class_names(tmp_path):
    features = {"labels": {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.table(
        {"image": list(map(encode_png, X)), "labels": [np.flatnonzero(row).tolist() for row in Y]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, tmp_path / "a.parquet")
    assert_has_labels(load_source(tmp_path / "a.parquet"))


def test_pixel_tables_take_several_label_columns(tmp_path):
    rows = [list(NAMES), *Y.astype(str).tolist()]
    path = write_csv(tmp_path / "a.csv", [left + right for left, right in zip(rows, create_table(X), strict=True)])
    assert_has_labels(load_source(path, label_column=",".join(NAMES)))


def test_task_multilabel_selects_the_indicator_columns(write_labels):
    path = write_labels(["age", *NAMES], [[20 + index % 7, *row] for index, row in enumerate(Y.tolist())])
    assert "--task multilabel" in get_load_error(path)
    assert_has_labels(load_source(path, task="multilabel"))


@pytest.mark.parametrize(
    "names",
    [
        ["red apple", "green apple", "red pepper", "green pepper", "apple"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["apple, healthy", "apple, scab", "pear, healthy", "pear, scab"],
        ["speed limit 30", "speed limit 50", "end of speed limit", "stop"],
        ["mild demented", "very mild demented", "non demented", "moderate demented"],
    ],
)
def test_class_names_with_separators_stay_single_labels(write_labels, names):
    dataset = load_source(write_labels(["label"], [[names[index % len(names)]] for index in range(40)]))
    assert (dataset.preparation.task, dataset.classes) == ("classify", tuple(sorted(names)))


def test_the_task_option_overrides_the_inference(write_labels):
    cells = [";".join(row) or "clean" for row in LISTS]
    assert load_source(write_labels(["label"], [[cell] for cell in cells]), task="classify").classes == tuple(
        sorted(set(cells))
    )
    assert load_source((X, Y), task="regress").preparation.task == "regress"
    assert load_source((X, Y), loss="mse").preparation.task == "regress"
    assert np.array_equal(load_source((X, np.arange(40) % 3), task="multilabel").train.targets[:3], np.eye(3))


def test_one_list_among_single_labels_is_named(write_labels):
    path = write_labels(["label"], [["cat;dog" if index == 5 else ("cat", "dog")[index % 2]] for index in range(40)])
    assert "line 7: it has 2 labels" in get_load_error(path)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("", "line 9: column 'rust' is empty"),
        ("#N/A", "line 9: column 'rust' holds '#N/A'"),
        (2, "line 9: the label 'rust' is 2"),
    ],
)
def test_a_cell_that_is_not_0_or_1_is_named(write_labels, cell, expected):
    rows = Y.tolist()
    rows[7][2] = cell
    assert expected in get_load_error(write_labels(NAMES, rows))


@pytest.mark.parametrize("cell", ["Dent;rust", "rust;<b>dent</b>", "#N/A"])
def test_a_stray_spelling_in_a_list_is_named(write_labels, cell):
    rows = [[";".join(row)] for row in LISTS]
    rows[7] = [cell]
    assert "line 9: " in get_load_error(write_labels(["labels"], rows))


def test_held_out_labels_are_matched_by_name_in_either_form(write_labels):
    columns = write_labels(NAMES[::-1], Y[:, ::-1].tolist(), "columns.csv")
    lists = write_labels(["labels"], [[" ".join(row)] for row in LISTS], "lists.csv")
    assert np.array_equal(read_source(columns, load_source(lists), labelled=True).targets, Y)
    assert np.array_equal(read_source(lists, load_source(columns), labelled=True).targets, Y[:, ::-1])
    assert np.array_equal(read_source((X, Y), load_source(lists), labelled=True).targets, Y)
    unknown = write_labels(["labels"], [["dent;hole"]], "unknown.csv")
    assert "line 2: the training data does not have the label 'hole'" in get_load_error(lists, unknown)
    assert "(samples, 4)" in get_load_error(lists, (X, Y[:, :3]))


@pytest.mark.parametrize("seed", range(3))
def test_splits_hold_a_fifth_of_every_label(seed):
    x, _ = create_samples(500)
    y = np.random.default_rng(seed).random((500, 6)) < [0.6, 0.4, 0.2, 0.1, 0.04, 0.02]
    dataset = load_source((x, y), 0.2, seed=seed)
    assert len(dataset.test) == 100
    assert np.abs(y[dataset.test.index].sum(axis=0) - 0.2 * y.sum(axis=0)).max() <= 1.5
    reversed_test = load_source((x[::-1], y[::-1]), 0.2, seed=seed).test
    assert sorted(499 - reversed_test.index) == sorted(dataset.test.index)
