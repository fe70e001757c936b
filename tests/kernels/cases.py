"""A case is a network with a loss, a recipe and seeded samples. A new op needs one row in CASES."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from partrain.engine.recipe import Recipe
from partrain.models.freezing import freeze_layers
from partrain.models.notation import parse_model
from partrain.models.weights import create_initial_weights
from partrain.ops.augmentation import parse_augmentations
from partrain.ops.loss import ClassificationLoss, Loss, MultiLabelLoss, RegressionLoss
from partrain.ops.optimizers import Adam, NAdam, Optimizer, Sgd
from partrain.passes.algorithms import prefer_channel_lanes
from partrain.shapes import Shape

DIRECT_TOLERANCE, WINOGRAD_TOLERANCE = 1e-5, 5e-5
"""Tolerances, as fractions of a tensor's norm."""

REGRESSION = RegressionLoss()


@dataclass(frozen=True)
class Case:
    layers: str
    shape: tuple[int, int, int]
    batch_size: int = 17
    sample_count: int = 39
    loss: Loss = field(default_factory=ClassificationLoss)
    optimizer: Optimizer = field(default_factory=Sgd)
    schedule: str = "constant"
    learning_rate: float = 0.01
    epoch_count: int = 2
    augment: str = ""
    seed: int = 0
    tolerance: float = DIRECT_TOLERANCE
    prefers_channel_lanes: bool = False
    frozen_fraction: float = 0
    keeps_statistics: bool = False

    @cached_property
    def graph(self):
        graph = parse_model(self.layers, Shape(*self.shape))
        graph = freeze_layers(graph, self.frozen_fraction, keeps_statistics=self.keeps_statistics)
        return prefer_channel_lanes(graph) if self.prefers_channel_lanes else graph

    @cached_property
    def recipe(self):
        augment = parse_augmentations(self.augment)
        return Recipe(
            self.optimizer, self.learning_rate, self.schedule, self.batch_size, self.epoch_count, self.seed, augment
        )

    @cached_property
    def indices(self):
        """The samples that train: all but three, out of order."""
        return np.random.default_rng([0, self.seed]).permutation(self.sample_count + 3)[3:]

    @cached_property
    def images(self):
        return np.random.default_rng([1, self.seed]).integers(
            256, size=(self.sample_count + 3, *self.shape), dtype=np.uint8
        )

    @cached_property
    def targets(self):
        rng, output = np.random.default_rng([2, self.seed]), self.graph.output_shape
        if isinstance(self.loss, MultiLabelLoss):
            return rng.integers(2, size=(len(self.images), *output), dtype=np.uint8)
        if self.loss.reads_target_values:
            return rng.standard_normal((len(self.images), *output), np.float32)
        return rng.integers(output.size, size=len(self.images), dtype=np.int32)

    @cached_property
    def normalization(self):
        """A mean and a deviation that differ between channels."""
        rng, channel_count = np.random.default_rng([3, self.seed]), self.shape[0]
        return np.float32(rng.uniform(110, 140, channel_count)), np.float32(rng.uniform(60, 90, channel_count))

    @cached_property
    def weights(self):
        """Biases and batch norm are moved off 0 and 1, where a mistake in them would not show."""
        rng, weights = np.random.default_rng([4, self.seed]), create_initial_weights(self.graph, self.seed)
        for name, values in weights.items():
            if not name.endswith("kernel"):
                values += rng.uniform(-0.4, 0.4, values.shape)
            if name.endswith("scale"):
                values[1::3] *= -1  # A negative scale turns a following maximum into a minimum.
        return weights


# The reference cannot know the engine's masks, so this dropout runs its kernel and drops nothing.
IDENTITY_DROPOUT = "dropout(1e-12)"

