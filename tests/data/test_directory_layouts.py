import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partrain.data import sources
from partrain.data.labels import UnlabelledError
from partrain.data.options import ReaderOptions
from partrain.data.samples import ReadRequest
from tests.data.samples import create_samples, get_load_error, load_source, read_source, save_image, write_directory

X, _ = create_samples(40)


def write_tree(directory, *patterns):
    """Write one distinct image for each pattern, or for each name in its first pair of braces."""
    paths = list(patterns)
    while pattern := next((path for path in paths if "{" in path), None):
        prefix, rest = pattern.split("{", 1)
        names, suffix = rest.split("}", 1)
        paths = [path for path in paths if path != pattern] + [prefix + name + suffix for name in names.split(",")]
    for image, path in zip(X, paths, strict=False):
        save_image(directory / (path if "." in path else f"{path}/0.png"), image)
    return directory


def read_labels(path, reader_version=2):
    """Return each split's sorted labels as one string, or None if it has no labels."""
    labels = {}
    request = ReadRequest(ReaderOptions(), reader_version=reader_version)
    for name, reader in sources.open_source(path, request).items():
        try:
            labels[name] = " ".join(reader(request).labels)
        except UnlabelledError:
            labels[name] = None
    return labels


@pytest.mark.parametrize(
    "names",
    [
        "training_set/training_set,test_set/test_set",
        "seg_train/seg_train,seg_test/seg_test,validation",
        "Train Data,Test Data,Validation Data",
        "TrainingSet,TestSet,ValSet",
        "trainset,testset,devset",
        "train2017,test2017,val2017",
        "01-TRAIN,02-TEST",
        "images_train,images_test",
        "asl_alphabet_train,test",
        "train,eval",
        "training,test,evaluation",
        "a/b/train/images,a/b/test/images",
    ],
)
def test_split_names_are_recognized_as_people_write_them(tmp_path, names):
    expected = {}
    for index, (split, name) in enumerate(zip(["train", "test", "validation"], names.split(","), strict=False)):
        write_tree(tmp_path / name, "{cat,dog}", *[f"cat/{number}.bmp" for number in range(index)])
        expected[split] = "cat " * (index + 1) + "dog"
    assert read_labels(tmp_path) == expected


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["{bus,car,train}"], "bus car train"),
        (["{invalid,valid}"], "invalid valid"),
        (["{lego,train_set}"], "lego train_set"),
        (["{test_tube,train}"], "test_tube train"),
        (["{bullet_train,freight_train}/{day,night}"], "bullet_train bullet_train freight_train freight_train"),
        (["{test_tube,train_station}/{day,night}"], "test_tube test_tube train_station train_station"),
        (["archive/PetImages/{cat,dog}"], "cat dog"),
        (["{mask,no_mask}/{1.png,2_mask.png}"], "mask mask no_mask no_mask"),
        (["{cat,dog}/{1.png,1_mask.png,1_mask_2.png,mask_1.png,1-seg.bmp,1_GT.tif}"], "cat dog"),
        (["{cat,dog}/{images,masks}"], "cat dog"),
        (["{images,masks}/{cat,dog}"], "cat dog"),
    ],
)
def test_classes_are_told_from_splits_wrappers_and_masks(tmp_path, patterns, expected):
    assert read_labels(write_tree(tmp_path, *patterns)) == {"all": expected}


@pytest.mark.parametrize(
    "patterns",
    [
        ["{bus,car,train}/{day,night}"],
        ["{bus,car,train,test}/{day,night}"],
        ["bus", "train/{day,night}"],
        ["{car,test,train}"],
        ["{first,second}/{train,test}/{cat,dog}"],
    ],
)
def test_layout_with_two_readings_is_refused(tmp_path, patterns):
    assert "has two readings" in get_load_error(write_tree(tmp_path, *patterns))


def test_two_training_directories_are_refused(tmp_path):
    assert "two train splits, train1 and train2" in get_load_error(write_tree(tmp_path, "train{1,2}/{cat,dog}"))


@pytest.mark.parametrize("pattern", ["test", "test/images", "test/test", "test/unknown", "test/0", "test1/test1"])
def test_unlabelled_test_split_is_left_for_predict(tmp_path, pattern):
    write_tree(tmp_path, "train/{cat,dog}/images", pattern, "single_prediction")
    assert read_labels(tmp_path) == {"train": "cat dog", "test": None}
    assert read_source(tmp_path, load_source(tmp_path)).names == [f"{tmp_path}/{pattern}/0.png"]


def test_test_split_with_one_class_is_labelled(tmp_path):
    write_tree(tmp_path, "train/{cat,dog}", "test/Dog/{day,night}")
    assert read_labels(tmp_path) == {"train": "cat dog", "test": "Dog Dog"}


