"""Builds the graph of a timm architecture from its name and its `model_args`."""

import difflib
from collections.abc import Mapping
from typing import Any

import msgspec

from partrain.errors import InputError
from partrain.ir.graph import Graph
from partrain.models.timm_format import convnext, efficientnet, mobilenet, resnet
from partrain.models.timm_format.network import NetworkBuilder, StoredTensor
from partrain.shapes import Shape

ARCHITECTURES = resnet.ARCHITECTURES | mobilenet.ARCHITECTURES | efficientnet.ARCHITECTURES | convnext.ARCHITECTURES

_TRAINING_ARGUMENTS = {"drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last", "head_init_scale"}
"""Arguments of timm's that affect neither the tensors nor inference."""
_DEFAULT_ARGUMENTS = {"global_pool": "avg", "output_stride": 32}
"""Arguments of timm's that are supported only with these values."""


def build_timm_graph(
    name: str, model_args: Mapping[str, Any], input_shape: Shape, class_count: int
) -> tuple[Graph, dict[str, StoredTensor]]:
    """Return the graph of the architecture `name`, and how timm stores each of its tensors. Raises InputError."""
    if name not in ARCHITECTURES:
        similar_names = difflib.get_close_matches(name, ARCHITECTURES, n=1, cutoff=0.75)
        raise InputError(
            f"The architecture {name[:80]!r} is not supported"
            + "".join(f" (the closest is {similar_name})" for similar_name in similar_names)
            + ". Choose a ResNet, ResNeXt, MobileNet, EfficientNet or ConvNeXt, or export a convolutional model to "
            "ONNX and pass that file."
        )
    architecture = ARCHITECTURES[name]
    changes = {
        key: value
        for key, value in model_args.items()
        if key not in _TRAINING_ARGUMENTS and (key, value) not in _DEFAULT_ARGUMENTS.items()
    }
    try:
        if unsupported_keys := changes.keys() - architecture.model_arg_names:
            raise msgspec.ValidationError(", ".join(f"{key}={changes[key]!r}"[:80] for key in sorted(unsupported_keys)))
        architecture = msgspec.convert(msgspec.structs.asdict(architecture) | changes, type(architecture))
    except msgspec.ValidationError as error:
        raise InputError(
            f"The model_args of {name} are not supported: {error}. Export the model to ONNX and pass that file."
        ) from None
    network = NetworkBuilder(input_shape)
    architecture.add_layers(network, class_count)
    return network.build(name), network.stored_tensors
