"""The tables of MobileNetV2 (arXiv:1801.04381), V3 (1905.02244) and the convolutional V4 (2404.10518)."""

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
_V2 = MobileNetwork(
    (
        (Blocks("separable", 16, 3),),
        (Blocks("inverted", 24, 3, 2, 6, 2),),
        (Blocks("inverted", 32, 3, 2, 6, 3),),
        (Blocks("inverted", 64, 3, 2, 6, 4),),
        (Blocks("inverted", 96, 3, 1, 6, 3),),
        (Blocks("inverted", 160, 3, 2, 6, 3),),
        (Blocks("inverted", 320, 3, 1, 6),),
    ),
    stem_size=32,
    num_features=1280,
    act_layer="relu6",
)
_V3_SMALL = MobileNetwork(
    (
        (Blocks("separable", 16, 3, 2, has_squeeze_excite=True, activation="relu"),),
        (Blocks("inverted", 24, 3, 2, 4.5, activation="relu"), Blocks("inverted", 24, 3, 1, 3.67, activation="relu")),
        (
            Blocks("inverted", 40, 5, 2, 4, has_squeeze_excite=True),
            Blocks("inverted", 40, 5, 1, 6, 2, has_squeeze_excite=True),
        ),
        (Blocks("inverted", 48, 5, 1, 3, 2, has_squeeze_excite=True),),
        (Blocks("inverted", 96, 5, 2, 6, 3, has_squeeze_excite=True),),
        (Blocks("plain", 576, 1),),
    ),
    stem_size=16,
    num_features=1024,
    act_layer="hard_swish",
    head="pool_first",
    has_hard_gates=True,
)
_V3_LARGE = replace(
    _V3_SMALL,
    stages=(
        (Blocks("separable", 16, 3, activation="relu"),),
        (Blocks("inverted", 24, 3, 2, 4, activation="relu"), Blocks("inverted", 24, 3, 1, 3, activation="relu")),
        (Blocks("inverted", 40, 5, 2, 3, 3, has_squeeze_excite=True, activation="relu"),),
        (Blocks("inverted", 80, 3, 2, 6), Blocks("inverted", 80, 3, 1, 2.5), Blocks("inverted", 80, 3, 1, 2.3, 2)),
        (Blocks("inverted", 112, 3, 1, 6, 2, has_squeeze_excite=True),),
        (Blocks("inverted", 160, 5, 2, 6, 3, has_squeeze_excite=True),),
        (Blocks("plain", 960, 1),),
    ),
    num_features=1280,
)


def _create_universal_stage(channel_count: int, *blocks: tuple[int, int, int]) -> tuple[Blocks, ...]:
    """Return a stage of stride 2. Each of `blocks` is the two depthwise kernel sizes, in order, and the expansion."""
    return tuple(
        Blocks("universal", channel_count, size, 1 if index else 2, expansion, start_kernel_size=start_size)
        for index, (start_size, size, expansion) in enumerate(blocks)
    )


_V4_SMALL = MobileNetwork(
    (
        (Blocks("plain", 32, 3, 2), Blocks("plain", 32, 1)),
        (Blocks("plain", 96, 3, 2), Blocks("plain", 64, 1)),
        _create_universal_stage(96, (5, 5, 3), *[(0, 3, 2)] * 4, (3, 0, 4)),
        _create_universal_stage(128, (3, 3, 6), (5, 5, 4), (0, 5, 4), (0, 5, 3), (0, 3, 4), (0, 3, 4)),
        (Blocks("plain", 960, 1),),
    ),
    stem_size=32,
    num_features=1280,
    act_layer="relu",
    head="pool_first_normalized",
)
_V4_MEDIUM = replace(
    _V4_SMALL,
    stages=(
        (Blocks("fused", 48, 3, 2, 4),),
        _create_universal_stage(80, (3, 5, 4), (3, 3, 2)),
        _create_universal_stage(
            160, (3, 5, 6), (3, 3, 4), (3, 3, 4), (3, 5, 4), (3, 3, 4), (3, 0, 4), (0, 0, 2), (3, 0, 4)
        ),
        _create_universal_stage(
            256,
            *[(5, 5, 6), (5, 5, 4), (3, 5, 4), (3, 5, 4), (0, 0, 4), (3, 0, 4)],
            *[(3, 5, 2), (5, 5, 4), (0, 0, 4), (0, 0, 4), (5, 0, 2)],
        ),
        (Blocks("plain", 960, 1),),
    ),
)
_V4_LARGE = replace(
    _V4_SMALL,
    stages=(
        (Blocks("fused", 48, 3, 2, 4),),
        _create_universal_stage(96, (3, 5, 4), (3, 3, 4)),
        _create_universal_stage(192, (3, 5, 4), *[(3, 3, 4)] * 3, (3, 5, 4), *[(5, 3, 4)] * 5, (3, 0, 4)),
        _create_universal_stage(
            512, *[(5, 5, 4)] * 4, (5, 0, 4), (5, 3, 4), *[(5, 0, 4)] * 2, (5, 3, 4), (5, 5, 4), *[(5, 0, 4)] * 3
        ),
        (Blocks("plain", 960, 1),),
    ),
    stem_size=24,
)


def _scale_v2(factor: float) -> MobileNetwork:
    feature_count = round_channels(1280 * max(1, factor))
    return replace(_V2, width_factor=factor, stem_size=round_channels(32 * factor), num_features=feature_count)


def _create_minimal(network: MobileNetwork) -> MobileNetwork:
    return replace(edit_blocks(network, kernel_size=3, has_squeeze_excite=False), act_layer="relu")


_V3 = {
    "small_075": replace(_V3_SMALL, width_factor=0.75),
    "small_100": _V3_SMALL,
    "large_075": replace(_V3_LARGE, width_factor=0.75),
    "large_100": _V3_LARGE,
}

ARCHITECTURES: dict[str, Architecture] = {
    **{f"mobilenetv2_{percent:03}": _scale_v2(percent / 100) for percent in (35, 50, 75, 100, 140)},
    "mobilenetv2_110d": replace(_V2, width_factor=1.1, depth_factor=1.2, has_fixed_ends=True),
    "mobilenetv2_120d": replace(_V2, width_factor=1.2, depth_factor=1.4, has_fixed_ends=True),
    "mobilenetv3_small_050": replace(_V3_SMALL, width_factor=0.5),
    **{f"mobilenetv3_{size}": network for size, network in _V3.items()},
    **{f"tf_mobilenetv3_{size}": use_tensorflow_conventions(network) for size, network in _V3.items()},
    "tf_mobilenetv3_small_minimal_100": use_tensorflow_conventions(_create_minimal(_V3_SMALL)),
    "tf_mobilenetv3_large_minimal_100": use_tensorflow_conventions(_create_minimal(_V3_LARGE)),
    "mobilenetv4_conv_small_035": replace(_V4_SMALL, width_factor=0.35),
    "mobilenetv4_conv_small_050": replace(_V4_SMALL, width_factor=0.5),
    "mobilenetv4_conv_small": _V4_SMALL,
    "mobilenetv4_conv_medium": _V4_MEDIUM,
    "mobilenetv4_conv_large": _V4_LARGE,
}
