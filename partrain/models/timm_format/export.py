"""A fine-tuned model as the contents of config.json and model.safetensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from partrain.errors import InputError
from partrain.ir.graph import Graph
from partrain.ir.parameters import Weights
from partrain.models.hub import CONFIG_FILE, WEIGHTS_FILE
from partrain.models.pretrained import find_head
from partrain.models.timm_format.architectures import build_timm_graph
from partrain.ops.batch_norm import BatchNorm


def build_timm_files(
    graph: Graph,
    weights: Weights,
    timm_config: Mapping[str, Any] | None,
    class_names: Sequence[str] | None,
    mean: ArrayLike,
    std: ArrayLike,
    *,
    interpolation: str = "bicubic",
    crop_fraction: float = 1.0,
    crop_mode: str = "center",
    license: str | None = None,
) -> dict[str, bytes]:
    """Return the contents, by file name, of a directory that timm loads as "local-dir:DIRECTORY".

    `graph` and `weights` are those of a PretrainedModel, after any adaptation and training, and the other arguments
    are as its fields: `mean` and `std` are for raw values in 0..255. Raises InputError for any other graph.
    """
    error = InputError("--format timm requires a run that started from a timm model. Use --format onnx.")
    if timm_config is None or find_head(graph) is None:
        raise error
    architecture, model_args = timm_config["architecture"], timm_config["model_args"]
    input_shape, class_count = graph.input_shape, graph.output_shape.channels
    timm_graph, stored_tensors = build_timm_graph(architecture, model_args, input_shape, class_count)
    if [str(node.op) for node in timm_graph.layers] != [str(node.op) for node in graph.layers]:
        raise error

    tensors: dict[str, NDArray[Any]] = {
        name: np.ascontiguousarray(weights[key]).reshape(shape) for key, (name, shape) in stored_tensors.items()
    }
    for node in timm_graph.nodes:
        if isinstance(node.op, BatchNorm):
            tensors[f"{node.name}.num_batches_tracked"] = np.zeros((), np.int64)

    head = timm_graph.nodes[-1]
    mean, std = (np.broadcast_to(np.ravel(values).astype(float) / 255, input_shape.channels) for values in (mean, std))
    config = {
        "architecture": architecture,
        "num_classes": class_count,
        "num_features": head.input_shape.channels,
        **({"label_names": list(class_names)} if class_names else {}),
        "model_args": {**model_args, "in_chans": input_shape.channels},
        "pretrained_cfg": {
            "custom_load": False,
            "input_size": list(input_shape),
            "fixed_input_size": False,
            "interpolation": interpolation,
            "crop_pct": crop_fraction,
            "crop_mode": crop_mode,
            "mean": mean.tolist(),
            "std": std.tolist(),
            "num_classes": class_count,
            "first_conv": timm_graph.nodes[0].name,
            "classifier": head.name,
            **({"license": license} if license else {}),
        },
    }
    return {
        WEIGHTS_FILE: safetensors.numpy.save(tensors, {"format": "pt"}),
        CONFIG_FILE: f"{json.dumps(config, indent=2)}\n".encode(),
    }
