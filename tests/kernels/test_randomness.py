"""Dropout and augmentation, by their meaning and their statistics.

A last layer that passes its input on and has a bias for each position shows what training saw: against a target
of 0, that bias's gradient is the layer's input, averaged over the batch.
"""

import numpy as np
import pytest

from partrain.errors import InputError
from tests.kernels.cases import REGRESSION, Case
from tests.kernels.checks import start_engine
from tests.reference.model import normalize

SHAPE = (2, 9, 12)
IDENTITY_LAYER = "conv(2,1,bias=position)"


def create_identity_case(layers=IDENTITY_LAYER, batch_size=1, sample_count=20, **options):
    case = Case(layers, SHAPE, batch_size, sample_count, REGRESSION, **{"epoch_count": 30} | options)
    case.targets[...] = 0
    for name, values in case.weights.items():
        values[...] = np.eye(2)[:, :, None, None] if name.endswith("kernel") else 0
    return case


def read_gradients(engine, case, step):
    """The first velocity is the gradient itself."""
    engine.write_weights(case.weights)
    engine.train(step, seconds=0)
    return engine.read_moments()["velocity"]


def observe_inputs(case, steps=None):
    """The normalized sample of each step, and what the last layer saw of it."""
    epochs = [case.indices[case.recipe.shuffle_samples(epoch, case.sample_count)] for epoch in range(case.epoch_count)]
    indices = np.concatenate(epochs)[:steps]
    with start_engine(case, guarded=True) as engine:
        observed = [
            read_gradients(engine, case, step)[f"{len(case.graph.layers) - 1}/bias"] for step in range(len(indices))
        ]
    return normalize(case.images[indices], *case.normalization), np.array(observed)


def is_close(a, b):
    return np.allclose(a, b, atol=1e-5)


def assert_uniform(counts):
    """Within five deviations of equal shares."""
    assert abs(counts - np.mean(counts)).max() < 5 * np.mean(counts) ** 0.5


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_zeroes_its_share_independently_and_scales_up_the_rest(probability):
    inputs, observed = observe_inputs(create_identity_case(f"dropout({probability}) {IDENTITY_LAYER}"))
    kept = observed != 0
    assert is_close(observed, inputs * kept / (1 - probability))
    assert kept.mean() == pytest.approx(1 - probability, abs=0.007)
    assert abs(kept.mean(0) - (1 - probability)).max() < 0.1
    for axis in range(4):
        assert abs(np.corrcoef(kept.ravel(), np.roll(kept, 1, axis).ravel())[0, 1]) < 0.02
    assert len(np.unique(kept, axis=0)) == len(kept)


def test_two_dropouts_draw_different_masks():
    _, observed = observe_inputs(
        create_identity_case(f"dropout(0.5) {IDENTITY_LAYER} dropout(0.5) {IDENTITY_LAYER}"), steps=100
    )
    assert (observed != 0).mean() == pytest.approx(0.25, abs=0.02)


def test_draws_follow_the_sample_whatever_the_batch_size():
    options = {"layers": f"dropout(0.5) {IDENTITY_LAYER}", "augment": "shift(2) flip cutout(3)"}
    _, singly = observe_inputs(create_identity_case(**options), steps=20)
    _, together = observe_inputs(create_identity_case(batch_size=20, **options), steps=1)
    assert is_close(singly.mean(0), together[0])


def test_another_seed_draws_other_masks():
    first, second = (
        observe_inputs(create_identity_case(f"dropout(0.5) {IDENTITY_LAYER}", sample_count=1, seed=seed))[1] != 0
        for seed in (0, 1)
    )
    assert (first == second).mean() == pytest.approx(0.5, abs=0.04)


