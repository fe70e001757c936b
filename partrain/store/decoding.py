"""Decoding and validation that all checkpoint formats share. Every function raises ValueError for invalid content."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.ir.parameters import Weights
from partrain.shapes import MAX_CHANNELS, Shape
from partrain.store.checkpoint import Checkpoint
from partrain.store.history import MAX_POINTS


@dataclass(frozen=True)
class ArrayReader:
    """Returns read-only views of a checkpoint's `body`. `offsets` maps HDF5 paths to byte offsets in it."""

    body: memoryview
    offsets: Mapping[str, int]

    def read_array(self, path: str, shape: tuple[int, ...], dtype: str = "<f4") -> NDArray[Any]:
        """Return the dataset `path` as an array of `shape` and `dtype`."""
        if path not in self.offsets:
            raise ValueError(f"it lacks '/{path[:80]}'")
        offset, byte_count = self.offsets[path], np.dtype(dtype).itemsize * math.prod(shape)
        if not 0 <= offset <= offset + byte_count <= len(self.body):
            raise ValueError(f"it declares more values than it holds, at '/{path[:80]}'")
        values = np.frombuffer(self.body[offset : offset + byte_count], dtype).reshape(shape)
        return values if values.flags.aligned else values.copy()

    def read_tensors(self, group: str, shapes: Mapping[str, tuple[int, ...]]) -> Weights:
        """Return the float32 tensors under the HDF5 `group`. `shapes` maps their names to their shapes."""
        # Overlapping offsets would otherwise let a small file declare an arbitrarily large model.
        if 4 * sum(map(math.prod, shapes.values())) > len(self.body):
            raise ValueError(f"it declares more values than it holds, in '/{group[:80]}'")
        return {name: self.read_array(f"{group}/{name}", shape) for name, shape in shapes.items()}


def validate_input_shape(shape: Shape) -> Shape:
    """Return the stored sample `shape` if it is in range."""
    if not all(1 <= size <= MAX_CHANNELS for size in shape):
        raise ValueError(f"the sample shape {shape} is out of range")
    return shape


def validate_checkpoint(checkpoint: Checkpoint) -> None:
    """Check the invariants between the fields of `checkpoint` that the rest of partrain relies on."""
    graph, loss, progress, history = checkpoint.graph, checkpoint.loss, checkpoint.progress, checkpoint.history
    summary, class_count, target_shape = (
        checkpoint.summary,
        len(checkpoint.classes),
        checkpoint.preparation.target_shape,
    )
    mask_format = checkpoint.preparation.mask_format
    open_step_count = progress.step - len(history.epochs) * progress.steps_per_epoch
    scaling = checkpoint.target_mean, checkpoint.target_std
    layer_indices = {None, *(node.layer_index for node in graph.nodes)}
    tensors = [checkpoint.mean, checkpoint.std, *checkpoint.weights.values(), *(checkpoint.best_weights or {}).values()]
    checkpoint.preparation.labels(checkpoint.classes)  # Raises ValueError if a class name is not of the label type.
    invariants = {
        "the classes do not fit the last layer": class_count in (0, graph.output_shape.size)
        if mask_format is None
        else graph.output_shape == (class_count, *graph.input_shape[1:]) and len(mask_format.values) == class_count,
        "the class weights do not fit the classes": loss.class_weights is None
        or len(loss.class_weights) == class_count,
        "the thresholds do not fit the classes": all(
            values is None or len(values) == class_count
            for values in (checkpoint.thresholds, checkpoint.best_thresholds)
        ),
        "the summary has other classes": summary.classes == checkpoint.classes and len(summary.counts) == class_count,
        "the targets do not fit the last layer": (target_shape and target_shape.size)
        == (None if class_count else graph.output_shape.size),
        "the step does not fit the history": history.open.steps == open_step_count <= progress.steps_per_epoch,
        "the best epoch is not in the history": progress.best_epoch
        in (None, *range(history.probe is None, len(history.epochs) + 1)),
        "the history is out of range": history.stride >= 1 and len(history.points) <= MAX_POINTS,
        "a timing belongs to no layer": all(timing.word in layer_indices for timing in progress.timings),
        "the normalization does not fit the input": checkpoint.mean.shape
        == checkpoint.std.shape
        == (graph.input_shape.channels,),
        "it holds weights that are not finite": all(np.isfinite(values).all() for values in tensors),
        "a channel's standard deviation is 0": checkpoint.std.all(),
        "the target scaling does not fit the last layer": all(values is None for values in scaling)
        or all(
            values is not None and values.shape == (graph.output_shape.channels,) and np.isfinite(values).all()
            for values in scaling
        ),
        "the sample hashes are not sorted": all(
            hashes is None or (hashes.ndim == 1 and (hashes[:-1] <= hashes[1:]).all())
            for hashes in (checkpoint.sample_hashes, checkpoint.source_hashes)
        ),
    }
    for message, is_satisfied in invariants.items():
        if not is_satisfied:
            raise ValueError(message)
