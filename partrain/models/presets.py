"""Presets: sets of option values, layers included. Options that a preset omits keep their defaults."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from partrain.errors import InputError
from partrain.shapes import MAX_KERNEL_SIZE, Shape

type Preset = dict[str, str | float]

_MAX_STAGE_SIDE = 48
"""Longer sides are first halved by cheap layers, as a full stage there would cost more than all the others."""


def _format_residual_stages(shape: Shape, channel_count: int) -> str:
    """Return a stem, then three stages that each halve the sides. The first has `channel_count` channels."""

    def format_block(channel_count: int, stride: tuple[int, ...] = (1, 1), pool: tuple[int, ...] = (1, 1)) -> str:
        # Batch norm has its own bias, and reads a quarter of the values if it follows the pool.
        pooling = f"maxpool({pool}) " * (pool != (1, 1))
        return f"conv({channel_count},3,stride={stride},pad=same,bias=none) {pooling}batchnorm gelu"

    blocks: list[str] = []
    sides = list(shape[1:])
    while not blocks or max(sides) > _MAX_STAGE_SIDE:
        # Both sides shrink together, unless one is already short.
        stride = tuple(2 if max(sides) > _MAX_STAGE_SIDE and side > _MAX_STAGE_SIDE // 2 else 1 for side in sides)
        blocks.append(format_block(32 if blocks else 16, stride))
        sides = [math.ceil(side / step) for side, step in zip(sides, stride, strict=True)]
    for stage_width in (channel_count, 2 * channel_count, 4 * channel_count):
        pool = tuple(2 if side > 4 else 1 for side in sides)
        blocks += [format_block(stage_width, pool=pool), f"residual({format_block(stage_width)})"]
        sides = [side // step for side, step in zip(sides, pool, strict=True)]
    return " ".join(blocks)


_CLASSIC_INIT = "init=uniform(-0.005,0.095)"

PRESETS: dict[str, Preset] = {
    "classic": {
        "model": f"conv(6,5,{_CLASSIC_INIT},rate=80,bias_rate=13.6) sigmoid avgpool(2) "
        f"conv(12,5,{_CLASSIC_INIT},rate=20,bias_rate=3.4) sigmoid avgpool(2) "
        f"dense(classes,{_CLASSIC_INIT},rate=5,bias_rate=0.85) sigmoid",
        "loss": "mse",
        "optimizer": "sgd",
        "momentum": 0.0,
        "lr": 1.0,
        "batch_size": 5,
        "epochs": 5,
        "normalize": "unit",
    },
    "lenet": {
        "model": "conv(6,5,pad=2) relu maxpool(2) conv(16,5) relu maxpool(2) "
        "dense(120) relu dense(84) relu dense(classes)",
    },
    "convnet": {
        "model": "conv(32,3) relu maxpool(2) conv(64,3) relu maxpool(2) dropout(0.5) dense(classes)",
    },
    "vgg": {
        "model": "".join(f"conv({count},3,pad=1) batchnorm relu " * 2 + "maxpool(2) " for count in (32, 64, 128))
        + "dense(classes)",
        # Under batch norm the step size is relative to the weight norm, which He initialization makes 2.4x PyTorch's.
        "lr": 0.01,
        "beta2": 0.99,
        "label_smoothing": 0.1,
        "weight_decay": 0.07,
        "augment": "shift(2) flip",
    },
    "fast": {
        "model": "conv(8,5,stride=2,bias=none) batchnorm gelu conv(16,3,bias=none) maxpool(2) batchnorm gelu "
        "dense(128,bias=none) batchnorm gelu dense(classes)",
        "lr": 0.03,
        "momentum": 0.7,
        "beta2": 0.9,
        "label_smoothing": 0.1,
        "weight_decay": 0.01,
        "augment": "shift(1)",
        "epochs": 1,
    },
    "resnet": {
        "model": f"{_format_residual_stages(Shape(3, 32, 32), 48)} avgpool(all) dense(classes)",
        "optimizer": "nadam",
        "lr": 0.01,
        "beta2": 0.99,
        "label_smoothing": 0.2,
        "weight_decay": 0.07,
        "augment": "shift(2) flip",
        "epochs": 17,
    },
}

PRESET_NAMES = ("auto", "scratch", *PRESETS)

_SCRATCH_CLASSIFIER: Preset = {"lr": 0.005, "label_smoothing": 0.1, "weight_decay": 0.15}
SCRATCH_DEFAULTS: Preset = {
    "epochs": "4 to 60, more for fewer samples",
    "batch_size": "32 under 2,000 samples, else 128",
    "augment": "a shift of up to a tenth of each side for classification",
    **{name: f"{value} for classification" for name, value in _SCRATCH_CLASSIFIER.items()},
}
"""What `select_scratch_preset` sets, for --help."""


def is_small_gray(shape: Shape) -> bool:
    """Return whether `shape` is typical of digits and symbols rather than photos."""
    return shape.channels == 1 and max(shape[1:]) <= _MAX_STAGE_SIDE


def select_scratch_preset(
    shape: Shape, sample_count: int, class_count: int, target_shape: Shape | None = None
) -> Preset:
    """Return a recipe that trains from random weights on `sample_count` samples of `shape`.

    Under regression, `target_shape` is that of one sample's targets.
    """
    # Small gray images of a few classes need far fewer steps than photos.
    is_simple = is_small_gray(shape) and class_count <= 20
    epoch_count = round((32_000 if is_simple else 150_000) / sample_count)
    recipe: Preset = {
        "epochs": min(60, max(epoch_count, 8 if sample_count < 200_000 else 4)),
        "batch_size": 32 if sample_count < 2000 else 128,
    }
    if target_shape and target_shape[1:] != (1, 1):
        return recipe | {"model": _format_image_to_image_model(shape, target_shape), "loss": "mse"}
    stages = _format_residual_stages(
        shape, 64 if class_count > 100 else 32 if is_simple or sample_count < 10_000 else 48
    )
    if target_shape:
        # Targets are often positions, which a shift would falsify and a global pool would discard.
        return recipe | {"model": f"{stages} dense({target_shape.channels})", "loss": "mse"}
    # A mirrored digit, letter or road sign is another symbol, so only a shift is safe for any data.
    distances = tuple(min(side // (10 if sample_count < 10_000 else 16), 16) for side in shape[1:])
    return recipe | {
        "model": f"{stages} avgpool(all) dense(classes)",
        **_SCRATCH_CLASSIFIER,
        "augment": f"shift({distances})" if any(distances) else "none",
    }


def _format_image_to_image_model(shape: Shape, target_shape: Shape) -> str:
    """Return convolutions that keep the size, then one whose stride and kernel give the size of `target_shape`."""
    sides = list(zip(shape[1:], target_shape[1:], strict=True))
    strides = tuple(side // target for side, target in sides)
    kernel_size = tuple(side - (target - 1) * (side // target) for side, target in sides)
    if min(strides) < 1 or max(kernel_size) > MAX_KERNEL_SIZE:
        raise InputError(
            f"There is no automatic model from {shape} to targets of {target_shape}. Give layers to --model."
        )
    return "conv(32,3,pad=same) relu " * 3 + f"conv({target_shape.channels},{kernel_size},stride={strides})"


MIN_PRETRAINED_SIDE = 64
SMALL_SAMPLE_COUNT = 500
"""With fewer samples, training more than the head gains nothing reliably."""
_LARGE_SAMPLE_COUNT = 10_000
_RECIPE_OPTIONS = {"freeze", "optimizer", "lr", "schedule", "weight_decay", "augment"}
"""If all of these are given, nothing is added to the user's recipe."""

