"""Grad-CAM (Selvaraju et al., 2017): the regions of an image that raise one output of a model."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError, format_suggestion
from partrain.ir.graph import Graph
from partrain.models.freezing import split_graph
from partrain.ops.convolution import Convolution
from partrain.ops.elementwise import Dropout
from partrain.ops.pooling import Pool
from partrain.shapes import Shape
from partrain.store.checkpoint import Checkpoint
from partrain.tasks.base import FloatArray

_HEAT_COLORS = np.array([(0, 0, 0), (120, 30, 160), (235, 70, 50), (255, 170, 0), (255, 250, 130)])
"""RGB at equal steps from 0 to 1. Lightness rises throughout, so that the order does not depend on color vision."""
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(channel)), channel) for channel in _HEAT_COLORS.T], axis=-1
).astype(np.float32)
_OVERLAY_OPACITY = 0.55


def split_at_last_feature_map(graph: Graph) -> tuple[Graph, Graph]:
    """Return the layers up to the last convolutional block with more than one position, and the layers after it.

    Raise InputError if `graph` has no such block, or if it outputs an image.
    """
    if graph.output_shape[1:] != (1, 1):
        raise InputError(
            f"Grad-CAM explains one value per image, but this model outputs an image of {graph.output_shape}, which "
            "already shows where it responds. Use predict instead."
        )
    # A pool only lowers the resolution of the block's activation.
    candidates = (
        (index, node)
        for index, node in reversed(list(enumerate(graph.nodes)))
        if node.output_shape[1:] != (1, 1) and not isinstance(node.op, Pool | Dropout)
    )
    for index, node in candidates:
        later_nodes = graph.nodes[index + 1 :]
        available = {node.name, *(later.name for later in later_nodes)}
        is_cut = available.issuperset(itertools.chain.from_iterable(later.inputs for later in later_nodes))
        if is_cut and any(isinstance(earlier.op, Convolution) for earlier in graph.nodes[: index + 1]):
            return split_graph(graph, node.name)
    raise InputError(
        f"Grad-CAM requires a convolution whose output is larger than 1x1, and the model {graph} has none. "
        "Use a convolutional model."
    )


def find_output_index(checkpoint: Checkpoint, target: Any) -> int | None:
    """Return the index of the output that `target` names: a class of `checkpoint` or, for regression, an index.

    Without a `target`, return None for a classifier, whose predicted class is explained, and else 0.
    """
    if target is None:
        return None if checkpoint.classes else 0
    names = checkpoint.classes or tuple(map(str, range(checkpoint.graph.output_shape.size)))
    labels: list[Any] = checkpoint.preparation.labels(checkpoint.classes)
    if str(target) in names:
        return names.index(str(target))
    if np.isscalar(target) and target in labels:
        return labels.index(target)
    if checkpoint.classes:
        raise InputError(f"The target {target!r} is not a class of the model. {format_suggestion(str(target), names)}")
    raise InputError(f"The target {target!r} is not an output of the model. Pass an index from 0 to {len(names) - 1}.")


def compute_heatmaps(activations: FloatArray, gradients: FloatArray, input_shape: Shape) -> FloatArray:
    """Return (samples, height, width) at the size of `input_shape`, each with the maximum 1 unless it is all 0.

    `activations` and their `gradients` are (samples, channels, height, width).
    """
    channel_weights = gradients.mean(axis=(2, 3), dtype=np.float64)
    heatmaps = np.einsum("nc,nchw->nhw", channel_weights, activations).clip(0)
    rows = _build_bilinear_matrix(heatmaps.shape[1], input_shape.height)
    columns = _build_bilinear_matrix(heatmaps.shape[2], input_shape.width)
    heatmaps = rows @ heatmaps @ columns.T
    maxima = heatmaps.max(axis=(1, 2), keepdims=True)
    return np.asarray(heatmaps / np.where(maxima > 0, maxima, 1), np.float32)


def _build_bilinear_matrix(input_size: int, output_size: int) -> NDArray[np.float64]:
    """Return (output_size, input_size), which interpolates as PyTorch does with `align_corners=False`."""
    positions = ((np.arange(output_size) + 0.5) * input_size / output_size - 0.5).clip(0, input_size - 1)
    return np.asarray(1 - np.abs(positions[:, None] - np.arange(input_size))).clip(0)


def overlay_heatmap(image: NDArray[Any], heatmap: FloatArray) -> NDArray[np.uint8]:
    """Return RGB (height, width, 3): `heatmap` (height, width) over the raw `image` (channels, height, width).

    Three channels are RGB, and any other number is averaged. Values other than uint8 are stretched to their own range.
    """
    pixels = (image if len(image) == 3 else image.mean(axis=0, keepdims=True)).astype(np.float32).transpose(1, 2, 0)
    if image.dtype != np.uint8 or pixels.max() <= 1:
        pixels = (pixels - pixels.min()) * (255 / (np.ptp(pixels) or 1))
    colors = _PALETTE.take((heatmap * 255).round().astype(np.uint8), axis=0)
    return np.asarray(((1 - _OVERLAY_OPACITY) * pixels + _OVERLAY_OPACITY * colors).round(), np.uint8)
