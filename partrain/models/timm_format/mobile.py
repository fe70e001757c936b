"""The builder of the networks of inverted residual blocks: MobileNetV2 to V4, EfficientNet and EfficientNetV2."""

import math
from typing import Literal

import msgspec

from partrain.ir.graph import INPUT
from partrain.models.timm_format.network import (
    ACTIVATIONS,
    ActivationName,
    Architecture,
    Count,
    Fraction,
    NetworkBuilder,
    create_convolution,
)
from partrain.ops.activations import HardSigmoid, Relu, Sigmoid
from partrain.ops.batch_norm import BatchNorm
from partrain.ops.merge import Add, Multiply
from partrain.ops.pooling import AveragePool


def round_channels(count: float, min_fraction: float = 0.9) -> int:
    """Return the multiple of 8 nearest to `count`, or the next one if that is below `min_fraction` of `count`."""
    rounded = max(8, int(count + 4) // 8 * 8)
    return rounded + 8 if rounded < min_fraction * count else rounded


class Blocks(msgspec.Struct, frozen=True):
    """A row of a paper's architecture table: `count` equal blocks, of which the first has `stride`."""

    kind: Literal["plain", "plain_residual", "separable", "inverted", "fused", "universal"]
    channel_count: int
    kernel_size: int
    """Of the spatial convolution. In a universal block, 0 omits it."""
    stride: int = 1
    expansion: float = 1
    count: int = 1
    has_squeeze_excite: bool = False
    activation: ActivationName | None = None
    """None for the network's."""
    start_kernel_size: int = 0
    """Of the depthwise convolution before a universal block's expansion. 0 omits it."""


class MobileNetwork(Architecture, frozen=True):
    """A stem convolution, stages of blocks, and a 1x1 convolution before the classifier."""

    model_arg_names = ("act_layer", "pad_type", "bn_eps", "bn_momentum")

    stages: tuple[tuple[Blocks, ...], ...]
    stem_size: Count
    num_features: Count
    """The channels of the last convolution, which `width_factor` does not scale."""
    act_layer: ActivationName
    head: Literal["convolve_first", "pool_first", "pool_first_normalized"] = "convolve_first"
    """The order of the last convolution and the global pool, and whether a batch norm follows both."""
    has_hard_gates: bool = False
    """Whether squeeze-and-excitation is MobileNetV3's, and not EfficientNet's."""
    width_factor: float = 1
    depth_factor: float = 1
    has_fixed_ends: bool = False
    """Whether `depth_factor` leaves the first and the last stage unchanged."""
    min_width_fraction: float = 0.9
    pad_type: Literal["", "same"] = ""
    """`same` is TensorFlow's padding, which depends on the input size."""
    bn_eps: Fraction = 1e-5
    bn_momentum: Fraction = 0.1

    def add_layers(self, network: NetworkBuilder, class_count: int) -> None:
        x = self._add_unit(network, "conv_stem", "bn1", INPUT, self.stem_size, self.act_layer, 3, 2)
        for stage_index, rows in enumerate(self.stages):
            is_fixed = self.has_fixed_ends and stage_index in (0, len(self.stages) - 1)
            depth_factor = 1 if is_fixed else self.depth_factor
            blocks = [(row, index) for row in rows for index in range(math.ceil(row.count * depth_factor))]
            for block_index, (row, index_in_row) in enumerate(blocks):
                stride = row.stride if index_in_row == 0 else 1
                x = self._add_block(network, f"blocks.{stage_index}.{block_index}", x, row, stride)

        if self.head == "convolve_first":
            x = self._add_unit(network, "conv_head", "bn2", x, self.num_features, self.act_layer)
        x = network.add("global_pool", AveragePool("all"), x)
        if self.head == "pool_first":
            x = network.add("conv_head", create_convolution(self.num_features, has_bias=True), x)
            x = network.add("act2", ACTIVATIONS[self.act_layer], x)
        elif self.head == "pool_first_normalized":
            x = self._add_unit(network, "conv_head", "norm_head", x, self.num_features, self.act_layer)
        network.add_classifier("classifier", x, class_count)

    def _add_block(self, network: NetworkBuilder, path: str, shortcut: str, row: Blocks, stride: int) -> str:
        input_width = network.get_channel_count(shortcut)
        inner_width = round_channels(input_width * row.expansion)
        width = round_channels(row.channel_count * self.width_factor, self.min_width_fraction)
        activation, size, start_size = row.activation or self.act_layer, row.kernel_size, row.start_kernel_size

        # Each unit is the convolution's name, the norm's name, the channels, the activation, the kernel size and the
        # stride. None for the channels makes the convolution depthwise.
        units: list[tuple[str, str, int | None, ActivationName | None, int, int]]
        match row.kind:
            case "plain" | "plain_residual":
                units = [("conv", "bn1", width, activation, size, stride)]
            case "separable":
                units = [("conv_dw", "bn1", None, activation, size, stride), ("conv_pw", "bn2", width, None, 1, 1)]
            case "fused":
                units = [
                    ("conv_exp", "bn1", inner_width, activation, size, stride),
                    ("conv_pwl", "bn2", width, None, 1, 1),
                ]
            case "inverted":
                units = [
                    ("conv_pw", "bn1", inner_width, activation, 1, 1),
                    ("conv_dw", "bn2", None, activation, size, stride),
                    ("conv_pwl", "bn3", width, None, 1, 1),
                ]
            case "universal":
                units = [
                    ("dw_start.conv", "dw_start.bn", None, None, start_size, 1 if size else stride),
                    ("pw_exp.conv", "pw_exp.bn", inner_width, activation, 1, 1),
                    ("dw_mid.conv", "dw_mid.bn", None, activation, size, stride),
                    ("pw_proj.conv", "pw_proj.bn", width, None, 1, 1),
                ]
        x = shortcut
        for convolution_name, norm_name, unit_width, unit_activation, kernel_size, unit_stride in units:
            if kernel_size:
                names = f"{path}.{convolution_name}", f"{path}.{norm_name}"
                x = self._add_unit(network, *names, x, unit_width, unit_activation, kernel_size, unit_stride)
            if row.has_squeeze_excite and unit_width is None:
                x = self._add_squeeze_excite(network, f"{path}.se", x, input_width)
        has_shortcut = row.kind != "plain" and stride == 1 and width == input_width
        return network.add(f"{path}.add", Add(), x, shortcut) if has_shortcut else x

    def _add_unit(
        self,
        network: NetworkBuilder,
        convolution_name: str,
        norm_name: str,
        x: str,
        channel_count: int | None,
        activation: ActivationName | None,
        kernel_size: int = 1,
        stride: int = 1,
    ) -> str:
        """Append a convolution, which is depthwise without a `channel_count`, a batch norm and `activation`."""
        input_width = network.get_channel_count(x)
        convolution = create_convolution(
            channel_count or input_width,
            kernel_size,
            stride,
            groups=1 if channel_count else input_width,
            pad=self.pad_type or None,
        )
        x = network.add(convolution_name, convolution, x)
        x = network.add(norm_name, BatchNorm(epsilon=self.bn_eps, momentum=self.bn_momentum), x)
        return network.add(f"{norm_name}.act", ACTIVATIONS[activation], x) if activation else x

    def _add_squeeze_excite(self, network: NetworkBuilder, path: str, x: str, block_input_width: int) -> str:
        """Append the multiplication of each channel by a gate computed from all channels' means (arXiv:1709.01507)."""
        width = network.get_channel_count(x)
        reduced_width = round_channels(width / 4) if self.has_hard_gates else round(block_input_width / 4)
        gate = network.add(f"{path}.pool", AveragePool("all"), x)
        gate = network.add(f"{path}.conv_reduce", create_convolution(reduced_width, has_bias=True), gate)
        gate = network.add(f"{path}.act1", Relu() if self.has_hard_gates else ACTIVATIONS[self.act_layer], gate)
        gate = network.add(f"{path}.conv_expand", create_convolution(width, has_bias=True), gate)
        gate = network.add(f"{path}.gate", HardSigmoid() if self.has_hard_gates else Sigmoid(), gate)
        return network.add(f"{path}.multiply", Multiply(), x, gate)


def use_tensorflow_conventions(network: MobileNetwork) -> MobileNetwork:
    """Return `network` with TensorFlow's padding and batch norm epsilon, as timm's `tf_` architectures have."""
    return msgspec.structs.replace(network, pad_type="same", bn_eps=1e-3)


def edit_blocks(network: MobileNetwork, **changes: object) -> MobileNetwork:
    """Return `network` with `changes` to all its inverted and separable blocks."""
    stages = tuple(
        tuple(msgspec.structs.replace(row, **changes) if row.kind != "plain" else row for row in rows)
        for rows in network.stages
    )
    return msgspec.structs.replace(network, stages=stages)