FINETUNE_DEFAULTS: Preset = {
    "normalize": "pretrained",
    "freeze": "backbone under 500 samples, all but the last stage up to 10,000, then 0.5",
    "probe": "fallback, or init where only the probe is fitted or the whole recipe is given",
    "calibrate": "yes unless the whole recipe is given",
    "epochs": "1 under 500 samples, 2 up to 10,000, then 5",
    "batch_size": 32,
    "lr": "0 (only the probe) under 500 samples, 0.0007 up to 10,000, then 0.0005",
    "weight_decay": 0.01,
    "label_smoothing": "0.1 from 500 to 10,000 samples",
    "augment": "crop(0.7) flip over 10,000 samples",
}
"""What `select_finetune_preset` sets, for --help."""


class Backbone(NamedTuple):
    """A Hugging Face id, and the side of the square input that it is given."""

    repo_id: str
    resolution: int


def select_backbone(sample_count: int, shorter_side: int) -> Backbone | None:
    """Return the start of `--model auto` for `sample_count` images with the median `shorter_side`, or None."""
    if shorter_side < MIN_PRETRAINED_SIDE:
        return None
    # Enlarging an image more than twice costs time and shows the model nothing new.
    max_resolution = 32 * math.ceil(2 * shorter_side / 32)
    if sample_count > _LARGE_SAMPLE_COUNT:
        return Backbone("timm/mobilenetv3_large_100.ra_in1k", min(224, max_resolution))
    resolution = 288 if sample_count < SMALL_SAMPLE_COUNT else 224 if sample_count <= 2300 else 160
    return Backbone("timm/convnext_tiny.fb_in22k", min(resolution, max_resolution))


