import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partrain.errors import InputError
from partrain.models.notation import parse_model
from partrain.models.presets import PRESETS, select_scratch_preset
from partrain.ops.augmentation import Shift, parse_augmentations
from partrain.shapes import Shape
from partrain.training.options import Options, validate_options

sides = st.integers(1, 300)
shapes = st.builds(Shape, st.integers(1, 4), sides, sides)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("shape", [Shape(1, 28, 28), Shape(3, 32, 32)])
def test_a_preset_is_a_set_of_valid_options(name, shape):
    assert validate_options(PRESETS[name]) == PRESETS[name]
    assert parse_model(PRESETS[name]["model"], shape, 10).output_shape == (10, 1, 1)


@pytest.mark.parametrize(("name", "parameters"), [("lenet", 61_706), ("convnet", 34_826)])
def test_well_known_networks_have_their_published_size(name, parameters):
    assert parse_model(PRESETS[name]["model"], Shape(1, 28, 28), 10).parameter_count == parameters


@given(shapes, st.integers(1, 2_000_000), st.integers(2, 1000))
def test_auto_fits_any_data_at_a_bounded_cost(shape, sample_count, classes):
    recipe = validate_options(select_scratch_preset(shape, sample_count, classes))
    graph = parse_model(recipe["model"], shape, classes)
    assert graph.output_shape == (classes, 1, 1)
    assert graph.parameter_count < 2e6
    assert graph.flop_count < 6e8
    assert sample_count < 100 or recipe["epochs"] * math.ceil(sample_count / recipe["batch_size"]) >= 200


@given(shapes, st.integers(1, 2_000_000), st.integers(2, 1000))
def test_auto_never_mirrors_a_sample_and_moves_it_by_a_tenth_at_most(shape, sample_count, classes):
    for change in parse_augmentations(select_scratch_preset(shape, sample_count, classes)["augment"]):
        assert isinstance(change, Shift)
        assert all(10 * reach <= side for reach, side in zip(change.max_distance, shape[1:], strict=True))


def test_resnet_takes_at_most_twice_the_arithmetic_of_vgg():
    def operations(name):
        options = Options(**PRESETS[name])
        return options.epochs * parse_model(options.model, Shape(3, 32, 32), 10).flop_count

    assert operations("resnet") <= 2 * operations("vgg")


@pytest.mark.parametrize("targets", [Shape(5, 1, 1), Shape(2, 21, 30), Shape(1, 7, 15), Shape(1, 19, 1)])
def test_auto_regresses_onto_values_and_channels_without_moving_the_input(targets):
    recipe = validate_options(select_scratch_preset(Shape(3, 21, 30), 500, 0, targets))
    assert parse_model(recipe["model"], Shape(3, 21, 30)).output_shape == targets
    assert recipe["loss"] == "mse"
    assert "augment" not in recipe


def test_auto_asks_for_layers_where_targets_are_larger_than_the_input():
    with pytest.raises(InputError, match="Give layers to --model"):
        select_scratch_preset(Shape(1, 8, 8), 500, 0, Shape(1, 16, 16))
