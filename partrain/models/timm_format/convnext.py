"""ConvNeXt (Liu et al., arXiv:2201.03545)."""

from typing import Literal

from msgspec.structs import replace

from partrain.ir.graph import INPUT
from partrain.models.timm_format.network import (
    ACTIVATIONS,
    ActivationName,
    Architecture,
    Count,
    Depth,
    Fraction,
    NetworkBuilder,
    create_convolution,
)
from partrain.ops.layer_norm import LayerNorm
from partrain.ops.merge import Add
from partrain.ops.pooling import AveragePool
from partrain.ops.scale import Scale

_MLP_EXPANSION = 4


class ConvNeXt(Architecture, frozen=True):
    """A stem and four stages of blocks, each a depthwise convolution and a two-layer perceptron at every position."""

    model_arg_names = (
        "depths",
        "dims",
        "conv_mlp",
        "stem_type",
        "patch_size",
        "kernel_sizes",
        "ls_init_value",
        "head_norm_first",
        "head_hidden_size",
        "norm_eps",
        "act_layer",
    )

    depths: tuple[Depth, Depth, Depth, Depth]
    dims: tuple[Count, Count, Count, Count]
    """The channels of each stage."""
    conv_mlp: bool = False
    """Whether the perceptron's weights are stored as 1x1 kernels, and not as matrices."""
    stem_type: Literal["patch", "overlap", "overlap_tiered"] = "patch"
    """One convolution of `patch_size`, or two of 3x3, of which the tiered form narrows the first."""
    patch_size: Depth = 4
    kernel_sizes: Literal[3, 5, 7, 9, 11] = 7
    ls_init_value: float | None = 1e-6
    """None for blocks without a layer scale."""
    head_norm_first: bool = False
    """Whether the last norm precedes the global pool."""
    head_hidden_size: Count | None = None
    norm_eps: Fraction = 1e-6
    act_layer: ActivationName = "gelu"

    def add_layers(self, network: NetworkBuilder, class_count: int) -> None:
        norm, stem_width = LayerNorm(epsilon=self.norm_eps), self.dims[0]
        if self.stem_type == "patch":
            patches = create_convolution(stem_width, self.patch_size, self.patch_size, pad=0, has_bias=True)
            x = network.add("stem.1", norm, network.add("stem.0", patches, INPUT))
        else:
            first_width = stem_width if self.stem_type == "overlap" else max(8, (stem_width // 2 + 4) // 8 * 8)
            x = network.add("stem.0", create_convolution(first_width, 3, 2, has_bias=True), INPUT)
            x = network.add("stem.1", create_convolution(stem_width, 3, 2, has_bias=True), x)
            x = network.add("stem.2", norm, x)

        for stage_index, (block_count, width) in enumerate(zip(self.depths, self.dims, strict=True)):
            path = f"stages.{stage_index}"
            if stage_index > 0:
                x = network.add(f"{path}.downsample.0", norm, x)
                x = network.add(f"{path}.downsample.1", create_convolution(width, 2, 2, pad=0, has_bias=True), x)
            for block_index in range(block_count):
                x = self._add_block(network, f"{path}.blocks.{block_index}", x, width)

        if self.head_norm_first:
            x = network.add("head.global_pool", AveragePool("all"), network.add("norm_pre", norm, x))
        else:
            x = network.add("head.norm", norm, network.add("head.global_pool", AveragePool("all"), x))
        if self.head_hidden_size:
            hidden = create_convolution(self.head_hidden_size, has_bias=True)
            x = network.add("head.pre_logits.fc", hidden, x, stored_rank=2)
            x = network.add("head.pre_logits.act", ACTIVATIONS["gelu"], x)
        network.add_classifier("head.fc", x, class_count)

    def _add_block(self, network: NetworkBuilder, path: str, shortcut: str, width: int) -> str:
        rank = 4 if self.conv_mlp else 2
        depthwise = create_convolution(width, self.kernel_sizes, groups=width, has_bias=True)
        x = network.add(f"{path}.conv_dw", depthwise, shortcut)
        x = network.add(f"{path}.norm", LayerNorm(epsilon=self.norm_eps), x)
        x = network.add(
            f"{path}.mlp.fc1", create_convolution(width * _MLP_EXPANSION, has_bias=True), x, stored_rank=rank
        )
        x = network.add(f"{path}.mlp.act", ACTIVATIONS[self.act_layer], x)
        x = network.add(f"{path}.mlp.fc2", create_convolution(width, has_bias=True), x, stored_rank=rank)
        if self.ls_init_value is not None:
            x = network.add(f"{path}.gamma", Scale(bias="none"), x, is_tensor=True)
        return network.add(f"{path}.add", Add(), x, shortcut)


_SIZES = {
    "atto": ConvNeXt((2, 2, 6, 2), (40, 80, 160, 320), conv_mlp=True),
    "femto": ConvNeXt((2, 2, 6, 2), (48, 96, 192, 384), conv_mlp=True),
    "pico": ConvNeXt((2, 2, 6, 2), (64, 128, 256, 512), conv_mlp=True),
    "nano": ConvNeXt((2, 2, 8, 2), (80, 160, 320, 640), conv_mlp=True),
    "tiny": ConvNeXt((3, 3, 9, 3), (96, 192, 384, 768)),
    "small": ConvNeXt((3, 3, 27, 3), (96, 192, 384, 768)),
    "base": ConvNeXt((3, 3, 27, 3), (128, 256, 512, 1024)),
    "large": ConvNeXt((3, 3, 27, 3), (192, 384, 768, 1536)),
    "xlarge": ConvNeXt((3, 3, 27, 3), (256, 512, 1024, 2048)),
    "xxlarge": ConvNeXt((3, 4, 30, 3), (384, 768, 1536, 3072), norm_eps=1e-5),
}

ARCHITECTURES: dict[str, Architecture] = {
    **{f"convnext_{size}": architecture for size, architecture in _SIZES.items()},
    **{f"convnext_{size}_ols": replace(_SIZES[size], stem_type="overlap_tiered") for size in ("atto", "femto", "pico")},
    "convnext_nano_ols": replace(_SIZES["nano"], stem_type="overlap"),
    "convnext_tiny_hnf": replace(_SIZES["tiny"], head_norm_first=True, conv_mlp=True),
    "convnext_large_mlp": replace(_SIZES["large"], head_hidden_size=1536),
}
