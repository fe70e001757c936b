"""Tables whose rows name image files."""

import json

import numpy as np
import pandas as pd
import pytest

from partrain.data.dataset import load_dataset
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    create_table,
    format_table,
    get_load_error,
    load_source,
    read_source,
    save_image,
    write_csv,
    write_directory,
)

X, Y = create_samples(24)
WORDS = np.array(["cat", "sea lion", "owl"])[Y]
NAMES = [f"{number}.png" for number in np.random.default_rng(0).permutation(24)]
STEMS = [name.removesuffix(".png") for name in NAMES]


def write_images(directory, names=NAMES, x=X):
    for name, image in zip(names, x, strict=True):
        save_image(directory / name, image)


def write_frame(path, /, header=True, sep=",", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False, header=header, sep=sep)
    return path


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("labels", [Y, WORDS], ids=["numbers", "words"])
@pytest.mark.parametrize("names", [NAMES, STEMS], ids=["suffix", "stem"])
def test_table_of_file_names_gives_the_images_in_row_order(tmp_path, names, labels, header, delimiter):
    write_images(tmp_path / "images")
    dataset = load_source(write_frame(tmp_path / "a.csv", header, delimiter, picture=names, kind=labels))
    assert_train_split_equals(dataset, X, labels)
    assert list(dataset.train.names) == names


@pytest.mark.parametrize(
    ("table", "directory", "prefix"),
    [
        ("a.csv", ".", ""),
        ("a.csv", "x/y", "x/y/"),
        ("a.csv", "x/y", "x\\y\\"),
        ("a.csv", "x/y", "y/"),
        ("a.csv", "x/y/z", ""),
        ("tables/a.csv", "shots", ""),
        ("tables/a.csv", "shots", "shots/"),
        ("tables/a.csv", "images/large", ""),
    ],
)
def test_images_are_found_beside_or_below_the_table(tmp_path, table, directory, prefix):
    write_images(tmp_path / directory)
    path = write_frame(tmp_path / table, file=[prefix + name for name in NAMES], label=Y)
    assert_train_split_equals(load_source(path), X, Y)


def test_images_can_be_spread_over_several_directories(tmp_path):
    write_images(tmp_path / "images_part_1", NAMES[:15], X[:15])
    write_images(tmp_path / "images_part_2", NAMES[15:], X[15:])
    write_frame(tmp_path / "metadata.csv", image_id=STEMS, dx=WORDS)
    assert_train_split_equals(load_source(tmp_path), X, WORDS)


@pytest.mark.parametrize("suffix", ["", "_images"])
def test_directory_with_the_tables_stem_is_preferred(tmp_path, suffix):
    for stem, x in (("train", X), ("test", ~X)):
        write_images(tmp_path / (stem + suffix), x=x)
        write_frame(tmp_path / f"{stem}.csv", id=STEMS, label=Y)
    write_frame(tmp_path / "sample_submission.csv", id=STEMS, label=0)
    for dataset in (load_source(tmp_path / "train.csv", tmp_path / "test.csv"), load_source(tmp_path, None)):
        assert_train_split_equals(dataset, X, Y)
        assert np.array_equal(dataset.test.images[:, 0], ~X)


def test_two_directories_with_the_same_names_need_the_option(tmp_path):
    write_images(tmp_path / "day")
    write_images(tmp_path / "night", x=~X)
    path = write_frame(tmp_path / "a.csv", file=NAMES, label=Y)
    assert f"both {tmp_path / 'day'} and {tmp_path / 'night'}. Pass --image-directory" in get_load_error(path)
    assert_train_split_equals(load_source(path, image_directory=str(tmp_path / "night")), ~X, Y)


def test_stem_that_fits_two_files_is_refused(tmp_path):
    write_images(tmp_path)
    save_image(tmp_path / f"{STEMS[3]}.jpg", X[0])
    assert f"line 5: image '{STEMS[3]}' could be" in get_load_error(write_frame(tmp_path / "a.csv", id=STEMS, label=Y))


def test_missing_images_are_listed_or_skipped(tmp_path):
    write_images(tmp_path, NAMES[2:], X[2:])
    path = write_frame(tmp_path / "a.csv", file=NAMES, label=Y)
    message = get_load_error(path)
    assert all(f"line {row + 2}: image '{NAMES[row]}' does not exist" in message for row in (0, 1))
    assert_train_split_equals(load_source(path, skip_invalid_images=True), X[2:], Y[2:])


