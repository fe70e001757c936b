"""Segmentation data: layouts, mask formats, images at their own sizes, and writing masks."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image, ImageFilter

from partrain.data.dataset import load_dataset
from partrain.data.masks import write_mask
from partrain.data.preprocessing import InputRule
from partrain.errors import InputError
from partrain.shapes import Shape
from tests.data.samples import encode_png, get_load_error, load_source, read_source, save_image

_RANDOM = np.random.default_rng(0)
SIZES = [(20, 30), (33, 17), (20, 30), (8, 9), (40, 41), (25, 25)]
IMAGES = [_RANDOM.integers(0, 256, (*size, 3), np.uint8) for size in SIZES]
MASKS = [_RANDOM.integers(0, 3, size, np.uint8) for size in SIZES]
COLORS = np.array([[0, 0, 0], [0, 128, 64], [200, 10, 10]], np.uint8)


def create_palette_mask(mask, colors=COLORS):
    image = Image.fromarray(mask)
    image.putpalette(colors.tobytes().ljust(768, b"\0"))
    return image


def write_pairs(directory, masks=MASKS, image_name="images/{}.png", mask_name="masks/{}.png", indices=range(6)):
    for index in indices:
        save_image(directory / image_name.format(index), IMAGES[index])
        if mask_name:
            save_image(directory / mask_name.format(index), masks[index])
    return directory


def assert_has_pairs(split, masks=MASKS, indices=range(6)):
    assert len(split) == len(indices)
    for index, expected in zip(split.index, indices, strict=True):
        assert np.array_equal(split.full_images[index], IMAGES[expected].transpose(2, 0, 1))
        assert np.array_equal(split.masks[index][0], masks[expected])
        assert split.targets[index].tolist() == [(masks[expected] == c).sum() for c in range(split.targets.shape[1])]


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("image/{}.png", "label/{}.png"),
        ("Images/{}.bmp", "Labels/{}.tif"),
        ("images/{}.png", "annotations/{}.png"),
        ("wrapper/segmentation/imgs/{}.png", "wrapper/segmentation/gt/{}_mask.png"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("images/{}.png", "annotations/trimaps/{}.png"),
        ("images/a.{}.png", "masks/a.{}_L.png"),
        ("road_images/img_{}.png", "road_masks/mask_{}.png"),
        ("{}.png", "{}_mask.png"),
        ("segmentation/{}.png", "segmentation/{}_mask.png"),
        ("images/{}.png", "mask_images/{}.png"),
        ("seg_images/{}.png", "seg_masks/{}.png"),
        ("seg_{}.png", "seg_{}_mask.png"),
        ("data/{}_image.png", "data/{}_label.png"),
        ("{}.png", "masks/{}.png"),
        ("train/{}.png", "train_masks/{}_mask.png"),
    ],
)
def test_images_are_paired_with_masks_and_keep_their_sizes(tmp_path, image_name, mask_name):
    dataset = load_source(write_pairs(tmp_path, MASKS, image_name, mask_name))
    assert (dataset.preparation.task, dataset.classes) == ("segment", ("0", "1", "2"))
    assert_has_pairs(dataset.train)
    assert dataset.summary.counts == tuple(np.bincount(np.concatenate([mask.ravel() for mask in MASKS])))
    assert read_source(tmp_path, dataset).names == [str(tmp_path / image_name.format(index)) for index in range(6)]


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("SPLIT/images/{}.png", "SPLIT/masks/{}.png"),
        ("images/SPLIT/{}.png", "annotations/SPLIT/{}.png"),
        ("SPLIT_images/{}.png", "SPLIT_labels/{}.png"),
        ("SPLIT/{}.png", "SPLITannot/{}.png"),
        ("SPLIT/{}.png", "SPLIT/{}_mask.png"),
    ],
)
def test_split_directories_are_kept(tmp_path, image_name, mask_name):
    splits = {"train": range(3), "val": range(3, 5), "test": range(5, 6)}
    for name, indices in splits.items():
        write_pairs(tmp_path, MASKS, image_name.replace("SPLIT", name), mask_name.replace("SPLIT", name), indices)
    dataset = load_source(tmp_path, None)
    for split, indices in zip((dataset.train, dataset.validation, dataset.test), splits.values(), strict=True):
        assert_has_pairs(split, MASKS, indices)
    assert_has_pairs(read_source(tmp_path, dataset, "all", labelled=True))


def test_test_images_without_masks_are_left_for_predict(tmp_path):
    write_pairs(tmp_path / "train", indices=range(5))
    write_pairs(tmp_path / "test", mask_name=None, indices=[5])
    dataset = load_source(tmp_path, None)
    assert (len(dataset.train), len(dataset.test)) == (4, 1)
    assert read_source(tmp_path, dataset).names == [str(tmp_path / "test/images/5.png")]


def test_masks_in_class_directories_need_the_task_option(tmp_path):
    write_pairs(tmp_path / "benign", MASKS, "{}.png", "{}_mask.png", range(3))
    write_pairs(tmp_path / "malignant", MASKS, "{}.png", "{}_mask.png", range(3, 6))
    dataset = load_source(tmp_path)
    assert dataset.classes == ("benign", "malignant")
    assert any("--task segment" in note for note in dataset.summary.guesses)
    assert_has_pairs(load_source(tmp_path, task="segment").train)


@pytest.mark.parametrize(
    ("convert", "classes"),
    [
        (lambda mask: mask, ("0", "1", "2")),
        (lambda mask: np.array([0, 128, 255], np.uint8)[mask], ("0", "128", "255")),
        (lambda mask: np.array([7, 300, 60000], np.uint16)[mask], ("7", "300", "60000")),
        (create_palette_mask, ("0", "1", "2")),
        (lambda mask: COLORS[mask], ("#000000", "#008040", "#c80a0a")),
    ],
)
def test_masks_are_written_back_in_their_own_values(tmp_path, convert, classes):
    dataset = load_source(write_pairs(tmp_path, list(map(convert, MASKS))))
    assert dataset.classes == classes
    assert_has_pairs(dataset.train)
    write_mask(file := io.BytesIO(), MASKS[0], dataset.preparation.mask_format)
    with Image.open(file) as actual, Image.open(tmp_path / "masks/0.png") as expected:
        assert actual.mode == expected.mode
        assert np.array_equal(actual, expected)
        assert np.array_equal(actual.convert("RGB"), expected.convert("RGB"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda mask: mask * np.uint8(255),
        lambda mask: mask.astype(bool),
        lambda mask: np.dstack([mask * np.uint8(255)] * 3),
        lambda mask: np.dstack([0 * mask] * 3 + [mask * np.uint8(255)]),
    ],
    ids=["gray", "1-bit", "rgb", "opacity"],
)
def test_binary_masks_have_two_classes(tmp_path, convert):
    masks = [mask % 2 for mask in MASKS]
    dataset = load_source(write_pairs(tmp_path, list(map(convert, masks))))
    assert dataset.classes == ("0", "255")
    assert_has_pairs(dataset.train, masks)


def test_masks_with_different_palettes_are_read_by_color(tmp_path):
    masks = [create_palette_mask((mask + i) % 3, np.roll(COLORS, i, axis=0)) for i, mask in enumerate(MASKS)]
    assert_has_pairs(load_source(write_pairs(tmp_path, masks)).train)


@pytest.mark.parametrize("convert", [lambda mask: mask, create_palette_mask, lambda mask: COLORS[mask]])
def test_held_out_masks_may_have_another_mode(tmp_path, convert):
    dataset = load_source(write_pairs(tmp_path / "a", list(map(create_palette_mask, MASKS))))
    assert_has_pairs(read_source(write_pairs(tmp_path / "b", list(map(convert, MASKS))), dataset, labelled=True))


@pytest.mark.parametrize("convert", [lambda mask: mask, create_palette_mask])
@pytest.mark.parametrize(("value", "ignore_index"), [(2, 2), (255, 255), (255, None)])
def test_the_ignored_value_is_not_a_class(tmp_path, convert, value, ignore_index):
    write_pairs(tmp_path, [convert(np.where(mask == 2, np.uint8(value), mask)) for mask in MASKS])
    dataset = load_source(tmp_path, ignore_index=ignore_index)
    expected = [np.where(mask == 2, np.uint8(255), mask) for mask in MASKS]
    assert dataset.classes == ("0", "1")
    assert_has_pairs(dataset.train, expected)
    assert_has_pairs(read_source(tmp_path, dataset, labelled=True), expected)


def test_ignore_index_names_a_gray_level_among_colors_and_may_be_negative(tmp_path):
    write_pairs(tmp_path, [COLORS[mask] for mask in MASKS])
    assert load_source(tmp_path, ignore_index=0).classes == ("#008040", "#c80a0a")
    assert load_source(tmp_path, ignore_index=0xC80A0A).classes == ("#000000", "#008040")
    assert load_source((IMAGES, [mask.astype(int) - 1 for mask in MASKS]), ignore_index=-1).classes == ("0", "1")
    assert "--ignore-index applies to --task segment" in get_load_error(tmp_path, task="classify", ignore_index=0)


@pytest.mark.parametrize("mask_name", ["masks/{}.jpg", "masks/{}.png"])
def test_blurred_masks_are_thresholded_if_binary_and_else_refused(tmp_path, mask_name):
    disk = (np.hypot(*np.ogrid[-64:64, -64:64]) < 30).astype(np.uint8)
    save_image(tmp_path / "images/0.png", _RANDOM.integers(0, 256, disk.shape, np.uint8))
    path = save_image(tmp_path / mask_name.format(0), Image.fromarray(255 * disk).filter(ImageFilter.GaussianBlur(1)))
    dataset = load_source(tmp_path)
    assert dataset.classes == ("0", "255")
    assert (dataset.train.masks[0][0] != disk).sum() < 20
    save_image(path, Image.fromarray(COLORS[disk]).filter(ImageFilter.GaussianBlur(1)))
    assert f"{path} cannot be read as a mask" in get_load_error(tmp_path)


@pytest.mark.parametrize(
    ("damage", "expected", "can_skip"),
    [
        (lambda root: (root / "images/5.png").unlink(), "no image for the masks ROOT/masks/5.png", True),
        (lambda root: (root / "masks/5.png").unlink(), "no mask for the images ROOT/images/5.png", True),
        (lambda root: (root / "masks/5.png").write_text("x"), "ROOT/masks/5.png cannot be read as a mask", True),
        (
            lambda root: (root / "images/5.png").write_bytes(encode_png(IMAGES[5])[:99]),
            "ROOT/images/5.png cannot",
            True,
        ),
        (
            lambda root: save_image(root / "masks/5.png", MASKS[0]),
            "5.png is 20x30, but ROOT/images/5.png is 25x25",
            False,
        ),
        (lambda root: save_image(root / "masks/5.bmp", MASKS[5]), "ROOT/masks/5.bmp or ROOT/masks/5.png", False),
    ],
)
def test_a_faulty_pair_is_named(tmp_path, damage, expected, can_skip):
    damage(write_pairs(tmp_path))
    assert expected.replace("ROOT", str(tmp_path)) in get_load_error(tmp_path)
    if can_skip:
        assert_has_pairs(load_source(tmp_path, skip_invalid_images=True).train, MASKS, range(5))


def test_mask_values_that_cannot_be_classes_are_refused(tmp_path):
    assert "training needs 2 to 255 classes" in get_load_error(write_pairs(tmp_path, [0 * mask for mask in MASKS]))
    masks = [(mask % 2) * np.uint8(255 if index else 1) for index, mask in enumerate(MASKS)]
    assert "has the foreground value 1" in get_load_error(write_pairs(tmp_path, masks))
    held_out = write_pairs(tmp_path / "b", [mask + 1 for mask in MASKS])
    assert "masks/0.png has the value 3, which no training" in get_load_error(write_pairs(tmp_path / "a"), held_out)
    assert "has no masks" in get_load_error(tmp_path / "a/images", task="segment")


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("image,mask", "images/{0}.png,masks/{0}.png", {}),
        ("mask,image", "{0}.png,{0}.png", {}),
        ("a,b,patient", "images/{0}.png,masks/{0}.png,p{1}", {"mask_column": "b"}),
        ("image,mask,patient", "images/{0}.png,masks/{0}.png,p{1}", {"group_column": "patient"}),
    ],
)
def test_a_table_names_the_masks(tmp_path, header, row, options):
    path = write_pairs(tmp_path) / "pairs.csv"
    path.write_text("\n".join([header, *(row.format(index, index % 2) for index in range(6))]))
    dataset = load_source(path, **options)
    assert_has_pairs(dataset.train)
    assert_has_pairs(read_source(path, dataset, labelled=True))
    assert_has_pairs(load_source(pd.read_csv(path), image_directory=str(tmp_path), **options).train)


def test_a_table_with_masks_and_another_column_is_ambiguous_unless_that_is_named_label(tmp_path):
    path, rows = write_pairs(tmp_path) / "a.csv", [f"images/{i}.png,masks/{i}.png,p{i % 2}" for i in range(6)]
    path.write_text("\n".join(["image,mask,patient", *rows]))
    assert "Pass --mask-column or --label-column" in get_load_error(path)
    path.write_text("\n".join(["image,mask,label", *rows]))
    assert load_source(path).classes == ("p0", "p1")


def test_parquet_holds_encoded_masks(tmp_path):
    columns = {"image": IMAGES, "label": MASKS}
    cells = {name: [{"bytes": encode_png(array), "path": None} for array in arrays] for name, arrays in columns.items()}
    pq.write_table(pa.table(cells), tmp_path / "a.parquet")
    assert_has_pairs(load_source(tmp_path / "a.parquet").train)


def test_python_lists_have_the_fingerprint_of_files(tmp_path):
    expected = load_source(write_pairs(tmp_path), 0.3).fingerprint
    image_paths, mask_paths = (sorted((tmp_path / name).iterdir()) for name in ("images", "masks"))
    for data in ((IMAGES, MASKS), (image_paths, mask_paths), (image_paths, MASKS)):
        assert load_source(data, 0.3).fingerprint == expected
    assert load_source((IMAGES, [mask[::-1] for mask in MASKS]), 0.3).fingerprint != expected


@pytest.mark.parametrize("convert", [lambda y: y, lambda y: y[:, None], lambda y: y[..., None].astype(np.float32)])
def test_integer_arrays_are_masks(tmp_path, convert):
    x, y = _RANDOM.normal(size=(5, 12, 14)).astype(np.float32), _RANDOM.integers(0, 3, (5, 12, 14))
    np.savez(tmp_path / "a.npz", images=x, masks=convert(y))
    for data in ((x, convert(y)), tmp_path / "a.npz"):
        dataset = load_source(data)
        assert np.array_equal(dataset.train.full_images.values, x.ravel())
        assert np.array_equal(dataset.train.masks.values, y.ravel())
    assert load_source((x, y), loss="mse").preparation.task == "regress"
    assert "--task regress" in get_load_error((x, x))


def test_normalization_and_copies_use_every_pixel():
    large = _RANDOM.integers(0, 256, (300, 300, 3), np.uint8)
    changed = large.copy()
    changed[0, 0] += 1
    mask = _RANDOM.integers(0, 3, (300, 300))
    dataset = load_source(([*IMAGES, large], [*MASKS, mask]), ([changed, large, IMAGES[0]], [mask, mask, MASKS[0]]))
    assert dataset.test.index.tolist() == [0]
    pixels = np.concatenate([image.reshape(-1, 3) for image in (*IMAGES, large)])
    assert np.allclose(dataset.normalization("standard"), (pixels.mean(axis=0), pixels.std(axis=0)))


def test_the_input_policy_selects_the_crop_without_resizing(tmp_path):
    dataset = load_dataset(
        write_pairs(tmp_path), 0, select_input=lambda survey: InputRule(Shape(3, 16, 16)) if survey.has_masks else None
    )
    assert dataset.shape == (3, 16, 16)
    assert_has_pairs(dataset.train)


def test_a_rare_class_is_on_both_sides_of_a_split():
    x, y = _RANDOM.integers(0, 256, (50, 8, 8), np.uint8), _RANDOM.integers(0, 2, (50, 8, 8))
    y[:5, 0, 0] = 2
    for seed in range(5):
        test = load_source((x, y), 0.2, seed=seed).test
        assert (len(test), (test.index < 5).sum()) == (10, 1)


@pytest.mark.filterwarnings("error")
def test_one_image_of_any_size_is_read_for_prediction(tmp_path, monkeypatch):
    dataset = load_source((IMAGES, MASKS))
    image = _RANDOM.integers(0, 256, (40, 9000, 3), np.uint8)
    # The image then exceeds the size at which Pillow warns, as one of 10,000x10,000 does.
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300_000)
    tifffile.imwrite(tmp_path / "a.tif", image)
    paths = [tmp_path / "a.tif", save_image(tmp_path / "a.png", image)]
    paths.append(save_image(tmp_path / "b.png", np.dstack([image, np.full((40, 9000), 255, np.uint8)])))
    for data in (image, image.transpose(2, 0, 1), image[None], Image.fromarray(image), *paths):
        assert np.array_equal(read_source(data, dataset).full_images[0], image.transpose(2, 0, 1))
    with pytest.raises(InputError, match="has images of 2 channels"):
        read_source(image[None, ..., :2], dataset)
