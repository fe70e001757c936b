"""Segmentation's training step: where crops lie, how masks follow their images, and the loss."""

import numpy as np
import pytest

from partrain.engine.cropping import CropSampler, count_crops
from partrain.engine.engine import Engine
from partrain.engine.recipe import Recipe
from partrain.engine.trainer import TrainingJob
from partrain.models.notation import parse_model
from partrain.models.weights import create_initial_weights
from partrain.ops.augmentation import parse_augmentations
from partrain.ops.optimizers import Sgd
from partrain.ops.pixel_loss import DICE_SMOOTHING, SegmentationLoss
from partrain.passes.algorithms import prefer_channel_lanes
from partrain.shapes import Shape

LAYOUTS = pytest.mark.parametrize(
    "select_layout", [prefer_channel_lanes, lambda graph: graph], ids=["channel", "sample"]
)


def create_engine(graph, loss, images, masks, indices, learning_rate=0.0, augment="", batch_size=None):
    recipe = Recipe(Sgd(0), learning_rate, "constant", batch_size or len(indices), 99, 0, parse_augmentations(augment))
    image_values, mask_values = (np.concatenate([array.ravel() for array in arrays]) for arrays in (images, masks))
    sizes = np.array([mask.shape for mask in masks])
    sampler = CropSampler(mask_values, sizes, graph.input_shape[1:], graph.output_shape.channels)
    job = TrainingJob(image_values, mask_values, np.array(indices), recipe, sampler)
    channel_count = graph.input_shape.channels
    return Engine(graph, loss, [0] * channel_count, [1] * channel_count, job, worker_count=1, guarded=True)


@LAYOUTS
@pytest.mark.parametrize(
    ("class_count", "loss"),
    [
        (2, SegmentationLoss("dice")),
        (19, SegmentationLoss("dice", 0.1, tuple(np.linspace(0.5, 3, 19).tolist()))),
        (3, SegmentationLoss("cross-entropy")),
    ],
)
def test_loss_and_gradient_match_pytorch(class_count, loss, select_layout):
    torch = pytest.importorskip("torch")
    functional, rng = torch.nn.functional, np.random.default_rng(0)
    graph = select_layout(
        parse_model("conv(classes,2,stride=2) upsample(2,mode=bilinear)", Shape(2, 6, 22), class_count)
    )
    images = rng.standard_normal((3, 2, 6, 22), np.float32)
    masks = rng.choice(np.uint8([*range(class_count), 255]), (3, 6, 22))
    masks[1], masks[2, masks[2] == 0] = 255, 1
    weights = create_initial_weights(graph, 0)

    kernel, bias = (torch.tensor(weights[f"0/{name}"]).double().requires_grad_() for name in ("kernel", "bias"))
    logits = functional.conv2d(torch.tensor(images).double(), kernel, bias, stride=2)
    logits = functional.interpolate(logits, scale_factor=2, mode="bilinear")
    expected_loss = 0
    for index in 0, 2:
        is_labelled = torch.tensor(masks[index] != 255)
        pixels, labels = logits[index][:, is_labelled].T, torch.tensor(masks[index]).long()[is_labelled]
        terms = functional.cross_entropy(pixels, labels, reduction="none", label_smoothing=loss.label_smoothing)
        expected_loss += (terms * torch.tensor(loss.class_weights or [1] * class_count)[labels]).mean()
        if loss.function == "dice":
            p, t, smoothing = pixels.softmax(1), functional.one_hot(labels, class_count), DICE_SMOOTHING * 6 * 22
            expected_loss += 1 - ((2 * (p * t).sum(0) + smoothing) / ((p + t).sum(0) + smoothing))[t.any(0)].mean()
    (expected_loss / 3).backward()

    with create_engine(graph, loss, images, masks, range(3), learning_rate=1) as engine:
        engine.write_weights(weights)
        np.testing.assert_allclose(engine.evaluate(images)[0], logits.detach().softmax(1), atol=1e-6)
        assert engine.train(0, 0).loss_sums[0] == pytest.approx(expected_loss.item(), rel=1e-5)
        for name, tensor in ("0/kernel", kernel), ("0/bias", bias):
            np.testing.assert_allclose(weights[name] - engine.read_weights()[name], tensor.grad, atol=1e-6)


@LAYOUTS
@pytest.mark.parametrize(
    ("augment", "max_error_rate"),
    [("none", 0), ("flip vflip shift(9)", 0), ("flip crop(0.5) rotate(180) shift(3)", 0.02)],
)
def test_masks_move_with_their_images(augment, max_error_rate, select_layout):
    """Each image is the one-hot form of its mask, and the model copies it, so a misplaced label costs 100."""
    rng, graph = np.random.default_rng(0), select_layout(parse_model("conv(3,1,bias=none)", Shape(3, 24, 20)))
    blocks = rng.choice(np.uint8([0, 2]), (9, 9)).repeat(7, 0).repeat(7, 1)
    masks = [blocks[:height, :width] for height, width in ((24, 20), (63, 50), (11, 60), (9, 13))]
    images = [(mask == np.arange(3)[:, None, None]).astype(np.uint16) for mask in masks]
    with create_engine(graph, SegmentationLoss(), images, masks, [0, 1, 2, 3] * 10, augment=augment) as engine:
        error_rates = []
        for outputs in ((1, 0, 0), (0, 0, 0), (0, 0, 1)), ((0, 0, 1), (0, 0, 0), (1, 0, 0)):
            # Class 1 would be the blend of 0 and 2, and is never predicted.
            kernel = 100 * np.float32(outputs) - [[0], [1e6], [0]]
            engine.write_weights({"0/kernel": kernel.astype(np.float32).reshape(3, 3, 1, 1)})
            error_rates.append(engine.train(0, 0).loss_sums[0] / 40 / 100)
    assert error_rates[0] <= max_error_rate + 1e-6
    assert 0.7 < error_rates[1] < 1.001


def test_crops_cover_a_large_image_and_find_its_rare_class():
    mask = np.zeros((1000, 1200), np.uint8)
    mask[900:930, 20:50], mask[:100] = 1, 255
    sampler = CropSampler(np.r_[np.zeros(200, np.uint8), mask.ravel()], np.array([(10, 20), mask.shape]), (32, 32), 2)
    keys = np.arange(1200, dtype=np.uint32)
    small, large = (sampler.select_windows(np.full(1200, index), keys) for index in (0, 1))
    assert {tuple(row) for row in large[:, :3].tolist()} == {(200, 1000, 1200)}
    assert (small[:, 3:].min(0).tolist(), small[:, 3:].max(0).tolist()) == ([-22, -12], [0, 0])
    crops = [mask[top : top + 32, left : left + 32] for top, left in large[:, 3:]]
    assert {crop.shape for crop in crops} == {(32, 32)}
    # Uniform crops would contain it 0.3% of the time. A third are placed on one of the two classes.
    assert np.mean([(crop == 1).any() for crop in crops]) == pytest.approx(1 / 6, abs=0.04)
    assert len({(top // 200, left // 200) for top, left in large[:, 3:]}) == 30


def test_an_epoch_takes_crops_in_proportion_to_area():
    assert count_crops(np.array([(512, 512), (360, 480), (10, 10), (10, 2560)]), (256, 256)).tolist() == [4, 3, 1, 10]
