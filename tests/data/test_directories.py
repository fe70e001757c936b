import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from PIL import Image, ImageOps

from partrain.data import decoding
from partrain.errors import InputError
from partrain.shapes import Shape
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    create_smooth_samples,
    get_load_error,
    load_source,
    read_source,
    save_image,
    write_directory,
)

X, _ = create_samples(6)
Y = np.repeat(["cat", "dog", "owl"], 2)
COLOR = create_smooth_samples(6)[0].transpose(0, 2, 3, 1)


@pytest.fixture
def directory(tmp_path):
    return write_directory(tmp_path / "photos", X, Y)


@pytest.mark.parametrize("suffix", ["png", "PNG", "bmp", "tif", "gif", "pgm", "tga", "jp2"])
def test_lossless_formats_give_the_pixels(tmp_path, suffix):
    assert_train_split_equals(load_source(write_directory(tmp_path, X, Y, suffix)), X, Y)


@pytest.mark.parametrize("suffix", ["jpg", "JPEG", "webp", "avif"])
@pytest.mark.parametrize("x", [X, COLOR], ids=["gray", "color"])
def test_lossy_formats_give_pillows_pixels(tmp_path, suffix, x):
    split = load_source(write_directory(tmp_path, x, Y, suffix)).train
    for path, image in zip(split.names, split.images, strict=True):
        with Image.open(path) as expected:
            assert np.array_equal(image.transpose(1, 2, 0), np.atleast_3d(expected))


def test_system_files_are_ignored(directory):
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._0000.png", "dog/notes.txt"):
        (directory / name).write_text("x")
    for name in (".ipynb_checkpoints/a.png", "cat/.ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"):
        save_image(directory / name, X[0])
    dataset = load_source(directory)
    assert_train_split_equals(dataset, X, Y)
    assert dataset.summary.guesses == (f"Ignored files that are not images: {directory}/dog/notes.txt.",)


def test_only_the_directory_below_the_top_is_the_label(tmp_path):
    for index, name in enumerate(["bus/train/car.png", "car/bus.png", "train/car/bus.png"]):
        save_image(tmp_path / "car" / name, X[index])
    assert_train_split_equals(load_source(tmp_path / "car"), X[:3], ["bus", "car", "train"])