def test_errors_pass_through_the_masks_of_the_forward_pass():
    case = Case("conv(3,3) tanh dropout(0.3) avgpool(2) dropout(0.5) dense(9) dropout(0.2) tanh dense(4)", SHAPE)
    with start_engine(case) as engine:

        def loss(name, change):
            engine.write_weights(case.weights | {name: case.weights[name] + change})
            return engine.train(0, seconds=0).loss_sums[0] / case.batch_size

        for name, gradient in read_gradients(engine, case, 0).items():
            derivative = np.linalg.norm(gradient)
            change = 0.01 * gradient / derivative
            assert (loss(name, change) - loss(name, -change)) / 0.02 == pytest.approx(derivative, rel=2e-3), name


def test_evaluation_neither_drops_nor_augments():
    case = create_identity_case(f"dropout(0.5) {IDENTITY_LAYER}", augment="shift(2) flip cutout(3)")
    with start_engine(case) as engine:
        assert is_close(engine.evaluate(case.images)[0], normalize(case.images, *case.normalization))


def test_flip_mirrors_half_of_the_samples_left_to_right():
    pairs = list(zip(*observe_inputs(create_identity_case(augment="flip")), strict=True))
    counts = np.array([sum(is_close(x[..., ::way], observed) for x, observed in pairs) for way in (1, -1)])
    assert counts.sum() == len(pairs)
    assert_uniform(counts)


@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (0, 10)])
def test_shift_moves_evenly_within_its_reach_and_repeats_the_edge(rows, columns):
    inputs, observed = observe_inputs(create_identity_case(augment=f"shift(({rows},{columns}))"))
    padded = np.pad(inputs, [(0, 0), (0, 0), (rows, rows), (columns, columns)], "edge")
    moves = np.ndindex(2 * rows + 1, 2 * columns + 1)
    matches = np.array([abs(padded[:, :, y : y + 9, x : x + 12] - observed).max((1, 2, 3)) < 1e-5 for y, x in moves])
    assert (matches.sum(0) == 1).all()
    assert_uniform(matches.sum(1))


def test_cutout_zeroes_one_rectangle_centered_anywhere():
    inputs, observed = observe_inputs(create_identity_case(augment="cutout((3,5))"))
    rows, columns = np.ogrid[:9, :12]
    holes = [(abs(rows - y) <= 1) & (abs(columns - x) <= 2) for y, x in np.ndindex(9, 12)]
    matches = np.array([abs(inputs * ~hole - observed).max((1, 2, 3)) < 1e-5 for hole in holes])
    assert (matches.sum(0) == 1).all()
    centres = matches.sum(1).reshape(9, 12)
    assert_uniform(centres.sum(0))
    assert_uniform(centres.sum(1))


def test_a_shift_and_a_cutout_larger_than_the_sample_stay_inside_it():
    case = create_identity_case(augment="shift(128)")
    inputs, observed = observe_inputs(case, steps=20)
    assert all(
        np.isclose(x.reshape(-1, 1), y.ravel(), atol=1e-5).any(0).all() for x, y in zip(inputs, observed, strict=True)
    )
    assert not observe_inputs(create_identity_case(augment="cutout(100)"), steps=20)[1].any()


def test_both_layouts_draw_the_same_masks_and_augmentations():
    options = {"layers": f"dropout(0.5) {IDENTITY_LAYER}", "augment": "crop(0.6) color(0.3) shift(2) vflip cutout(3)"}
    _, expected = observe_inputs(create_identity_case(**options), steps=20)
    _, actual = observe_inputs(create_identity_case(**options, prefers_channel_lanes=True), steps=20)
    assert is_close(actual, expected)


def test_vflip_mirrors_half_of_the_samples_top_to_bottom():
    pairs = list(zip(*observe_inputs(create_identity_case(augment="vflip")), strict=True))
    counts = np.array([sum(is_close(x[:, ::step], observed) for x, observed in pairs) for step in (1, -1)])
    assert counts.sum() == len(pairs)
    assert_uniform(counts)


def observe_coordinates(augment):
    """Return the source row and column of every output, from images whose two channels hold their coordinates."""
    case = create_identity_case(augment=augment)
    case.images[...] = np.indices(SHAPE[1:]) * 20
    mean, std = (values[:, None, None] for values in case.normalization)
    return (observe_inputs(case)[1] * std + mean) / 20


