import numpy as np
import pytest
from PIL import Image

from partrain.data import sources
from partrain.data.options import ReaderOptions
from partrain.data.preprocessing import ImageSurvey, InputRule, ResizeRule
from partrain.data.samples import ReadRequest
from partrain.shapes import Shape
from tests.data.samples import create_samples, save_image

CROP = InputRule(Shape(3, 24, 24), ResizeRule("center_crop", "bicubic", 0.875))


def read_source(data, policy=None, reference=None):
    request = ReadRequest(ReaderOptions(), reference=reference, labelled=False, select_input=policy)
    return sources.open_source(data, request)["all"](request)


@pytest.mark.parametrize("mode", ["center_crop", "squash"])
@pytest.mark.parametrize(
    ("size", "interpolation", "crop_fraction"),
    [((32, 32), "bicubic", 0.875), ((32, 32), "bilinear", 1.0), ((24, 40), "bicubic", 0.95)],
)
def test_images_and_arrays_match_timms_evaluation_transform(tmp_path, mode, size, interpolation, crop_fraction):
    transform = pytest.importorskip("timm.data").create_transform(
        size,
        interpolation=interpolation,
        crop_pct=crop_fraction,
        crop_mode=mode.removesuffix("_crop"),
        normalize=False,
    )
    rule = InputRule(Shape(3, *size), ResizeRule(mode, interpolation, crop_fraction))
    for height, width in [size, (75, 50), (37, 101), (9, 14), (33, 36)]:
        x, _ = create_samples(1, (height, width, 3))
        for suffix in ("jpg", "png"):
            with Image.open(path := save_image(tmp_path / f"a.{suffix}", x[0])) as image:
                expected = transform(image).numpy()
            assert np.array_equal(read_source(path, lambda survey: rule).images[0], expected)
        expected_array = x[0].transpose(2, 0, 1) if (height, width) == size else expected
        assert np.array_equal(read_source(x, lambda survey: rule).images[0], expected_array)


def test_policy_is_called_once_and_its_survey_is_stored():
    images = [Image.new("RGB", size) for size in [(300, 200), (40, 30), (500, 400)]]
    for data, expected in [
        (images, ImageSurvey(3, 200, 300, 3, 8, has_uniform_aspect=False)),
        (np.full((5, 70, 80), 300.0), ImageSurvey(5, 70, 80, 1, 16)),
    ]:
        surveys = []
        preprocessing = read_source(data, surveys.append).preprocessing
        assert surveys == [preprocessing.survey] == [expected]
        assert preprocessing.resize_rule == ResizeRule("pad", "bicubic")


def test_new_arrays_are_resized_like_the_training_arrays_unless_they_have_the_models_size():
    x, _ = create_samples(4, (30, 40))
    train = read_source(x, lambda survey: CROP)
    assert train.images.shape == (4, 3, 24, 24)
    for new in (x, x.reshape(4, -1), train.images, [Image.fromarray(sample) for sample in x]):
        assert np.array_equal(read_source(new, reference=train.preprocessing).images, train.images)


@pytest.mark.parametrize("shape", [Shape(3, 24, 24), Shape(3, 20, 30)])
@pytest.mark.parametrize("mode", ["center_crop", "squash"])
def test_steps_in_the_image_rule_give_the_sample(shape, mode):
    image = Image.fromarray(create_samples(1, (50, 77, 3))[0][0])
    rule = InputRule(shape, ResizeRule(mode, "bilinear", 0.9))
    samples = read_source(image, lambda survey: rule)
    steps, variables = rule.resize_rule.describe_steps(shape), {"image": image, "Image": Image}
    assert steps in samples.preprocessing.image_rule
    exec(steps, variables)
    assert np.array_equal(samples.images[0].transpose(1, 2, 0), variables["image"])


def test_very_thin_image_is_cropped_without_scaling_all_of_it():
    assert (read_source(Image.new("RGB", (3_000_000, 1), (9, 9, 9)), lambda survey: CROP).images == 9).all()