CASES = {
    "classic": Case(
        "conv(3,5,rate=8,bias_rate=1.4) sigmoid avgpool(2) conv(4,3,rate=2,bias_rate=0.3) sigmoid avgpool(2) "
        "dense(10,rate=0.5,bias_rate=0) sigmoid",
        (1, 16, 16), batch_size=5, sample_count=13, loss=ClassificationLoss("mse"), optimizer=Sgd(0),
        schedule="one-cycle", learning_rate=1,
    ),
    "lenet": Case(
        f"conv(6,5,pad=2) relu maxpool(2) conv(7,3) maxpool(2) relu {IDENTITY_DROPOUT} dense(33) relu dense(10)",
        (1, 14, 15), batch_size=100, sample_count=217, optimizer=Adam(weight_decay=0.5), schedule="cosine",
    ),
    "activations": Case(
        "conv(5,1,init=uniform(-3,3)) hard_sigmoid conv(5,1) elu(0.7) conv(5,1) gelu conv(5,1) swish(1.5) "
        "conv(5,1) softplus softsign conv(5,1) leaky_relu(0.2) hard_tanh tanh",
        (3, 2, 3), batch_size=16, loss=REGRESSION, optimizer=NAdam(0.8, 0.9, 0.3),
    ),
    "strides and padding": Case(
        "conv(3,(2,5),stride=(1,2),pad=same,bias=position) tanh conv(5,(4,1),stride=3,pad=fit,bias=none) "
        "conv(2,2,stride=(3,1),pad=(3,1)) tanh dense(4,bias=position)",
        (2, 11, 12), loss=ClassificationLoss(label_smoothing=0.1), optimizer=Sgd(0.5, weight_decay=2),
    ),
    "pools": Case(
        "conv(5,2) gelu maxpool(3,stride=(2,1)) leaky_relu(-0.5) minpool((1,2),stride=(1,3)) "
        "avgpool((2,3),stride=1) conv(3,1) maxpool(all)",
        (2, 12, 17), loss=ClassificationLoss(label_smoothing=0.2, class_weights=(0.5, 3, 1)), optimizer=Adam(0.7, 0.9),
    ),
    "overlapping pools in a row": Case(
        "conv(2,1) maxpool(3,stride=1) maxpool(3,stride=1) avgpool(3,stride=1) maxpool(5,stride=1) avgpool(all)",
        (1, 20, 19), epoch_count=1,
    ),
    "batch norm with a last batch of one": Case(
        "batchnorm conv(5,3,pad=1,bias=none) batchnorm relu maxpool(2) dense(7,bias=none) batchnorm tanh dense(3)",
        (2, 6, 7), sample_count=35, loss=ClassificationLoss("mse", label_smoothing=0.1, class_weights=(2, 0.5, 1)),
        optimizer=Sgd(weight_decay=1),
    ),
    "residuals": Case(
        "conv(3,3) residual(conv(5,3,pad=same) batchnorm relu residual(swish(1) conv(5,1)) conv(3,1)) relu "
        "residual(tanh) conv(4,1) avgpool(all)",
        (1, 7, 6), batch_size=33, sample_count=70, schedule="one-cycle",
    ),
    "normalized update": Case(
        "conv(3,3,stride=2,pad=fit,bias=position,update=normalized,init=xavier_normal) tanh "
        "dense(2,update=normalized,rate=3)",
        (2, 7, 8), batch_size=1, sample_count=3, loss=REGRESSION, optimizer=Sgd(weight_decay=1),
    ),
    "a single value": Case(
        "conv(1,1,update=normalized) minpool(all)", (1, 1, 1), loss=REGRESSION,
    ),
    "wide 3x3": Case(
        "conv(16,3,pad=1,bias=none) batchnorm relu conv(33,3,pad=1,bias=none) batchnorm relu maxpool(2) "
        "conv(32,3) relu maxpool(2) dense(5)",
        (3, 14, 17), sample_count=37, tolerance=WINOGRAD_TOLERANCE,
    ),
    "wide 5x5 and 7x7": Case(
        "conv(17,1) tanh conv(24,5,pad=1) tanh conv(19,7,pad=same,bias=position) avgpool(2)",
        (2, 13, 15), sample_count=20, loss=REGRESSION, learning_rate=1e-4, tolerance=WINOGRAD_TOLERANCE,
    ),
    "wide strides": Case(
        "conv(32,1) tanh conv(48,(5,3),stride=2,pad=(3,1)) tanh conv(33,(4,7),stride=(2,1),pad=same) maxpool(2)",
        (1, 36, 29), sample_count=18, epoch_count=1, loss=REGRESSION, learning_rate=1e-4, tolerance=WINOGRAD_TOLERANCE,
    ),
    "large dense": Case(
        f"dense(301) relu {IDENTITY_DROPOUT} dense(400) tanh dense(7)",
        (3, 13, 11), batch_size=100, sample_count=133, optimizer=Adam(weight_decay=0.1), learning_rate=1e-3,
    ),
    "dense layers beyond the cache, back to back": Case(
        "dense(530,bias=none) dense(520) relu dense(3)", (1, 23, 23), batch_size=120, sample_count=140,
        epoch_count=1, learning_rate=1e-3,
    ),
    "half a group": Case(
        "conv(7,(3,4),stride=2,pad=1) relu conv(17,3,stride=2,pad=same) conv(18,3,pad=1) batchnorm relu dense(3)",
        (2, 30, 37), batch_size=8, sample_count=11, tolerance=WINOGRAD_TOLERANCE,
    ),
    "large images": Case(
        "conv(16,3,pad=1) relu conv(16,3,pad=1,bias=none) batchnorm tanh maxpool(2) conv(3,5,stride=2) avgpool(all)",
        (1, 66, 71), sample_count=18, epoch_count=1, tolerance=WINOGRAD_TOLERANCE,
    ),
    "a Winograd tile of one row": Case(
        "conv(48,1) conv(48,(3,5),pad=(0,2))", (2, 3, 12), sample_count=18, epoch_count=1, loss=REGRESSION,
        tolerance=WINOGRAD_TOLERANCE,
    ),
    "inverted residual": Case(
        "conv(8,3,stride=2,pad=1,bias=none) batchnorm(epsilon=0.001,momentum=0.3) hard_swish residual("
        "conv(40,1,bias=none) batchnorm relu6 conv(40,5,pad=2,groups=all,bias=none) batchnorm hard_swish "
        "multiply(avgpool(all) conv(10,1) relu conv(40,1) hard_sigmoid) conv(8,1,bias=none) batchnorm) "
        "conv(8,3,stride=2,pad=same,groups=all) avgpool(all) dense(3)",
        (3, 15, 18), batch_size=5, sample_count=8, optimizer=Adam(weight_decay=0.1),
    ),
    "convnext block": Case(
        "conv(20,2,stride=2) layernorm(epsilon=1e-6) residual(conv(20,7,pad=3,groups=all) layernorm conv(80,1) "
        "gelu(approximate=none) conv(20,1) scale) avgpool(all) layernorm scale(bias=map) dense(4)",
        (3, 10, 24), batch_size=7, sample_count=9,
    ),
    "padded pools and a shortcut": Case(
        "conv(5,3) maxpool(3,stride=2,pad=1) residual(conv(6,3,stride=2,pad=1),"
        "shortcut=(avgpool(2,rounding=ceil,count_padding=no) conv(6,1))) avgpool(3,stride=2,pad=1,rounding=ceil) "
        "minpool(2,stride=1,pad=same) avgpool(2,stride=1,pad=same)",
        (2, 19, 16), batch_size=6, sample_count=8, loss=REGRESSION,
    ),
    "groups and dilation": Case(
        "conv(6,3,dilation=2,pad=same) tanh conv(9,(3,2),groups=3,stride=2,dilation=(2,3),pad=2) tanh "
        "conv(18,3,groups=all,pad=1) conv(18,3,groups=all,dilation=2,pad=2) dense(3)",
        (2, 11, 12), sample_count=20,
    ),
    "concat, slice and upsample": Case(
        "conv(32,1) concat(slice(16,32) conv(16,3,dilation=2,pad=2) relu) maxpool(2) upsample(2) "
        "multiply(tanh) conv(2,1)",
        (2, 6, 8), batch_size=4, sample_count=6, loss=REGRESSION, learning_rate=1e-3,
    ),
    "bilinear interpolation": Case(
        "conv(18,1) upsample(2,mode=bilinear) tanh resize((5,19)) conv(2,1) upsample(3,mode=bilinear) resize((16,7))",
        (2, 3, 4), batch_size=4, sample_count=6, loss=REGRESSION, learning_rate=1e-3,
    ),
    "several labels": Case(
        "conv(3,3) tanh dense(19,init=uniform(-3,3))", (1, 4, 5), loss=MultiLabelLoss(label_smoothing=0.1),
    ),
    "frozen layers": Case(
        "conv(4,3) batchnorm relu residual(conv(4,1) batchnorm conv(4,1)) batchnorm dense(3)",
        (2, 6, 6), frozen_fraction=0.45, optimizer=Adam(),
    ),
    "frozen statistics": Case(
        "conv(4,3) batchnorm relu conv(5,1) batchnorm dense(3)", (2, 6, 6), keeps_statistics=True,
    ),
    "wide pointwise": Case(
        "conv(540,1) relu conv(210,1) tanh conv(530,1,stride=2) avgpool(all) dense(3)",
        (5, 6, 5), batch_size=7, sample_count=10, epoch_count=1,
    ),
}  # fmt: skip