def test_crop_enlarges_a_rectangle_of_at_least_its_fraction_at_any_offset():
    coordinates = observe_coordinates("crop(0.5)")
    for values, size in (coordinates[:, 0, :, 0], 9), (coordinates[:, 1, 0, :], 12):
        steps = np.diff(values[:, 1:-1])
        fractions = steps.mean(1)
        np.testing.assert_allclose(steps, np.broadcast_to(fractions[:, None], steps.shape), atol=1e-4)
        assert_uniform(np.histogram(fractions, 5, (0.5, 1))[0])
        assert fractions.min() > 0.4999
        starts = values[:, 1] + 0.5 - 1.5 * fractions
        assert starts.min() > -1e-3
        assert (starts + fractions * size).max() < size + 1e-3
        assert np.mean(starts / (size * (1 - fractions))) == pytest.approx(0.5, abs=0.05)


def test_rotate_turns_around_the_center_by_up_to_its_degrees():
    coordinates = observe_coordinates("rotate(170)")
    step_right, step_down = (
        coordinates[:, :, 4, 6] - coordinates[:, :, 4, 5],
        coordinates[:, :, 5, 5] - coordinates[:, :, 4, 5],
    )
    np.testing.assert_allclose(np.hypot(*step_right.T), 1, atol=1e-4)
    np.testing.assert_allclose(step_down, step_right[:, ::-1] * [1, -1], atol=1e-4)
    np.testing.assert_allclose(coordinates[:, :, 4, 5:7].mean(2), np.tile([4, 5.5], (len(coordinates), 1)), atol=1e-4)
    counts, _ = np.histogram(np.degrees(np.arctan2(*step_right.T)), 6, (-170.01, 170.01))
    assert counts.sum() == len(coordinates)
    assert_uniform(counts)


def test_color_scales_brightness_contrast_and_saturation_independently():
    case = Case("conv(3,1,bias=position)", (3, 4, 5), 1, 1, REGRESSION, epoch_count=300, augment="color(0.4)")
    case.images[...] = case.images[0]
    case.targets[...] = case.weights["0/bias"][...] = 0
    case.weights["0/kernel"][..., 0, 0] = np.eye(3)
    mean, std = (values[:, None, None] for values in case.normalization)
    observed = (observe_inputs(case)[1] * std + mean).reshape(300, -1)
    image = np.float64(case.images[0])
    gray = np.broadcast_to(np.tensordot([0.299, 0.587, 0.114], image, 1), image.shape)
    basis = np.stack([np.full(image.shape, image.mean()), gray - image.mean(), image - gray]).reshape(3, -1)
    products = np.linalg.lstsq(basis.T, observed.T)[0]
    np.testing.assert_allclose(products.T @ basis, observed, atol=1e-2)
    factors = np.array([products[0], products[1] / products[0], products[2] / products[1]])
    assert 0.599 < factors.min(1).min() < factors.min(1).max() < 0.62
    assert 1.38 < factors.max(1).min() < factors.max(1).max() < 1.401
    assert abs(np.corrcoef(factors) - np.eye(3)).max() < 0.2


@pytest.mark.parametrize("prefers_channel_lanes", [False, True])
def test_image_targets_move_with_their_images(prefers_channel_lanes):
    augment = "crop(0.6) rotate(30) shift(2) flip vflip"
    case = create_identity_case(batch_size=20, augment=augment, prefers_channel_lanes=prefers_channel_lanes)
    case.targets[...] = normalize(case.images, *case.normalization)
    with start_engine(case) as engine:
        assert engine.train(0, seconds=0).loss_sums[0] < 1e-6


def test_a_shift_of_targets_of_another_size_is_refused():
    with pytest.raises(InputError, match=r"shift\(2\) cannot move targets of 2x4x5"):
        start_engine(Case("conv(2,3,stride=2)", SHAPE, loss=REGRESSION, augment="flip shift(2)"))