def test_class_missing_from_the_test_directory_shifts_no_label(tmp_path):
    write_directory(tmp_path / "set/Train", X, Y)
    write_directory(tmp_path / "set/val", ~X[2:], Y[2:])
    write_directory(tmp_path / "set/test", X[4:] // 2, ["Owl", "Owl"])
    for path in (tmp_path / "set", tmp_path):
        dataset = load_source(path, None)
        assert (dataset.validation.targets.tolist(), dataset.test.targets.tolist()) == ([1, 1, 2, 2], [2, 2])
    unknown_path = save_image(tmp_path / "set/test/yak/a.png", X[0])
    assert f"{unknown_path}: the training data does not have the label 'yak'" in get_load_error(tmp_path, None)


def test_test_directory_without_classes_can_only_be_predicted(tmp_path):
    write_directory(tmp_path / "train", X, Y)
    unlabelled = save_image(tmp_path / "test/a.png", X[3])
    assert f"{unlabelled} has no label" in get_load_error(tmp_path / "train", tmp_path / "test")
    new = read_source(tmp_path, load_source(tmp_path, None))
    assert (new.name, new.names) == ("test", [str(unlabelled)])


def test_new_image_that_is_scaled_is_named_without_an_option_that_predict_lacks(directory, tmp_path):
    dataset, path = load_source(directory), save_image(tmp_path / "wide.png", np.zeros((10, 30), np.uint8))
    assert read_source(path, dataset).guesses == (f"{path} is scaled to fit 8x8, in proportion, on black.",)


def test_single_images_and_lists_keep_their_order(directory):
    dataset = load_source(directory)
    paths = dataset.train.names[::-1]
    assert np.array_equal(read_source(paths, dataset).images[:, 0], X[::-1])
    assert np.array_equal(read_source(paths[0], dataset).images[:, 0], X[-1:])
    assert read_source((paths, Y[::-1]), dataset, labelled=True).targets.tolist() == [2, 2, 1, 1, 0, 0]


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_kept_and_share_a_scale_with_eight(directory, suffix):
    eight = load_source(directory)
    deep = X[0].astype(np.uint16) * 257
    path = save_image(directory / f"owl/deep.{suffix}", deep)
    assert np.array_equal(load_source(directory).train.images[:, 0], [*(X.astype(np.uint16) * 257), deep])
    assert np.array_equal(read_source(path, eight).images[0, 0], X[0])


def test_color_image_that_the_probe_missed_keeps_its_color(directory, monkeypatch):
    monkeypatch.setattr(decoding, "_PROBE_FILE_COUNT", 2)
    save_image(directory / "owl/z.png", COLOR[0])
    images = load_source(directory).train.images
    assert np.array_equal(images[-1], COLOR[0].transpose(2, 0, 1))
    assert np.array_equal(images[:-1], np.stack([X] * 3, axis=1))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(directory, mode):
    image = Image.new(mode, (8, 8), 0)
    path = save_image(directory / "clear.png", image, **({"transparency": 0} if mode == "P" else {}))
    assert read_source(path, load_source((X, Y))).images.min() == 255


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = np.repeat([[0] * 8 + [255] * 8], 8, axis=0).astype(np.uint8)
    for name in ("a", "b"):
        save_image(tmp_path / name / f"a.{suffix}", rotated, exif=exif)
    assert np.array_equal(load_source(tmp_path).train.images[0, 0] > 127, np.rot90(rotated, -1) > 127)


def test_camera_photos_shrink_whole_and_in_proportion(tmp_path):
    for name, size in {"a/1": (1600, 1200), "a/2": (1600, 1200), "b/1": (1200, 1600)}.items():
        path = save_image(
            tmp_path / f"{name}.jpg", Image.radial_gradient("L").resize(size).point(lambda v: 50 + v // 2)
        )
    dataset = load_source(tmp_path)
    assert dataset.shape == (1, 96, 128)
    assert np.flatnonzero(dataset.train.images[2, 0].min(axis=0)).tolist() == list(range(28, 100))
    with Image.open(path) as image:
        image.draft(None, (256, 256))
        assert np.array_equal(read_source(path, dataset).images[0, 0], ImageOps.pad(image, (128, 96)))
    assert load_source(tmp_path, shape=Shape(3, 20, 30)).train.images.shape == (3, 3, 20, 30)


@pytest.mark.parametrize("size", [(1, 500), (500, 1), (1, 1), (2, 32), (1, 16)])
def test_extreme_aspect_ratio_keeps_pixels(directory, size):
    assert (
        read_source(save_image(directory / "a.png", Image.new("L", size, 200)), load_source((X, Y))).images.max() == 200
    )


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg", "text.png", "phone.HEIC", "camera.NEF"])
def test_undecodable_image_is_named(directory, name):
    path = directory / "dog" / name
    if name.startswith("cut"):
        path.write_bytes(save_image(path, X[0]).read_bytes()[:-40])
    else:
        path.write_text("Not found")
    assert f"{path} cannot be decoded" in get_load_error(directory)


def test_links_that_are_broken_or_cyclic_are_named(directory):
    (link := directory / "cat/link.png").symlink_to("gone.png")
    assert f"{link} cannot be decoded (No such file" in get_load_error(directory)
    link.unlink()
    link.symlink_to(directory)
    assert "links to a parent directory" in get_load_error(directory)


def test_image_is_refused_by_a_model_that_knows_only_floats(directory):
    with pytest.raises(InputError, match="no common scale"):
        read_source(directory, load_source((X / 255, Y)))


def test_decoding_in_two_threads_leaves_the_warning_filters_unchanged(directory):
    dataset, expected = load_source(directory), list(warnings.filters)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(read_source, dataset.train.names * 50, dataset) for _ in range(4)]
        while wait(futures, timeout=0.001).not_done:
            assert warnings.filters == expected
    assert [len(future.result()) for future in futures] == [300] * 4
    assert warnings.filters == expected


@pytest.mark.parametrize(("dtype", "scale_text"), [(np.uint16, "0..65535"), (np.float32, "not scaled")])
def test_image_rule_describes_the_preprocessing_of_16_bit_and_float_images(tmp_path, dtype, scale_text):
    dataset = load_source(write_directory(tmp_path, (X * 200.5).astype(dtype), Y, "tif"), shape=Shape(1, 6, 4))
    rule = dataset.preparation.image_rule
    steps = "Image.fromarray(numpy.asarray(image, numpy.float32))", "ImageOps.pad(image, (4, 6))"
    assert all(text in rule for text in (*steps, scale_text))
    with Image.open(dataset.train.names[0]) as image:
        expected = np.asarray(ImageOps.pad(Image.fromarray(np.asarray(image, np.float32)), (4, 6)))
    assert np.array_equal(dataset.train.images[0, 0], expected.round() if dtype == np.uint16 else expected)
