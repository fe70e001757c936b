import numpy as np
import pytest
import xxhash
from PIL import Image

from partrain.data.dataset import load_dataset
from partrain.data.duplicates import drop_copies, hash_samples
from tests.data.samples import create_samples, get_load_error, load_source, read_source, save_image, write_directory

X, Y = create_samples()


def test_every_training_sample_has_a_hash():
    dataset = load_source((X, Y), 0.2)
    expected = sorted(xxhash.xxh3_64_intdigest(X[index].tobytes()) for index in dataset.train.index)
    assert (dataset.train_hashes.dtype, dataset.train_hashes.tolist()) == (np.uint64, expected)


@pytest.mark.parametrize(("scale", "last_value"), [(1, 256), (1, 0.5), (200, -1)])
def test_hashes_are_independent_of_the_storage_dtype(scale, last_value):
    x = X * float(scale)
    narrow = load_source((x, Y)).train
    x[-1, 0, 0] = last_value
    wide = load_source((x, Y)).train
    assert narrow.images.dtype != wide.images.dtype
    assert (hash_samples(narrow) == hash_samples(wide)).tolist() == [True] * 59 + [False]


def test_copies_are_dropped_from_new_samples_in_any_format(tmp_path):
    dataset = load_source((X[:40], Y[:40]))
    split, count = drop_copies(read_source(write_directory(tmp_path, X[30:], Y[30:]), dataset), dataset.train_hashes)
    assert count == 10
    assert {image.tobytes() for image in split.images[split.index]} == {image.tobytes() for image in X[40:]}


def test_held_out_splits_contain_no_copies(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x_train=X[:30], y_train=Y[:30], x_test=X[25:45], y_test=Y[25:45], x_val=X[28:], y_val=Y[28:])
    for arguments in ((path, None, None), ((X[:30], Y[:30]), (X[25:45], Y[25:45]), (X[28:], Y[28:]))):
        dataset = load_source(*arguments)
        assert np.array_equal(dataset.test.images[dataset.test.index, 0], X[30:45])
        assert np.array_equal(dataset.validation.images[dataset.validation.index, 0], X[45:])
        summary = dataset.summary
        assert (summary.test_copy_count, summary.validation_copy_count, summary.records) == (5, 17, 60)
        assert "Dropped 5 of 20 test samples as copies of training samples." in summary.guesses
    assert load_dataset(path, reader_version=1).summary.records == 30 + 20 + 32


def test_held_out_split_of_only_copies_is_refused():
    assert "All 60 test samples are copies of training samples" in get_load_error((X, Y), (X, Y))
    assert "All 10 validation samples are copies" in get_load_error((X[:50], Y[:50]), *[(X[50:], Y[50:])] * 2)


@pytest.mark.parametrize(("size", "suffix"), [((200, 150), "jpg"), ((100, 75), "png"), ((131, 97), "webp")])
def test_resized_and_reencoded_copies_stay_on_one_side(tmp_path, size, suffix):
    for index, cells in enumerate(create_samples(40, (9, 12, 3))[0]):
        photo = Image.fromarray(cells).resize((200, 150))
        copy = photo.resize(size)
        for image, name in ((photo, f"{index}-original.png"), (copy, f"{index}-copy.{suffix}")):
            save_image(tmp_path / str(index % 2) / name, image if index % 5 else image.rotate(90, expand=True))

    def count_separated(dataset):
        train, test = (
            {split.names[index].rpartition("-")[0] for index in split.index} for split in (dataset.train, dataset.test)
        )
        return len(train & test)

    dataset = load_dataset(tmp_path)
    assert (count_separated(dataset), len(dataset.test)) == (0, 16)
    assert count_separated(load_dataset(tmp_path, reader_version=1)) > 0


def create_product_shots(generator):
    images = np.full((200, 3, 48, 48), 240, np.uint8)
    for image in images:
        top, left = generator.integers(12, 24, 2)
        image[:, top : top + 12, left : left + 12] = generator.integers(0, 200, (3, 3, 3)).repeat(4, 1).repeat(4, 2)
    return images


def create_noisy_patterns(generator):
    patterns = generator.integers(0, 240, (2, 1, 8, 8)).repeat(6, 2).repeat(6, 3)
    return patterns[np.arange(200) % 2] + generator.integers(0, 8, (200, 1, 48, 48))


@pytest.mark.parametrize("create_images", [create_product_shots, create_noisy_patterns])
def test_similar_images_that_are_not_copies_are_not_grouped(create_images):
    data = create_images(np.random.default_rng(0)), np.arange(200) % 2
    assert load_dataset(data).fingerprint == load_dataset(data, reader_version=1).fingerprint


def test_digits_at_32_pixels_are_not_grouped():
    digits = load_source("digits").train
    data = np.pad(digits.images, ((0, 0), (0, 0), (2, 2), (2, 2))), digits.targets
    assert load_dataset(data).fingerprint == load_dataset(data, reader_version=1).fingerprint


def test_split_of_the_bundled_digits_is_that_of_version_0_1_0():
    assert load_dataset("digits").fingerprint == "fc32a9b2c924a50049214b33da0c13e3"
