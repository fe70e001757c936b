from dataclasses import replace

import numpy as np
import pytest

from partrain.data.dataset import load_dataset, read_samples
from partrain.data.value_ranges import estimate_value_range
from partrain.errors import InputError
from tests.data.samples import create_samples, create_table, get_load_error, load_source, read_source, write_csv

X, Y = create_samples(200)
SCALES = {
    "8-bit": X,
    "8-bit as floats": X * 0.999,
    "unit": X / 255,
    "signed unit": X / 127.5 - 1,
    "standardized": (X - 128.0) / 60,
    "12-bit": X.astype(np.uint16) * 16,
    "16-bit": X.astype(np.uint16) * 257,
}


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize(
    ("trained", "given"),
    [
        *(("8-bit", name) for name in ("unit", "signed unit", "standardized", "12-bit", "16-bit")),
        *(("unit", name) for name in ("8-bit", "signed unit", "standardized", "16-bit")),
        *(("16-bit", name) for name in ("8-bit", "unit")),
        ("12-bit", "8-bit"),
        ("8-bit as floats", "unit"),
        ("standardized", "8-bit"),
    ],
)
def test_another_scale_is_refused_with_both_ranges(trained, given, count):
    with pytest.raises(InputError) as caught:
        read_source(SCALES[given][:count], load_source((SCALES[trained], Y)))
    for values in (np.float32(SCALES[trained]), np.float32(SCALES[given][:count])):
        assert f"{values.min():g}..{values.max():g}" in str(caught.value)


@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("scale", SCALES)
def test_dark_and_blank_images_are_accepted(scale, count):
    x = SCALES[scale]
    dataset = load_source((x, Y))
    dark_images = [(x * factor).astype(x.dtype) for factor in (0.1, 0.02)]
    for images in (x, *dark_images, np.zeros_like(x), np.ones_like(x), np.full_like(x, x.max())):
        assert len(read_source(images[:count], dataset)) == count


def test_nearly_black_integer_images_are_accepted():
    assert len(read_source(X % 2, load_source((X, Y)))) == 200
    assert len(read_source(X.astype(np.uint16), load_source((SCALES["16-bit"], Y)))) == 200


def test_scale_of_sparse_images_is_checked():
    sparse = X * (X > 250)
    with pytest.raises(InputError, match=r"0\.\.255, but the training data has 0\.\.1\."):
        read_source(sparse, load_source((sparse / 255, Y)))


def test_scale_of_held_out_sources_is_checked(tmp_path):
    path = write_csv(tmp_path / "unit.csv", create_table(X / 255, Y))
    for held_out in ((path, None), (0, path)):
        assert "unit.csv has values in 0..1, but the training data has 0..255" in get_load_error((X, Y), *held_out)


@pytest.mark.parametrize(("trained", "given"), [("8-bit", "unit"), ("unit", "8-bit"), ("8-bit", "16-bit")])
def test_range_of_a_format_1_model_is_estimated_from_its_normalization(trained, given):
    dataset = load_dataset((SCALES[trained], Y), reader_version=1)
    assert len(read_source(SCALES[given], dataset)) == 200
    preprocessing = estimate_value_range(dataset.preparation, *dataset.normalization("standard"))
    assert len(read_samples(SCALES[trained], preprocessing, (), labelled=False)) == 200
    with pytest.raises(InputError, match="but the training data has"):
        read_samples(SCALES[given], preprocessing, (), labelled=False)
    assert estimate_value_range(dataset.preparation, *dataset.normalization("none")).value_range is None