def test_wrapper_may_have_files_and_directories_without_images(tmp_path):
    write_tree(tmp_path, "food/images/{pie,soup}")
    (tmp_path / "food/meta").mkdir()
    for name in ("LICENSE", "food/meta/notes.md"):
        (tmp_path / name).write_text("Text")
    assert read_labels(tmp_path) == {"all": "pie soup"}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["{training_set,test_set}/{cat,dog}"], {"all": "test_set test_set training_set training_set"}),
        (["{bus,train}/{day,night}"], {"train": "day night"}),
        (["wrapper/{bus,train}"], {"all": "bus train"}),
        (["wrapper/{train,test,dev}/{a,b}"], {"train": "a b", "test": "a b"}),
        (["{a,b}/{train,test}"], {"all": "a a b b"}),
        (["{a,b}/{1.png,1_mask.png}"], {"all": "a a b b"}),
    ],
)
def test_version_1_keeps_its_layouts(tmp_path, patterns, expected):
    assert read_labels(write_tree(tmp_path, *patterns), reader_version=1) == expected


LAYOUTS = [
    "{split}/{label}",
    "a/b/{split}ing_set/{split}ing_set/{label}/images",
    "{label}/{split}",
    "x_{split}/{label}",
]


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    shape=st.tuples(st.integers(5, 12), st.integers(5, 12), st.sampled_from([1, 3])),
    classes=st.lists(
        st.sampled_from(["cat", "007", "é", "a b", "mask", "images"]), min_size=2, max_size=3, unique=True
    ),
)
def test_every_layout_gives_the_same_samples_labels_and_split(tmp_path_factory, seed, shape, classes):
    x, y = create_samples(18, shape, len(classes), seed)
    labels, splits = np.array(classes)[y], ["train"] * 12 + ["test"] * 6
    images = x[..., 0] if shape[2] == 1 else x

    def count_samples(dataset):
        return [
            Counter((split.images[index].tobytes(), dataset.classes[split.targets[index]]) for index in split.index)
            for split in (dataset.train, dataset.validation, dataset.test)
        ]

    expected = count_samples(load_source((x[:12], labels[:12]), (x[12:], labels[12:]), 0.3, maps_axis="last"))
    for layout, suffix, archive_format in zip(
        LAYOUTS, ["png", "tif", "bmp", "jp2"], ["zip", "gztar", "tar", "zstdtar"], strict=True
    ):
        directory = tmp_path_factory.mktemp("layout") / "data"
        for index, (image, label, split) in enumerate(zip(images, labels, splits, strict=True)):
            save_image(directory / layout.format(split=split, label=label) / f"{index}.{suffix}", image)
        for path in (directory, shutil.make_archive(directory, archive_format, directory)):
            assert count_samples(load_source(path, None, 0.3)) == expected, path
    directory = write_directory(tmp_path_factory.mktemp("layout"), images[:12], labels[:12])
    contents = [(directory / label / f"{index:04}.png").read_bytes() for index, label in enumerate(labels[:12])]
    test = (x[12:].transpose(0, 3, 1, 2), labels[12:])
    for data in (directory, (contents, labels[:12])):
        assert count_samples(load_source(data, test, 0.3, maps_axis="first")) == expected


@pytest.mark.parametrize("names", ["treino,teste", "trn,tst", "训练集,测试集"])
def test_abbreviated_and_translated_split_names_are_not_classes(tmp_path, names):
    assert read_labels(write_tree(tmp_path, f"{{{names}}}/{{cat,dog}}")) == {"train": "cat dog", "test": "cat dog"}


def test_nested_copy_of_the_class_directories_is_not_a_class(tmp_path):
    assert read_labels(write_tree(tmp_path / "copy", "{no,yes}", "scans/{no,yes}")) == {"all": "no yes"}
    write_tree(tmp_path / "other_files", "{no,yes}", "unsure/{no,yes}/1.png")
    assert read_labels(tmp_path / "other_files") == {"all": "no unsure unsure yes"}


@pytest.mark.parametrize("names", ["fold1,fold2", "Part_1,Part_2", "data batch 1,data batch 2"])
def test_numbered_partitions_of_the_same_classes_have_two_readings(tmp_path, names):
    assert "two readings" in get_load_error(write_tree(tmp_path, f"{{{names}}}/{{cat,dog}}"))


def test_reader_version_1_ignores_tables_beside_class_directories(tmp_path):
    write_tree(tmp_path, "{cat,dog}/{0,1}.png")
    (tmp_path / "labels.csv").write_text("file,label\ncat/0.png,a\ncat/1.png,b\ndog/0.png,a\ndog/1.png,b\n")
    assert read_labels(tmp_path) == {"all": "a b a b"}
    assert read_labels(tmp_path, reader_version=1) == {"all": "cat cat dog dog"}


@pytest.mark.parametrize(
    "patterns",
    [
        ["{cat,dog}", "{cat,dog}_masks"],
        ["{cat,dog}/{images,lung masks}"],
        ["{cat,dog}/{scans,scans GT}"],
        ["{cat,dog}/0_{image,mask}.png"],
    ],
)
def test_masks_that_are_named_after_their_images_are_not_samples(tmp_path, patterns):
    assert read_labels(write_tree(tmp_path, *patterns)) == {"all": "cat dog"}


def test_classes_that_are_named_after_masks_are_kept(tmp_path):
    write_tree(tmp_path, "{face,face_mask}", "face_masks/other.png")
    assert read_labels(tmp_path) == {"all": "face face_mask face_masks"}
