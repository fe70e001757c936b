"""ResNet (He et al., arXiv:1512.03385), with ResNeXt's groups (1611.05431) and the C and D variants (1812.01187)."""

from typing import Literal

from msgspec.structs import replace

from partrain.ir.graph import INPUT
from partrain.models.timm_format.network import (
    ACTIVATIONS,
    ActivationName,
    Architecture,
    Count,
    Depth,
    NetworkBuilder,
    create_convolution,
)
from partrain.ops.batch_norm import BatchNorm
from partrain.ops.merge import Add
from partrain.ops.pooling import AveragePool, MaxPool

_BOTTLENECK_EXPANSION = 4


class ResNet(Architecture, frozen=True):
    """A stem and four stages of residual blocks."""

    model_arg_names = (
        "layers",
        "channels",
        "cardinality",
        "base_width",
        "stem_type",
        "stem_width",
        "avg_down",
        "act_layer",
    )

    layers: tuple[Depth, Depth, Depth, Depth]
    """The number of blocks in each stage."""
    has_bottleneck: bool = True
    channels: tuple[Count, Count, Count, Count] = (64, 128, 256, 512)
    cardinality: Count = 1
    """The number of groups in a bottleneck's 3x3 convolution."""
    base_width: Count = 64
    """The channels of one group in a stage of 64 `channels`."""
    stem_type: Literal["", "deep", "deep_tiered"] = ""
    """One 7x7 convolution, or three 3x3 convolutions, of which the tiered form narrows the first."""
    stem_width: Count = 64
    avg_down: bool = False
    """Whether a shortcut downsamples with an average pool, and not with its convolution's stride."""
    act_layer: ActivationName = "relu"

    def add_layers(self, network: NetworkBuilder, class_count: int) -> None:
        activation = ACTIVATIONS[self.act_layer]
        if self.stem_type:
            first_width = self.stem_width if self.stem_type == "deep" else 3 * (self.stem_width // 4)
            x = network.add("conv1.0", create_convolution(first_width, 3, 2), INPUT)
            x = network.add("conv1.2", activation, network.add("conv1.1", BatchNorm(), x))
            x = network.add("conv1.3", create_convolution(self.stem_width, 3), x)
            x = network.add("conv1.5", activation, network.add("conv1.4", BatchNorm(), x))
            x = network.add("conv1.6", create_convolution(2 * self.stem_width, 3), x)
        else:
            x = network.add("conv1", create_convolution(64, 7, 2), INPUT)
        x = network.add("act1", activation, network.add("bn1", BatchNorm(), x))
        x = network.add("maxpool", MaxPool((3, 3), stride=(2, 2), pad=(1, 1)), x)
        for stage_index, (block_count, width) in enumerate(zip(self.layers, self.channels, strict=True)):
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                x = self._add_block(network, f"layer{stage_index + 1}.{block_index}", x, width, stride)
        network.add_classifier("fc", network.add("global_pool", AveragePool("all"), x), class_count)

    def _add_block(self, network: NetworkBuilder, path: str, shortcut: str, width: int, stride: int) -> str:
        if self.has_bottleneck:
            inner_width = max(1, width * self.base_width // 64) * self.cardinality
            convolutions = [
                create_convolution(inner_width),
                create_convolution(inner_width, 3, stride, groups=self.cardinality),
                create_convolution(width * _BOTTLENECK_EXPANSION),
            ]
        else:
            convolutions = [create_convolution(width, 3, stride), create_convolution(width, 3)]
        x, activation = shortcut, ACTIVATIONS[self.act_layer]
        for number, convolution in enumerate(convolutions, 1):
            x = network.add(f"{path}.bn{number}", BatchNorm(), network.add(f"{path}.conv{number}", convolution, x))
            if number < len(convolutions):
                x = network.add(f"{path}.act{number}", activation, x)

        channel_count = network.get_channel_count(x)
        if stride > 1 or network.get_channel_count(shortcut) != channel_count:
            if self.avg_down and stride > 1:
                pool = AveragePool((2, 2), rounding="ceil", count_padding="no")
                shortcut = network.add(f"{path}.downsample.0", pool, shortcut)
            index, projection = int(self.avg_down), create_convolution(channel_count, 1, 1 if self.avg_down else stride)
            shortcut = network.add(f"{path}.downsample.{index}", projection, shortcut)
            shortcut = network.add(f"{path}.downsample.{index + 1}", BatchNorm(), shortcut)
        return network.add(f"{path}.act{len(convolutions)}", activation, network.add(f"{path}.add", Add(), x, shortcut))


_PLAIN = {
    10: ResNet((1, 1, 1, 1), has_bottleneck=False),
    14: ResNet((1, 1, 1, 1)),
    18: ResNet((2, 2, 2, 2), has_bottleneck=False),
    26: ResNet((2, 2, 2, 2)),
    34: ResNet((3, 4, 6, 3), has_bottleneck=False),
    50: ResNet((3, 4, 6, 3)),
    101: ResNet((3, 4, 23, 3)),
    152: ResNet((3, 8, 36, 3)),
    200: ResNet((3, 24, 36, 3)),
}
_D_VARIANT = {"stem_type": "deep", "stem_width": 32, "avg_down": True}

ARCHITECTURES: dict[str, Architecture] = {
    **{f"resnet{n}": _PLAIN[n] for n in (18, 26, 34, 50, 101, 152, 200)},
    **{f"resnet{n}c": replace(_PLAIN[n], stem_type="deep", stem_width=32) for n in (50, 101, 152)},
    **{f"resnet{n}d": replace(_PLAIN[n], **_D_VARIANT) for n in (18, 26, 34, 50, 101, 152, 200)},
    **{f"resnet{n}s": replace(_PLAIN[n], stem_type="deep") for n in (50, 101, 152)},
    **{f"resnet{n}t": replace(_PLAIN[n], **_D_VARIANT | {"stem_type": "deep_tiered"}) for n in (10, 14, 26, 50)},
    **{f"wide_resnet{n}_2": replace(_PLAIN[n], base_width=128) for n in (50, 101)},
    "resnext50_32x4d": replace(_PLAIN[50], cardinality=32, base_width=4),
    "resnext50d_32x4d": replace(_PLAIN[50], cardinality=32, base_width=4, **_D_VARIANT),
    **{
        f"resnext101_{cardinality}x{width}d": replace(_PLAIN[101], cardinality=cardinality, base_width=width)
        for cardinality, width in ((32, 4), (32, 8), (32, 16), (32, 32), (64, 4))
    },
}
