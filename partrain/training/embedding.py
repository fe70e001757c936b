"""Finds a model's embedding, and computes an inner activation for many samples in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from partrain.data.samples import DatasetSplit, ProgressCallback
from partrain.engine.engine import Engine
from partrain.errors import InputError
from partrain.ir.graph import INPUT, OUTPUT, Graph
from partrain.models.pretrained import find_head
from partrain.ops.convolution import Convolution
from partrain.store.checkpoint import Checkpoint
from partrain.tasks.base import FloatArray

_CHUNK_VALUES = 2**22
"""The approximate number of values in a chunk of images or activations."""
_CHUNK_ALIGNMENT = 16


def get_backbone(checkpoint: Checkpoint) -> Graph:
    """Return the layers of `checkpoint` up to the input of its head. Raise InputError if it has no embedding.

    The head is the last dense layer, else the last convolution. A model that was published without one is all backbone.
    """
    graph = checkpoint.graph
    if graph.output_shape[1:] != (1, 1):
        raise InputError(
            f"This model outputs an image of {graph.output_shape}, so it has no single embedding per sample. "
            "Use a classifier, such as timm/resnet18.a1_in1k."
        )
    head = find_head(graph)
    if head is None and not (checkpoint.is_run or checkpoint.classes):
        return graph
    head = head or next((node for node in reversed(graph.nodes) if isinstance(node.op, Convolution)), None)
    if head is None or head.inputs[0] == INPUT:
        raise InputError(f"The model {graph} has no layer before its head, so it has no embedding. Use a deeper model.")
    stop = 1 + graph.nodes.index(graph.nodes_by_name[head.inputs[0]])
    return replace(graph, nodes=graph.nodes[:stop], outputs={OUTPUT: head.inputs[0]})


def flatten_embeddings(graph: Graph, activations: FloatArray) -> FloatArray:
    """Return (samples, features) from the `activations` (samples, channels, height, width) of the backbone of `graph`.

    A dense head reads all of them. A convolutional head reads the channels at each position, so those are averaged.
    """
    if find_head(graph):
        return activations.reshape(len(activations), -1)
    return np.asarray(activations.mean(axis=(2, 3), dtype=np.float64), np.float32)


def iterate_activations(
    engine: Engine, split: DatasetSplit, progress: ProgressCallback, description: str
) -> Iterator[FloatArray]:
    """Yield the last activation of `engine`, (samples, channels, height, width), for consecutive samples of `split`.

    `progress` receives `description`. Raise InputError at the first sample whose activation is not finite.
    """
    sample_size = max(engine.graph.output_shape.size, math.prod(engine.graph.input_shape[1:]))
    # Each worker needs a whole group of samples.
    alignment = max(_CHUNK_ALIGNMENT, engine.graph.layout.samples_per_group * engine.slot_count)
    chunk_size = max(1, _CHUNK_VALUES // sample_size // alignment) * alignment
    start = 0

    def report_progress(done: int) -> None:
        progress(description, start + done, len(split))

    for start in range(0, len(split), chunk_size):
        indices = split.index[start : start + chunk_size]
        activations, _ = engine.evaluate(split.images, indices, tick=report_progress)
        if not (is_finite := np.isfinite(activations).all(axis=(1, 2, 3))).all():
            raise InputError(
                f"The activations for sample {split.names[indices[is_finite.argmin()]]} are not finite. "
                "Check that its values are in the range of the training data."
            )
        yield activations
