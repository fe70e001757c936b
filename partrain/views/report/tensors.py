"""The report's pictures of filters, activations, gradients and large confusion matrices."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.engine.previews import trace_selected_layers
from partrain.ir.node import Node
from partrain.ops.linear import LinearLayer
from partrain.store.checkpoint import Checkpoint
from partrain.tasks.classification import ClassificationScores
from partrain.views.formatting import format_count
from partrain.views.layer_stages import MAX_LISTED_LAYERS, group_layers_by_stage
from partrain.views.report.images import convert_to_rgb, encode_heatmap, encode_photo

MAX_FILTERS = 64
MAX_CHANNELS = 8
MAX_VECTOR_VALUES = 256
MAX_MATRIX_SIDE_PIXELS = 500


@dataclass(frozen=True)
class TensorPreview:
    """Heatmaps of an activation or gradient, scaled to `max_magnitude`: one per channel, or one grid for a vector."""

    image_uris: list[str]
    max_magnitude: float
    grid_column_count: int = 0
    """0 unless the tensor's height and width are 1."""


def preview_layers(
    checkpoint: Checkpoint, split: DatasetSplit, index: int
) -> list[tuple[Node, TensorPreview, TensorPreview]]:
    """Return layers with their activation and its gradient for `split.images[index]`.

    These are all layers of `checkpoint` or, above MAX_LISTED_LAYERS, the last of each stage.
    """
    assert split.targets is not None
    graph, layers = checkpoint.graph, list(checkpoint.graph.layers)
    if len(layers) > MAX_LISTED_LAYERS:
        layers = [stage.layers[-1] for stage in group_layers_by_stage(graph)]
    targets = checkpoint.task.encode_targets(split.targets[[index]], graph.output_shape)
    if checkpoint.target_scaling:
        targets = checkpoint.target_scaling.standardize_targets(targets)
    tensors = trace_selected_layers(
        graph,
        layers,
        checkpoint.loss,
        checkpoint.mean,
        checkpoint.std,
        checkpoint.weights,
        split.images[[index]],
        targets,
    )
    return [
        (node, _preview_tensor(activation[0]), _preview_tensor(gradient[0]))
        for node, (activation, gradient) in zip(layers, tensors, strict=True)
    ]


def preview_filters(checkpoint: Checkpoint) -> tuple[str, list[str]] | None:
    """Return a caption and image URIs for the first layer of `checkpoint` that has weights, or None if none has."""
    node = next((node for node in checkpoint.graph.layers if isinstance(node.op, LinearLayer)), None)
    if node is None:
        return None
    filters = checkpoint.weights[f"{node.layer_index}/kernel"]
    filters = filters.reshape(-1, *node.input_shape) if filters.ndim == 2 else filters
    if is_rgb := node.input_shape.channels == 3:
        legend, filter_count = "with its three input channels as RGB and gray for zero", len(filters)
    else:
        legend, filter_count = "orange above zero and blue below", len(filters) * node.input_shape.channels
        filters = filters.reshape(-1, *filters.shape[2:])
    image_uris = []
    for weights in filters[:MAX_FILTERS]:
        limit = float(np.abs(weights).max())
        image_uris.append(
            encode_photo(convert_to_rgb(weights, -limit, limit)) if is_rgb else encode_heatmap(weights, limit)
        )
    subset = f"the first {len(image_uris)} of " if filter_count > len(image_uris) else ""
    return f"{node.title}: {subset}{format_count(filter_count, 'filter')}, each on its own scale, {legend}.", image_uris


def _preview_tensor(tensor: NDArray[np.float32]) -> TensorPreview:
    """Preview the first channels of `tensor` (channel, height, width)."""
    if tensor[0].size > 1:
        limit = float(np.abs(tensor[:MAX_CHANNELS]).max())
        return TensorPreview([encode_heatmap(channel, limit) for channel in tensor[:MAX_CHANNELS]], limit)
    vector = tensor.ravel()[:MAX_VECTOR_VALUES]
    limit = float(np.abs(vector).max())
    column_count = math.ceil(len(vector) / math.ceil(len(vector) / 32))
    grid = np.pad(vector, (0, -len(vector) % column_count)).reshape(-1, column_count)
    return TensorPreview([encode_heatmap(grid, limit)], limit, column_count)


def encode_confusion_matrix(scores: ClassificationScores) -> str:
    """Encode correct predictions of `scores` in blue and mistakes in orange. Many classes share pixels."""
    class_count = len(scores.per_class)
    side = min(class_count, MAX_MATRIX_SIDE_PIXELS)
    cells = np.zeros((side, side))
    for actual, predicted, sample_count in scores.confusions:
        fraction = sample_count / scores.per_class[actual].records
        row, column = actual * side // class_count, predicted * side // class_count
        cells[row, column] += -fraction if actual == predicted else fraction
    return encode_heatmap(np.sign(cells) * np.abs(cells) ** 0.6, 1, MAX_MATRIX_SIDE_PIXELS)
