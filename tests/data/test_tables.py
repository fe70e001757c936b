import io
import zipfile
from compression import bz2, gzip, lzma, zstd

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partrain.data import delimited, uint8_parser
from partrain.errors import InputError
from partrain.shapes import Shape
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    create_smooth_samples,
    create_table,
    format_table,
    get_load_error,
    load_source,
    read_source,
    write_csv,
)

X, Y = create_samples()


def add_row_numbers(table, name, first=0):
    header = [[name, *table[0]]] if name is not None else []
    return header + [[str(index), *row] for index, row in enumerate(table[len(header) :], first)]


def compress_zip(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("train.csv", content)
        archive.writestr("__MACOSX/._train.csv", "")
    return file.getvalue()


ANY_TABLE = {
    "plain": format_table,
    "semicolons": lambda table: format_table(table, ";"),
    "tabs": lambda table: format_table(table, "\t"),
    "bars": lambda table: format_table(table, "|"),
    "spaces": lambda table: format_table(table, "  "),
    "padded": lambda table: format_table(table, " , "),
    "byte-order mark": lambda table: "\ufeff" + format_table(table),
    "crlf": lambda table: format_table(table).replace("\n", "\r\n"),
    "cr": lambda table: format_table(table).replace("\n", "\r"),
    "no last newline": lambda table: format_table(table).strip(),
    "quoted": lambda table: format_table([[f'"{cell}"' for cell in row] for row in table]),
    "quoted and padded": lambda table: format_table([[f'"{cell}"' for cell in row] for row in table], ", "),
    "blank lines": lambda table: "\n" + format_table(table).replace("\n", "\n\n") + ",,,\n",
    "title": lambda table: "My digits, 2024\n\n" + format_table(table),
    "padded title": lambda table: "Größe" + "," * 64 + "\n" + format_table(table),
    "capitals": lambda table: format_table(table).upper(),
    "trailing delimiter": lambda table: format_table(table).replace("\n", ",\n"),
    "floats": lambda table: format_table([[f"{cell}.0" if cell.isdigit() else cell for cell in row] for row in table]),
    "decimal commas": lambda table: format_table([[f"{c},0" if c.isdigit() else c for c in row] for row in table], ";"),
    "gzip": lambda table: gzip.compress(format_table(table).encode()),
    "bzip2": lambda table: bz2.compress(format_table(table).encode()),
    "xz": lambda table: lzma.compress(format_table(table).encode()),
    "zstandard": lambda table: zstd.compress(format_table(table).encode()),
    "zip": lambda table: compress_zip(format_table(table)),
}
WITH_HEADER = {
    "pandas index": lambda table: add_row_numbers(table, ""),
    "read back by pandas": lambda table: add_row_numbers(table, "Unnamed: 0"),
    "ids": lambda table: add_row_numbers(table, "ImageId", 100),
    "r row names": lambda table: table[:1] + add_row_numbers(table[1:], None, 1),
    "remarks": lambda table: [[*table[0], "note"]] + [[*row, '"fine, ""good""\nreally"'] for row in table[1:]],
    "numbers that are no pixels": lambda table: [["fold", *table[0]]] + [["1", *row] for row in table[1:]],
    "numbered columns": lambda table: [list(map(str, range(65))), *table[1:]],
    "numbered pixels": lambda table: [[name.removeprefix("pixel") for name in table[0]], *table[1:]],
    "sorted by name": lambda table: list(zip(*sorted(zip(*table, strict=True)), strict=True)),
    "other label name": lambda table: [[name.replace("label", "kind") for name in table[0]], *table[1:]],
}


@pytest.mark.parametrize("label_last", [False, True])
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("form", ANY_TABLE)
def test_table_as_people_save_it_gives_the_clean_samples(tmp_path, form, header, label_last):
    content = ANY_TABLE[form](create_table(X, Y, header, label_last))
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_train_split_equals(load_source(tmp_path / "a.csv"), X, Y)


@pytest.mark.parametrize("label_last", [False, True])
@pytest.mark.parametrize("form", WITH_HEADER)
def test_columns_that_are_not_pixels_are_ignored(tmp_path, form, label_last):
    assert_train_split_equals(
        load_source(write_csv(tmp_path / "a.csv", WITH_HEADER[form](create_table(X, Y, True, label_last)))), X, Y
    )


@pytest.mark.parametrize("labels", [Y, np.array(["cat", "dog", "owl"])[Y]])
@pytest.mark.parametrize("label_last", [False, True])
def test_row_numbers_without_a_header_are_ignored(tmp_path, labels, label_last):
    assert_train_split_equals(
        load_source(write_csv(tmp_path / "a.csv", add_row_numbers(create_table(X, labels, False, label_last), None))),
        X,
        labels,
    )


INVALID_CELLS = st.sampled_from(["", "007", "256", "0001", "1000", "-1", "1.5", " 1", "é", "1,2", "1\n2"])


@given(
    st.lists(st.lists(st.integers(0, 255).map(str), min_size=3, max_size=3), min_size=1),
    st.none() | INVALID_CELLS,
    st.data(),
)
def test_uint8_parser_agrees_with_int_or_declines(table, invalid_cell, data):
    if invalid_cell is not None:
        data.draw(st.sampled_from(table))[data.draw(st.integers(0, 2))] = invalid_cell
    actual = uint8_parser.parse_rows([format_table([row]) for row in table], ",", 3)
    if invalid_cell in (None, "007"):
        assert actual.tolist() == [list(map(int, row)) for row in table]
    else:
        assert actual is None


@pytest.mark.parametrize("invalid_cell", ["7.0", "7", "7.5", "7.05", "7.00", ".0", "7.0.0", "256.0"])
def test_uint8_parser_drops_only_decimals_that_are_zero(invalid_cell):
    actual = uint8_parser.parse_rows([f"1.0,{invalid_cell},30.0\n"], ",", 3)
    assert (actual is not None and actual.tolist()) == (invalid_cell in ("7.0", "7") and [[1, 7, 30]])


@pytest.mark.parametrize("label_last", [False, True])
def test_text_labels_beside_the_pixels_keep_their_spelling(tmp_path, monkeypatch, label_last):
    monkeypatch.setattr(delimited.storage, "CHUNK_SIZE", 500)
    names = np.array(["cat", "sea lion"] * 25 + ['a, "b"'] * 10)
    quoted = ['"' + name.replace('"', '""') + '"' for name in names]
    assert_train_split_equals(
        load_source(write_csv(tmp_path / "a.csv", add_row_numbers(create_table(X, quoted, True, label_last), "id"))),
        X,
        names,
    )


def test_what_savetxt_writes_is_read(tmp_path):
    np.savetxt(
        tmp_path / "a.txt", np.c_[X.reshape(60, -1) / 255, Y], header=" ".join(create_table(X, Y, label_last=True)[0])
    )
    assert_train_split_equals(load_source(tmp_path / "a.txt"), (X / 255).astype(np.float32), Y)


def test_every_inference_is_reported(tmp_path):
    (path := tmp_path / "a.csv").write_text("Digits\n" + format_table(add_row_numbers(create_table(X, Y), "id")))
    guesses = " ".join(load_source(path).summary.guesses)
    for expected in (
        "title",
        "line 2 is inferred to be a header",
        "column 'label'",
        "not pixels: column 'id'",
        "1x8x8",
    ):
        assert expected in guesses


@pytest.mark.parametrize("label_last", [False, True])
def test_label_is_found_in_rows_sorted_by_it_with_blank_corners(tmp_path, label_last):
    x, y = create_samples(1000)
    x[:, [0, -1]], y = 0, np.sort(y)
    assert_train_split_equals(load_source(write_csv(tmp_path / "a.csv", create_table(x, y, False, label_last))), x, y)


def test_label_that_looks_like_the_pixels_needs_its_option(tmp_path):
    x, y = X % 2, Y % 2
    path = write_csv(tmp_path / "a.csv", create_table(x, y, header=False, label_last=True))
    assert "--label-column" in get_load_error(path)
    assert_train_split_equals(load_source(path, label_column="last"), x, y)


def test_label_column_is_chosen_by_name_wherever_it_stands(tmp_path):
    table = [
        [*row[:9], str(other), *row[9:]] for row, other in zip(create_table(X, Y), ["Class", *(2 - Y)], strict=True)
    ]
    path = write_csv(tmp_path / "a.csv", table)
    assert "could be column 'label' or column 'Class'" in get_load_error(path)
    assert_train_split_equals(load_source(path, label_column="class"), X, 2 - Y)
    assert "Did you mean label?" in get_load_error(path, label_column="lable")


def test_first_line_that_could_be_either_needs_its_option(tmp_path):
    table = create_table(X, Y, header=False)
    table[0][0] = "label"
    path = write_csv(tmp_path / "a.csv", table)
    assert "line 1 could be a header or a sample. Pass --header" in get_load_error(path)
    assert_train_split_equals(load_source(path, header=True), X[1:], Y[1:])


@pytest.mark.parametrize(
    ("label_texts", "labels"),
    [
        (["10", "9", "-1"], [-1, 9, 10]),
        (["1", "5", "7"], [1, 5, 7]),
        (["007", "02", "1"], ["1", "02", "007"]),
        (["b", "B", "10"], ["10", "B", "b"]),
        (["=1+1", "[red]é", "None"], ["=1+1", "None", "[red]é"]),
    ],
)
def test_labels_keep_their_spelling_in_order_of_value_or_code_point(tmp_path, label_texts, labels):
    y = np.array(label_texts)[Y]
    dataset = load_source(write_csv(tmp_path / "a.csv", create_table(X, y)))
    assert_train_split_equals(dataset, X, y)
    assert dataset.preparation.labels(dataset.classes) == labels


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("row", [0, 41, 59])
@pytest.mark.parametrize(
    ("column", "cells", "cause"),
    [
        (5, [], "64 values, but the other rows have 65"),
        (5, ["1", "2"], "66 values, but the other rows have 65"),
        (5, [""], "is empty"),
        (5, ["NaN"], "not a finite"),
        (5, ["1e39"], "not a finite"),
        (5, ["x"], "holds 'x'"),
        (5, ['"1'], "quote"),
        (0, [""], "label is missing"),
        (0, ["NaN"], "label is missing"),
    ],
)
def test_bad_row_is_reported_with_file_and_line(tmp_path, header, row, column, cells, cause):
    table = create_table(X, Y, header)
    table[row + header][column : column + 1] = cells
    (path := tmp_path / "a.csv").write_text("\n" + format_table(table))
    message = get_load_error(path)
    assert message.startswith(f"{path}, line {row + header + 2}:")
    assert cause in message


def test_row_of_totals_does_not_become_a_class(tmp_path):
    assert "line 62: the label is 'Total'" in get_load_error(
        write_csv(tmp_path / "a.csv", [*create_table(X, Y), ["Total"] + ["9"] * 64])
    )


def test_comma_that_could_mark_thousands_is_not_guessed(tmp_path):
    table = create_table(X, Y)
    table[3][3] = "1,234"
    (path := tmp_path / "a.csv").write_text(format_table(table, ";"))
    assert "line 4: column 'pixel2' holds '1,234'" in get_load_error(path)


@pytest.mark.parametrize("delimiter", ";\t|")
@pytest.mark.parametrize("row", [3, 190])
def test_point_that_could_mark_thousands_is_not_guessed(tmp_path, delimiter, row):
    table = create_table(*create_samples(200))
    table[row][3] = "1.234"
    (path := tmp_path / "a.csv").write_text(format_table(table, delimiter))
    assert f"line {row + 1}: the point in 1.234 could mark thousands" in get_load_error(path)
    table[-1][4] = "0.125"
    path.write_text(format_table(table, delimiter))
    assert load_source(path).train.images[row - 1, 0, 0, 2] == np.float32(1.234)


@pytest.mark.parametrize(
    "stray",
    [
        "#N/A",
        "NULL",
        "nan",
        "NA",
        "#REF!",
        "?",
        "Total",
        "Grand Total",
        "cat.",
        "ｃａｔ",
        "<b>cat</b>",
        "sea_lion",
        "catt",
        "brid",
    ],
)
def test_stray_label_does_not_become_a_class(tmp_path, stray):
    y = ["cat", "sea lion", "bird"] * 20
    y[40] = stray
    path = write_csv(tmp_path / "a.csv", create_table(X, y))
    assert get_load_error(path).startswith(f"{path}, line 42: ")
    assert stray in load_source(path, task="classify").classes


@pytest.mark.parametrize(
    "y",
    [
        ["cat", "dog"] * 29 + ["bat", "owl"],
        ["class 1", "class 2"] * 29 + ["class 12", "class 3"],
        ["none", "mild", "null"] * 20,
        ["AB+"] * 52 + ["AB-"] * 8,
        ["normal"] * 58 + ["abnormal"] * 2,
    ],
    ids=lambda y: y[-1],
)
def test_rare_or_unusual_classes_are_kept(tmp_path, y):
    assert_train_split_equals(load_source(write_csv(tmp_path / "a.csv", create_table(X, y))), X, y)


def test_rows_of_empty_cells_keep_the_numbers_of_later_rows(tmp_path):
    header, *rows = add_row_numbers(create_table(X[:4]), "id", 70)
    empty = [""] * 65
    path = write_csv(tmp_path / "a.csv", [header, rows[0], empty, [], rows[1], empty, empty, *rows[2:], empty])
    split = read_source(path, load_source((X, Y)))
    assert (list(split.names), split.columns) == ([0, 2, 5, 6], {"id": ["70", "71", "72", "73"]})


def test_label_column_is_chosen_by_number(tmp_path):
    table = [[*row[:9], str(label), *row[9:]] for row, label in zip(create_table(X, header=False), Y, strict=True)]
    assert_train_split_equals(load_source(write_csv(tmp_path / "a.csv", table), label_column="10"), X, Y)


def test_cell_of_space_separated_pixels_is_an_image(tmp_path):
    rows = [[str(y), " ".join(map(str, x.flat)), "Training"] for x, y in zip(X, Y, strict=True)]
    path = write_csv(tmp_path / "a.csv", [["emotion", "pixels", "Usage"], *rows])
    for options in ({}, {"label_column": "emotion"}):
        assert_train_split_equals(load_source(path, **options), X, Y)
    for suffix in (" 7", "x"):
        write_csv(path, [*rows, ["1", rows[0][1] + suffix, "Training"]])
        assert "line 61: the pixels" in get_load_error(path)


def test_empty_column_of_pixels_is_named(tmp_path):
    header, *table = create_table(X, Y)
    path = write_csv(tmp_path / "a.csv", [header, *([*row[:-1], ""] for row in table)])
    assert "line 2: column 'pixel63' is empty" in get_load_error(path)


def test_typo_does_not_become_a_class(tmp_path):
    y = ["caf\u00e9", "dog"] * 29 + ["cafe\u0301", "dog"]
    assert load_source(write_csv(tmp_path / "a.csv", create_table(X, y))).classes == ("caf\u00e9", "dog")
    path = write_csv(tmp_path / "a.csv", create_table(X, [*y[:-1], "DOG"]))
    assert "line 61: 'DOG' is 'dog' elsewhere" in get_load_error(path)
    assert len(load_source(path, task="classify").classes) == 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_table_in_another_encoding_is_refused(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text(format_table(create_table(X, np.array(["a", "é", "c"])[Y])), encoding)
    assert "a.csv is not UTF-8 text" in get_load_error(path)


def test_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_LINE_LENGTH", 100)
    assert "line 1: a row of over 100 characters" in get_load_error(write_csv(tmp_path / "a.csv", create_table(X, Y)))


def test_rows_that_are_no_square_need_a_shape(tmp_path):
    x, y = create_samples(shape=(5, 7))
    for header in (False, True):
        path = write_csv(tmp_path / "a.csv", create_table(x, y, header))
        assert "--shape" in get_load_error(path)
        assert "1x6x7 needs 42" in get_load_error(path, shape=Shape(1, 6, 7))
        assert np.array_equal(load_source(path, shape=Shape(1, 5, 7)).train.images[:, 0], x)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_order_of_colors_in_a_row_is_found_and_kept_for_new_rows(tmp_path, axes):
    x, y = create_smooth_samples()
    dataset = load_source(write_csv(tmp_path / "a.csv", create_table(x.transpose(axes), y)))
    assert np.array_equal(dataset.train.images, x)
    noise = create_samples(shape=(3, 8, 8))[0]
    assert np.array_equal(
        read_source(write_csv(tmp_path / "b.csv", create_table(noise.transpose(axes))), dataset).images, noise
    )


@pytest.mark.parametrize("count", [1, 3, 60])
@pytest.mark.parametrize("trained_with_header", [False, True])
def test_new_tables_are_read_with_or_without_labels(tmp_path, trained_with_header, count):
    dataset = load_source(write_csv(tmp_path / "train.csv", create_table(X, Y, trained_with_header)))
    x, y = X[:count], Y[:count]
    for table in (
        create_table(x),
        create_table(x, header=False),
        create_table(x, y),
        create_table(x, y, False),
        create_table(x, ["?"] * count),
        add_row_numbers(create_table(x), "id"),
    ):
        assert np.array_equal(read_source(write_csv(tmp_path / "b.csv", table), dataset).images[:, 0], x)
    for table in (create_table(x, y), create_table(x, y, False), create_table(x, y, label_last=True)):
        assert read_source(write_csv(tmp_path / "b.csv", table), dataset, labelled=True).targets.tolist() == y.tolist()


def test_new_tables_have_their_columns_matched_by_name(tmp_path):
    dataset = load_source(write_csv(tmp_path / "train.csv", create_table(X, Y)))
    assert np.array_equal(
        read_source(write_csv(tmp_path / "b.csv", [row[::-1] for row in create_table(X)]), dataset).images[:, 0], X
    )
    with pytest.raises(InputError, match="1x8x8 needs 64"):
        read_source(write_csv(tmp_path / "b.csv", [row[1:] for row in create_table(X)]), dataset)


@pytest.mark.parametrize("options", [{}, {"label_column": "label"}, {"label_column": "first"}])
def test_test_samples_need_labels_that_training_saw(tmp_path, options):
    train = write_csv(tmp_path / "train.csv", create_table(X, Y))
    for table in (create_table(X), create_table(X, header=False), add_row_numbers(create_table(X), "id")):
        assert "test.csv has no labels" in get_load_error(train, write_csv(tmp_path / "test.csv", table), **options)
    unseen = write_csv(tmp_path / "test.csv", create_table(X, Y + 1))
    assert "test.csv, line 4: the training data does not have the label '3'" in get_load_error(train, unseen, **options)


def test_row_numbers_are_not_read_as_labels(tmp_path):
    assert "has no labels" in get_load_error(write_csv(tmp_path / "a.csv", add_row_numbers(create_table(X), "id")))
    assert "label of its own" in get_load_error(
        write_csv(tmp_path / "a.csv", add_row_numbers(create_table(X, header=False), None))
    )


def test_column_of_measurements_is_a_regression_target(tmp_path):
    y = np.linspace(0, 1, 60).round(3)
    path = write_csv(tmp_path / "a.csv", create_table(X, y))
    assert "line 3: the label 0.017 is not an integer. Pass --task regress" in get_load_error(path)
    for options in ({"task": "regress"}, {"loss": "mse"}):
        assert np.array_equal(load_source(path, **options).train.targets.ravel(), y.astype(np.float32))


def test_regression_target_is_found_again_in_the_test_table(tmp_path):
    table = create_table(X, np.arange(60) / 7)
    table[0][0] = "angle"
    path = write_csv(tmp_path / "a.csv", table)
    test_path = write_csv(tmp_path / "b.csv", [table[0], *create_table(~X, np.arange(60) / 7, header=False)])
    dataset = load_source(path, test_path, task="regress", label_column="first")
    assert np.array_equal(dataset.test.targets.ravel(), np.float32(np.arange(60) / 7))


def test_parquet_keeps_text_labels_and_reports_what_is_missing(tmp_path):
    words = np.array(["cat", "dog", "owl"])[Y].tolist()
    columns = {"id": list(range(60)), **{str(n): c.tolist() for n, c in enumerate(X.reshape(60, -1).T)}}
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table(columns | {"animal": pa.array(words).dictionary_encode()}), path)
    assert_train_split_equals(load_source(path), X, words)
    pq.write_table(pa.table(columns | {"animal": [*words[:-1], None]}), path)
    assert "sample 59" in get_load_error(path)
    columns["7"][40] = None
    pq.write_table(pa.table(columns | {"animal": words}), path)
    assert "sample 40: nan is not a finite" in get_load_error(path)
