"""Random networks, with layers in any order and awkward shapes. A case is a function of its seed."""

import random

from partrain.engine.recipe import SCHEDULES
from partrain.errors import InputError
from partrain.models.notation import parse_model
from partrain.ops.loss import ClassificationLoss, RegressionLoss
from partrain.ops.optimizers import OPTIMIZERS
from partrain.shapes import Shape
from tests.kernels.cases import DIRECT_TOLERANCE, IDENTITY_DROPOUT, WINOGRAD_TOLERANCE, Case
from tests.reference.layers import ACTIVATIONS

MAX_FLOP_COUNT = 20e6
"""Per sample, to keep the reference fast."""


class NetworkSampler(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.is_wide = self.random() < 0.4

    def draw_channel_count(self):
        return self.choice((16, 17, 24, 31, 32, 33, 48) if self.is_wide else (1, 2, 3, 4, 5, 7, 8, 13))

    def draw_size(self, *sides):
        return self.choice(sides) if self.random() < 0.6 else f"({self.choice(sides)},{self.choice(sides)})"

    def draw_optional(self, probability, *texts):
        return self.choice(texts) if self.random() < probability else ""

    def draw_linear_arguments(self):
        return (
            self.draw_optional(0.35, ",bias=none", ",bias=position")
            + self.draw_optional(0.15, ",rate=0", ",rate=2.5", ",bias_rate=0.3")
            + self.draw_optional(0.06, ",update=normalized")
        )

    def draw_convolution(self, shape):
        is_square = self.is_wide and self.random() < 0.7
        kernel = self.choice((1, 3, 3, 5, 7)) if is_square else self.draw_size(1, 2, 3, 3, 4, 5, 7)
        stride = self.draw_optional(0.3, f",stride={self.draw_size(1, 2, 2, 3, 5)}")
        pad = self.draw_optional(0.7, ",pad=same", ",pad=fit", ",pad=1", f",pad={self.draw_size(0, 1, 2, 3, 6)}")
        dilation = self.draw_optional(0.15, f",dilation={self.draw_size(1, 2, 3)}")
        groups = self.draw_optional(0.35, ",groups=all", ",groups=all", ",groups=2")
        channel_count = shape.channels * self.choice((1, 1, 1, 2)) if groups else self.draw_channel_count()
        return f"conv({channel_count},{kernel}{stride}{pad}{dilation}{groups}{self.draw_linear_arguments()})"

    def draw_pool(self, shape):
        keyword = self.choice(("maxpool", "maxpool", "minpool", "avgpool", "avgpool"))
        size = self.choice((2, 2, self.draw_size(1, 2, 3), self.draw_size(2, 3, 5), "all"))
        arguments = (
            self.draw_optional(0.35, f",stride={self.draw_size(1, 2, 4)}")
            + self.draw_optional(0.3, ",pad=1", ",pad=same", ",pad=(0,1)")
            + self.draw_optional(0.2, ",rounding=ceil")
            + self.draw_optional(0.5 * (keyword == "avgpool"), ",count_padding=no")
        )
        return f"{keyword}({size}{arguments})"

    def draw_activation(self, shape=None):
        variants = "leaky_relu(-0.3)", "elu(0.5)", "swish(-2)", "gelu(approximate=none)"
        return self.choice((*ACTIVATIONS, *["relu"] * 5, *variants))

    def draw_block(self, shape, depth=0):
        """Its layers keep the height and the width, and the last convolution restores the channels."""

        def draw_shape_preserving():
            nested = [self.draw_block(shape, depth + 1)] if depth < 2 and self.random() < 0.3 else []
            return [*self.sample([self.draw_activation(), "batchnorm", IDENTITY_DROPOUT], self.randint(0, 2)), *nested]

        def draw_conv(channel_count):
            return f"conv({channel_count},{self.draw_size(1, 2, 3, 3)},pad=same{self.draw_linear_arguments()})"

        bottleneck = [draw_conv(self.draw_channel_count()), self.draw_activation(), draw_conv(shape.channels)]
        middle = self.choice(([], [draw_conv(shape.channels)], bottleneck))
        layers = " ".join([*draw_shape_preserving(), *middle, *draw_shape_preserving()]) or self.draw_activation()
        return self.choice(
            (
                *[f"residual({layers})"] * 3,
                f"residual({layers},shortcut=({draw_conv(shape.channels)}))",
                f"multiply({self.draw_optional(0.7, 'avgpool(all) ')}{draw_conv(shape.channels)} sigmoid)",
                *[f"concat({layers})"] * (depth == 0),
            )
        )

    def draw_layer(self, shape):
        weights = {
            self.draw_convolution: 7,
            self.draw_activation: 5,
            self.draw_pool: 3,
            self.draw_block: 3,
            lambda _: "batchnorm": 2,
            # Layer norm over one or two channels is constant, so its gradient would be only rounding error.
            lambda _: self.choice(("layernorm" if shape.channels > 2 else "scale", "scale(bias=map)")): 1.5,
            lambda _: self.choice(("upsample(2)", f"slice({self.choice((0, 1, 16))},{self.choice((2, 16, 32))})")): 1,
            lambda _: f"dense({self.draw_channel_count() * self.choice((1, 9))}{self.draw_linear_arguments()})": 1,
            lambda _: IDENTITY_DROPOUT: 1,
        }
        return self.choices(list(weights), list(weights.values()))[0](shape)

    def draw_layers(self, shape):
        layers, output_shape, length = [], shape, self.randint(1, 7)
        while len(layers) < length:
            candidate = [*layers, self.draw_layer(output_shape)]
            try:
                graph = parse_model(" ".join(candidate), shape)
            except InputError:
                continue
            if graph.flop_count < MAX_FLOP_COUNT:
                layers, output_shape = candidate, graph.output_shape
        return " ".join(layers)

    def draw_classification_loss(self, class_count):
        weights = tuple(self.choice((0.5, 1, 3)) for _ in range(class_count)) if self.random() < 0.3 else None
        return ClassificationLoss(
            self.choice(("cross-entropy", "cross-entropy", "mse")), self.choice((0, 0, 0.1)), weights
        )


def create_random_case(seed):
    rng = NetworkSampler(seed)
    sides = (1, 2, 3, 5, 8, 9, 12, 15, 16, 17, 21) if rng.random() < 0.93 else (33, 64, 67)
    shape = Shape(rng.choice((1, 3, rng.draw_channel_count())), rng.choice(sides), rng.choice(sides))
    layers, loss = rng.draw_layers(shape), RegressionLoss()
    if rng.random() < 0.6 or not parse_model(layers, shape).parameter_count:
        count = rng.choice((2, 3, 10, 17))
        layers += rng.choice((f" dense({count})", f" conv({count},1) avgpool(all)", f" dense({count}) tanh"))
        loss = rng.draw_classification_loss(count)
    graph = parse_model(layers, shape)
    batch_size = rng.choice((1, 5, 16, 17, 33, 100) if graph.flop_count < 2e6 else (5, 16, 17))
    return Case(
        layers,
        tuple(shape),
        batch_size,
        sample_count=batch_size + rng.choice((1, rng.randint(1, batch_size))),
        loss=loss,
        optimizer=rng.choice(list(OPTIMIZERS.values()))(rng.choice((0, 0.9, 0.9)), 0.99, rng.choice((0, 1))),
        schedule=rng.choice(list(SCHEDULES)),
        learning_rate=0.003 / graph.output_shape.size**0.5,
        seed=seed,
        tolerance=WINOGRAD_TOLERANCE if rng.is_wide else DIRECT_TOLERANCE,
        prefers_channel_lanes=rng.random() < 0.5,
        frozen_fraction=rng.choice((0, 0, 0, 0.5)),
        keeps_statistics=rng.random() < 0.2,
    )