@pytest.mark.parametrize("names", [NAMES, STEMS], ids=["suffix", "stem"])
@pytest.mark.parametrize("has_images", [False, True])
def test_metadata_is_never_read_as_pixels(tmp_path, names, has_images):
    metadata = dict(zip(["age", "height", "weight", "pulse"], X[:, 0, :4].T, strict=True))
    path = write_frame(tmp_path / "set/a.csv", id=names, **metadata, sick=Y)
    if has_images:
        write_images(tmp_path / "set/images")
        assert "could be column 'age' or" in get_load_error(path)
        assert_train_split_equals(load_source(path, label_column="sick"), X, Y)
    else:
        assert "--image-directory" in get_load_error(path, label_column="sick")


def test_pixel_table_with_a_column_of_file_names_keeps_its_pixels(tmp_path):
    write_images(tmp_path, x=~X)
    path = write_csv(
        tmp_path / "a.csv", [[n, *row] for n, row in zip(["file", *NAMES], create_table(X, Y), strict=True)]
    )
    assert_train_split_equals(load_source(path), X, Y)
    assert_train_split_equals(load_source(path, image_column="file"), ~X, Y)


def test_label_column_number_is_remembered_for_new_tables(tmp_path):
    write_images(tmp_path)
    path = write_frame(tmp_path / "a.csv", False, age=Y[::-1] + 20, file=NAMES, label=WORDS)
    assert "Pass --label-column NUMBER" in get_load_error(path)
    assert "from 1 to 3" in get_load_error(path, label_column="4")
    dataset = load_source(path, label_column="3")
    assert_train_split_equals(dataset, X, WORDS)
    assert np.array_equal(read_source(path, dataset, labelled=True).targets, dataset.train.targets)


def test_one_hot_columns_name_the_classes(tmp_path):
    write_images(tmp_path)
    path = write_frame(tmp_path / "a.csv", file=NAMES, **{word: (word == WORDS) * 1 for word in WORDS[:3]})
    assert_train_split_equals(load_source(path), X, WORDS)
    assert_train_split_equals(load_source(path, label_column="owl"), X, (WORDS == "owl") * 1)
    targets = load_source(path, label_column="owl,cat", task="regress").train.targets
    assert np.array_equal(targets[:, :, 0, 0], np.c_[WORDS == "owl", WORDS == "cat"])


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("count", [1, 24])
def test_prediction_keeps_row_order_and_cells_as_written(tmp_path, header, count):
    names = [f"my photo {name}" for name in NAMES]
    write_images(tmp_path / "images", names)
    dataset, codes = load_source((X, Y)), [f"00{row}" for row in range(count)]
    split = read_source(write_frame(tmp_path / "a.csv", header, Image=names[:count]), dataset)
    assert np.array_equal(split.images[:, 0], X[:count])
    assert list(split.names) == names[:count]
    split = read_source(write_frame(tmp_path / "a.csv", header, code=codes, Image=names[:count]), dataset)
    assert split.columns["code" if header else "1"] == codes


def test_unlabelled_test_table_is_left_for_predict(tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path / "test", x=~X)
    write_frame(tmp_path / "train.csv", file=NAMES, age=Y, kind=WORDS)
    test = write_frame(tmp_path / "test.csv", file=NAMES, age=Y)
    dataset = load_source(tmp_path, None, label_column="kind")
    assert (dataset.summary.records, len(dataset.test)) == (24, 5)
    assert np.array_equal(read_source(tmp_path, dataset).images[:, 0], ~X)
    assert "test.csv has no labels" in get_load_error(tmp_path / "train.csv", test, label_column="kind")