def select_finetune_preset(
    values: Mapping[str, Any], sample_count: int, last_stage_fraction: float | None, loss: str, *, allows_probe: bool
) -> Preset:
    """Return the defaults for training from a trained model on `sample_count` samples, given the explicit `values`.

    `last_stage_fraction` is the --freeze that trains only the last stage. It is None for a model that was never
    pretrained, whose early layers are not general enough to freeze. `allows_probe` is whether a probe can set the head.
    """
    preset: Preset = {"normalize": "pretrained", "loss": loss, "batch_size": 32, "epochs": 2}
    if values.keys() >= _RECIPE_OPTIONS:
        return preset | {"probe": "init" if allows_probe else "none", "calibrate": False}
    is_classifier = values.get("loss", loss) == "cross-entropy"
    if last_stage_fraction is None:
        preset |= {"freeze": "none", "epochs": 10, "lr": 0.001}
    elif sample_count > _LARGE_SAMPLE_COUNT and values.get("freeze") != "backbone":
        preset |= {"freeze": 0.5, "epochs": 5, "lr": 0.0005, "augment": "crop(0.7) flip" if is_classifier else "none"}
    else:
        preset |= {"freeze": last_stage_fraction, "lr": 0.0007, "label_smoothing": 0.1 if is_classifier else 0.0}
    preset |= {"weight_decay": 0.01, "probe": "fallback" if allows_probe else "none"}

    freeze = values.get("freeze")
    is_small = last_stage_fraction is not None and sample_count < SMALL_SAMPLE_COUNT
    requests_training = values.get("epochs") or values.keys() & (_RECIPE_OPTIONS - {"freeze"})
    has_probe = values.get("probe", preset["probe"]) != "none"
    if has_probe and not requests_training and (freeze == "backbone" or (freeze is None and is_small)):
        # The one epoch changes nothing. It records the probe's metrics where those of every other run are.
        return preset | {
            "freeze": "backbone",
            "probe": "init",
            "epochs": 1,
            "lr": 0.0,
            "weight_decay": 0.0,
            "label_smoothing": 0.0,
        }
    if values.get("optimizer") == "sgd":
        preset["lr"] = 0.003
    elif last_stage_fraction is not None and (freeze == "none" or (isinstance(freeze, float) and freeze < 0.5)):
        # Early layers lose their general features at the rate that suits the last ones.
        preset["lr"] = 0.0002
    return preset


MAX_CROP_SIDE = 256
SEGMENTATION_BACKBONE = Backbone("timm/mobilenetv3_large_100.ra_in1k", MAX_CROP_SIDE)
SEGMENTATION_DEFAULTS: Preset = {
    "loss": "dice",
    "epochs": "4 to 300, more for fewer crops",
    "batch_size": "4 to 16",
    "lr": "0.002, or 0.0005 for a pretrained model without batch norm",
    "weight_decay": 0.01,
    "class_weights": "sqrt for more than two classes",
    "augment": "flip vflip for two classes that have no preferred side",
}
"""What `select_segmentation_preset` sets, for --help."""


def format_segmentation_encoder(shape: Shape) -> str:
    """Return the layers that a decoder follows under `--model scratch`: up to four stages that each halve `shape`."""
    blocks = ["conv(16,3,pad=1,bias=none) batchnorm relu"]
    for channel_count in (32, 48, 64, 96)[: max(1, (max(shape[1:]) // 8).bit_length() - 1)]:
        first, second = (f"conv({channel_count},3,stride={stride},pad=1,bias=none) batchnorm relu" for stride in (2, 1))
        blocks.append(f"{first} residual({second})")
    return " ".join(blocks)


def select_segmentation_preset(
    values: Mapping[str, Any], shape: Shape, crop_count: int, class_count: int, has_batch_norm: bool | None
) -> Preset:
    """Return the defaults for `crop_count` crops of `shape` per epoch with `class_count` classes, given `values`.

    `has_batch_norm` describes the trained model that the run starts from, and is None for random weights.
    """
    batch_size = 16 if crop_count > 10_000 else 4 if shape.height * shape.width >= 128**2 else 8
    # The work grows with the square root of the data, but a few images still get 400 steps.
    epoch_count = max(170 / math.sqrt(crop_count), 400 / math.ceil(crop_count / batch_size))
    preset: Preset = {
        "batch_size": batch_size,
        "epochs": min(300, max(4, round(epoch_count * (2 if has_batch_norm is None else 1)))),
    }
    if has_batch_norm is not None:
        preset["normalize"] = "pretrained"
        if values.keys() >= _RECIPE_OPTIONS:
            return preset | {"calibrate": False}
    preset |= {"loss": "dice", "weight_decay": 0.01, "augment": "flip vflip"}
    if class_count > 2:
        preset["class_weights"] = "sqrt"
    # Batch norm is what lets trained layers tolerate the rate that the new decoder needs.
    return preset | {"lr": 0.0005 if has_batch_norm is False and values.get("freeze") != "backbone" else 0.002}