@pytest.mark.parametrize(
    ("scale", "position", "value"),
    [
        ("unit", np.s_[17, 3, 3], -3.4e38),
        ("unit", np.s_[17, 3, 3], 1e6),
        ("8-bit", np.s_[17, 3, 3], 1e6),
        ("unit", np.s_[17], -9999),
        ("8-bit", np.s_[17], -9999),
        ("16-bit", np.s_[17], -9999),
        ("unit", np.s_[17::20, 0], -9999),
        ("standardized", np.s_[17::20, 0, 0], 9.97e36),
    ],
)
def test_extreme_value_is_refused_with_its_sample(scale, position, value):
    x = SCALES[scale].astype(np.float32)
    x[position] = value
    for message in (get_load_error((x, Y)), get_load_error((SCALES[scale][::-1, ::-1], Y), (x, Y))):
        assert "sample 17:" in message
        assert f"{value:g}" in message
    assert len(load_dataset((x, Y), 0, reader_version=1).train) == 200


def test_one_unscaled_image_among_unit_images_is_refused():
    x = X / 255
    x[17] = X[17]
    assert "sample 17:" in get_load_error((x, Y))


@pytest.mark.parametrize(("mean", "std", "value"), [(0, 1, -9999), (2033, 11, 0), (3e5, 5e4, -9999), (0, 1, 1e6)])
def test_extreme_target_is_refused_with_its_sample(mean, std, value):
    clean = np.random.default_rng(0).normal(mean, std, 200)
    y = np.where(np.arange(200) == 3, value, clean)
    assert f"sample 3: the target {value:g}" in get_load_error((X, y), task="regress")
    assert f"sample 3: the target {value:g}" in get_load_error((X[5:], clean[5:]), (X[:5], y[:5]), task="regress")


def add_hot_pixels(generator, images):
    images[generator.random(len(images)) < 0.01, 2, 5] = 65535
    return images


ORDINARY_DATA = {
    "sparse counts": lambda generator, shape: generator.poisson(0.01, shape),
    "overdispersed counts": lambda generator, shape: generator.negative_binomial(0.05, 0.001, shape),
    "stars": lambda generator, shape: (
        generator.normal(0, 1, shape) + (generator.random(shape) < 0.01) * 50 * generator.pareto(1.5, shape)
    ),
    "hot pixels": lambda generator, shape: add_hot_pixels(generator, generator.poisson(20, shape)),
    "dark-subtracted hot pixels": lambda generator, shape: add_hot_pixels(generator, generator.normal(50, 30, shape)),
    "varying exposure": lambda generator, shape: generator.random(shape) * generator.lognormal(3, 2, (shape[0], 1, 1)),
    "Hounsfield units": lambda generator, shape: generator.normal(-500, 600, shape).clip(-1024).round(),
}


@pytest.mark.parametrize("name", ORDINARY_DATA)
def test_heavy_tailed_and_sparse_images_are_accepted(name):
    for seed in range(20):
        x = ORDINARY_DATA[name](np.random.default_rng(seed), X.shape)
        assert len(load_source((x[:150], Y[:150]), (x[150:], Y[150:])).train) == 150


@pytest.mark.parametrize("sigma", [0.5, 1, 2])
@pytest.mark.parametrize("zero_fraction", [0, 0.9])
def test_log_normal_targets_are_accepted(sigma, zero_fraction):
    for seed in range(20):
        generator = np.random.default_rng(seed)
        y = generator.lognormal(12, sigma, 200) * (generator.random(200) >= zero_fraction)
        assert len(load_source((X[:150], y[:150]), (X[150:], y[150:]), task="regress").test) == 50


def test_model_without_a_value_range_accepts_any_scale():
    preprocessing = replace(load_source((X, Y)).preparation, value_range=None)
    assert len(read_samples(X / 255, preprocessing, (), labelled=False)) == 200


def test_allow_out_of_range_accepts_outliers_and_other_scales():
    x = X / 255
    dataset = load_source((x, Y))
    assert len(read_source(X, dataset, allow_out_of_range=True)) == 200
    assert len(load_source((x, Y), (X, Y), allow_out_of_range=True).test) == 200
    x[17] = -9999
    assert len(load_source((x, Y), allow_out_of_range=True).train) == 200
