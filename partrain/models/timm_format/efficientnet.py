"""The tables of EfficientNet (Tan and Le, arXiv:1905.11946), its lite form, and EfficientNetV2 (2104.00298)."""

from msgspec.structs import replace

from partrain.models.timm_format.mobile import (
    Blocks,
    MobileNetwork,
    edit_blocks,
    round_channels,
    use_tensorflow_conventions,
)
from partrain.models.timm_format.network import Architecture

# The arguments of Blocks: kind, channels, kernel size, stride, expansion, count.
_B0 = MobileNetwork(
    (
        (Blocks("separable", 16, 3, has_squeeze_excite=True),),
        (Blocks("inverted", 24, 3, 2, 6, 2, has_squeeze_excite=True),),
        (Blocks("inverted", 40, 5, 2, 6, 2, has_squeeze_excite=True),),
        (Blocks("inverted", 80, 3, 2, 6, 3, has_squeeze_excite=True),),
        (Blocks("inverted", 112, 5, 1, 6, 3, has_squeeze_excite=True),),
        (Blocks("inverted", 192, 5, 2, 6, 4, has_squeeze_excite=True),),
        (Blocks("inverted", 320, 3, 1, 6, has_squeeze_excite=True),),
    ),
    stem_size=32,
    num_features=1280,
    act_layer="silu",
)
_LITE0 = replace(edit_blocks(_B0, has_squeeze_excite=False), act_layer="relu6", has_fixed_ends=True)

_FACTORS = [(1, 1), (1, 1.1), (1.1, 1.2), (1.2, 1.4), (1.4, 1.8), (1.6, 2.2), (1.8, 2.6), (2, 3.1), (2.2, 3.6)]
"""The width factor and the depth factor of B0 to B8."""


def _scale_network(network: MobileNetwork, width_factor: float, depth_factor: float) -> MobileNetwork:
    stem_size, feature_count = (
        round_channels(count * width_factor, network.min_width_fraction)
        for count in (network.stem_size, network.num_features)
    )
    return replace(
        network, width_factor=width_factor, depth_factor=depth_factor, stem_size=stem_size, num_features=feature_count
    )


def _create_v2(stem_size: int, channel_counts: list[int], block_counts: list[int]) -> MobileNetwork:
    """Return an EfficientNetV2 of six or seven stages, which differ between sizes only in these arguments."""
    rows = [
        Blocks("plain_residual", 0, 3),
        Blocks("fused", 0, 3, 2, 4),
        Blocks("fused", 0, 3, 2, 4),
        Blocks("inverted", 0, 3, 2, 4, has_squeeze_excite=True),
        Blocks("inverted", 0, 3, 1, 6, has_squeeze_excite=True),
        Blocks("inverted", 0, 3, 2, 6, has_squeeze_excite=True),
        Blocks("inverted", 0, 3, 1, 6, has_squeeze_excite=True),
    ]
    stages = tuple(
        (replace(row, channel_count=channel_count, count=count),)
        for row, channel_count, count in zip(rows, channel_counts, block_counts, strict=False)
    )
    return MobileNetwork(stages, stem_size, num_features=1280, act_layer="silu")


def _fuse_first_stage(network: MobileNetwork, feature_count: int) -> MobileNetwork:
    """Return timm's `rw` form of an EfficientNetV2."""
    first_stage = (replace(network.stages[0][0], kind="fused"),)
    return replace(network, stages=(first_stage, *network.stages[1:]), num_features=feature_count)


_V2_B0 = replace(_create_v2(32, [16, 32, 48, 96, 112, 192], [1, 2, 2, 3, 5, 8]), min_width_fraction=0)
_V2_S = _create_v2(24, [24, 48, 64, 128, 160, 256], [2, 4, 4, 6, 9, 15])

_WITH_TENSORFLOW_FORM = {
    **{f"efficientnet_b{index}": _scale_network(_B0, *factors) for index, factors in enumerate(_FACTORS)},
    **{
        f"efficientnet_lite{index}": replace(_LITE0, width_factor=width_factor, depth_factor=depth_factor)
        for index, (width_factor, depth_factor) in enumerate(_FACTORS[:5])
    },
    "efficientnetv2_s": _V2_S,
    "efficientnetv2_m": _create_v2(24, [24, 48, 80, 160, 176, 304, 512], [3, 5, 5, 7, 14, 18, 5]),
    "efficientnetv2_l": _create_v2(32, [32, 64, 96, 192, 224, 384, 640], [4, 7, 7, 10, 19, 25, 7]),
    "efficientnetv2_xl": _create_v2(32, [32, 64, 96, 192, 256, 512, 640], [4, 8, 8, 16, 24, 32, 8]),
}

ARCHITECTURES: dict[str, Architecture] = {
    **_WITH_TENSORFLOW_FORM,
    **{f"tf_{name}": use_tensorflow_conventions(network) for name, network in _WITH_TENSORFLOW_FORM.items()},
    **{
        f"tf_efficientnetv2_b{index}": use_tensorflow_conventions(_scale_network(_V2_B0, *factors))
        for index, factors in enumerate(_FACTORS[:4])
    },
    "efficientnetv2_rw_t": _scale_network(_V2_S, 0.8, 0.9),
    "efficientnetv2_rw_s": _fuse_first_stage(_create_v2(24, [24, 48, 64, 128, 160, 272], [2, 4, 4, 6, 9, 15]), 1792),
    "efficientnetv2_rw_m": _fuse_first_stage(_create_v2(32, [32, 56, 80, 152, 192, 328], [3, 5, 5, 8, 15, 24]), 2152),
}