@pytest.mark.parametrize("file_name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_metadata_beside_the_images_of_each_split_is_read(tmp_path, file_name):
    frame = pd.DataFrame({"file_name": NAMES, "text": [f"A photo, {stem}" for stem in STEMS], "label": WORDS})
    content = {
        "metadata.csv": frame.to_csv(index=False).encode(),
        "metadata.jsonl": "\n".join(map(json.dumps, frame.to_dict("records"))).encode(),
        "metadata.parquet": frame.to_parquet(),
    }
    for split_name, x in (("train", X), ("validation", ~X)):
        write_images(tmp_path / split_name, x=x)
        (tmp_path / split_name / file_name).write_bytes(content[file_name])
    dataset = load_source(tmp_path, None)
    assert_train_split_equals(dataset, X, WORDS)
    assert (len(dataset.train), len(dataset.validation), dataset.test) == (24, 24, None)


def test_class_directories_are_preferred_to_a_table_that_repeats_them(tmp_path):
    expected = load_source(write_directory(tmp_path, X, WORDS)).fingerprint
    paths = [f"{word}/{row:04}.png" for row, word in enumerate(WORDS)]
    write_frame(tmp_path / "labels.csv", path=paths, label=Y)
    (tmp_path / "train_notes.csv").write_text('an "unclosed quote')
    assert load_source(tmp_path).fingerprint == expected
    write_frame(tmp_path / "labels.csv", path=paths, label=np.arange(24) % 2)
    assert_train_split_equals(load_source(tmp_path), X, np.arange(24) % 2)


def test_directory_with_two_tables_names_both(tmp_path):
    write_images(tmp_path / "images")
    paths = [write_frame(tmp_path / f"labels_{number}.csv", file=NAMES, label=Y) for number in (1, 2)]
    assert f"{paths[0]} and {paths[1]}" in get_load_error(tmp_path)


def test_title_is_skipped_but_a_first_row_without_its_label_is_not(tmp_path):
    write_images(tmp_path)
    rows = [[name, word] for name, word in zip(NAMES, WORDS, strict=True)]
    (path := tmp_path / "a.csv").write_text("Pets of 2026,\n\n" + format_table([["file", "kind"], *rows]))
    assert_train_split_equals(load_source(path), X, WORDS)
    assert "line 1: the label is missing" in get_load_error(write_csv(path, [[NAMES[0], ""], *rows[1:]]))


def test_pandas_objects_of_paths_are_read_by_position(tmp_path):
    write_images(tmp_path)
    frame = pd.DataFrame(
        {"path": [tmp_path / name for name in NAMES], "age": 7, "label": WORDS}, index=range(24, 0, -1)
    )
    for data in (frame, (frame[["path", "age"]], frame.label), (frame.path, frame.label.astype("category"))):
        assert_train_split_equals(load_source(data), X, WORDS)
    dataset = load_source(frame.assign(path=STEMS), image_directory=str(tmp_path))
    assert_train_split_equals(dataset, X, WORDS)
    assert np.array_equal(read_source(frame[["path"]], dataset).images[:, 0], X)


@pytest.mark.parametrize("prefix", ["/kaggle/input/pets/images/", "../input/images/", "C:\\Users\\me\\images\\"])
def test_directories_of_another_machine_are_left_out_of_file_names(tmp_path, prefix):
    write_images(tmp_path / "set/images")
    table = write_frame(tmp_path / "set/a.csv", path=[prefix + name for name in NAMES], label=WORDS)
    assert_train_split_equals(load_source(table), X, WORDS)


def test_last_directory_of_file_names_is_replaced_only_by_image_directory(tmp_path):
    write_images(tmp_path / "train")
    table = write_frame(tmp_path / "a.csv", path=[f"/input/test/{name}" for name in NAMES], label=WORDS)
    assert "does not exist" in get_load_error(table)
    assert_train_split_equals(load_source(table, image_directory=str(tmp_path / "train")), X, WORDS)


@pytest.mark.parametrize("suffix", ["", ".0"])
def test_numeric_ids_match_file_names_with_leading_zeros(tmp_path, suffix):
    write_images(tmp_path / "images", [name.zfill(9) for name in NAMES])
    table = write_frame(tmp_path / "a.csv", id=[stem + suffix for stem in STEMS], label=WORDS)
    assert_train_split_equals(load_source(table), X, WORDS)


def test_y_beside_x_is_not_taken_for_the_label(tmp_path):
    write_images(tmp_path)
    assert "--label-column" in get_load_error(write_frame(tmp_path / "a.csv", file=NAMES, x=Y, y=Y, species=WORDS))


@pytest.mark.parametrize("row_indices", [(3,), (3, 9)])
def test_quote_inside_an_unquoted_cell_is_text(tmp_path, row_indices):
    write_images(tmp_path)
    notes = ['5" wide' if index in row_indices else "" for index in range(len(X))]
    dataset = load_source(
        write_csv(tmp_path / "a.csv", [("file", "label", "note"), *zip(NAMES, WORDS, notes, strict=True)])
    )
    assert_train_split_equals(dataset, X, WORDS)
    assert dataset.train.columns["note"] == notes


def test_table_of_a_held_out_split_joins_training_class_directories(tmp_path):
    write_directory(tmp_path / "train", X[:12], WORDS[:12])
    write_images(tmp_path / "val/images", NAMES[12:], X[12:])
    boxes = {"left": Y[12:], "top": Y[12:] + 5}
    write_frame(tmp_path / "val/val_annotations.txt", False, "\t", file=NAMES[12:], label=WORDS[12:], **boxes)
    dataset = load_source(tmp_path)
    assert len(dataset.train) == 12
    assert np.array_equal(dataset.validation.images[:, 0], X[12:])
    assert [dataset.classes[target] for target in dataset.validation.targets] == WORDS[12:].tolist()


def test_table_of_class_examples_does_not_replace_the_training_split(tmp_path):
    paths = [f"{label}/{name}" for label, name in zip(Y, NAMES, strict=True)]
    write_images(tmp_path / "Train", paths)
    write_images(tmp_path / "Meta", NAMES[:3], 255 - X[:3])
    write_frame(tmp_path / "Train.csv", ClassId=Y, Path=[f"Train/{path}" for path in paths])
    write_frame(tmp_path / "Meta.csv", ClassId=Y[:3], Path=[f"Meta/{name}" for name in NAMES[:3]])
    write_images(tmp_path / "Test", NAMES[:6], X[:6] // 2)
    write_frame(tmp_path / "Test.csv", ClassId=Y[:6], Path=[f"Test/{name}" for name in NAMES[:6]])
    dataset = load_source(tmp_path, None)
    assert (len(dataset.train), len(dataset.test)) == (len(X), 6)


def test_label_column_selects_the_table_over_class_directories(tmp_path):
    paths = [f"{label}/{name}" for label, name in zip(WORDS, NAMES, strict=True)]
    write_images(tmp_path, paths)
    write_frame(tmp_path / "index.csv", file=paths, sex=["f", "m"] * 12)
    assert load_source(tmp_path).classes == ("cat", "owl", "sea lion")
    assert_train_split_equals(load_source(tmp_path, label_column="sex"), X, ["f", "m"] * 12)


def test_submission_template_names_the_test_images(tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path / "test", x=255 - X)
    dataset = load_source(write_frame(tmp_path / "trainLabels.csv", id=STEMS, label=WORDS))
    split = read_source(write_frame(tmp_path / "sampleSubmission.csv", id=STEMS, label="cat"), dataset)
    assert np.array_equal(split.images[:, 0], 255 - X)


def test_json_lines_file_is_a_source(tmp_path):
    write_images(tmp_path)
    pd.DataFrame({"file": NAMES, "label": WORDS}).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert_train_split_equals(load_source(tmp_path / "a.jsonl"), X, WORDS)


def test_iterator_open_file_and_data_frame_row_are_images(tmp_path):
    write_images(tmp_path)
    frame = pd.DataFrame({"path": [str(tmp_path / name) for name in NAMES], "label": Y})
    dataset = load_source(frame)
    with (tmp_path / NAMES[5]).open("rb") as file:
        for data in (tmp_path.glob(NAMES[5]), file, frame.iloc[5]):
            assert np.array_equal(read_source(data, dataset).images[:, 0], X[5:6])


def test_model_of_pixel_columns_keeps_reading_them_beside_file_names(tmp_path):
    write_images(tmp_path)
    table = write_frame(tmp_path / "a.csv", file=NAMES, label=WORDS, **dict(zip("abcd", X[:, 0].T, strict=False)))
    dataset = load_dataset(table, 0, reader_version=1)
    assert np.array_equal(read_source(table, dataset).images.reshape(-1, 4), X[:, 0, :4])
