"""Runs an engine over a dataset split in chunks, so that the outputs of all samples need not be in memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.engine.engine import Engine
from partrain.shapes import Shape
from partrain.tasks.base import FloatArray, Task
from partrain.tasks.segmentation import score_image
from partrain.tasks.target_scaling import TargetScaling
from partrain.training.spec import RunSpec
from partrain.training.tiling import iterate_images

CHUNK_VALUES = 2**23
"""The approximate number of output values in a chunk: 32 MiB."""
_CHUNK_ALIGNMENT = 64
"""Chunk sizes are a multiple of this many samples, so that even huge outputs fill several workers' vectors."""


class Chunk(NamedTuple):
    """The results for consecutive samples of a split. `losses` and `targets` are None if it is unlabeled."""

    indices: NDArray[np.int64]
    """(samples,): indices into the split's `images`."""
    outputs: NDArray[Any]
    """(samples, channels, height, width). For segmentation, each image's pixel counts from `score_image`."""
    losses: Any
    targets: Any


def iterate_chunks(
    engine: Engine,
    task: Task,
    output_shape: Shape,
    target_scaling: TargetScaling | None,
    split: DatasetSplit,
    on_progress: Callable[[int], None],
) -> Iterator[Chunk]:
    """Yield the results for `split` in order, in the targets' units. For segmentation, `split` must have masks.

    Under MPI, all ranks must iterate together. `on_progress` receives the number of samples done, and may raise to
    cancel.
    """
    if task.is_dense:
        assert split.masks is not None and split.targets is not None
        for index, bands in iterate_images(engine, split, on_progress):
            mask = split.masks[index][0]
            counts, loss = score_image(((band.probabilities, mask[band.rows]) for band in bands), output_shape.channels)
            yield Chunk(np.array([index]), counts[None], np.float32([loss]), split.targets[[index]])
        return
    targets = None if split.targets is None else task.encode_targets(split.targets, output_shape)
    chunk_size = max(1, CHUNK_VALUES // output_shape.size // _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT
    start = 0

    def report_progress(done: int) -> None:
        on_progress(start + done)

    for start in range(0, len(split), chunk_size):
        indices = split.index[start : start + chunk_size]
        outputs, losses = engine.evaluate(split.images, indices, targets, report_progress)
        if target_scaling:
            outputs = target_scaling.restore_outputs(outputs)
            if targets is not None:
                errors = np.subtract(outputs, targets[indices], dtype=np.float64)
                losses = np.square(errors).sum(axis=(1, 2, 3)) / 2
        yield Chunk(indices, outputs, losses, None if targets is None else targets[indices])


class SplitScore(NamedTuple):
    """A split's mean loss, its main score if the task has one, and each sample's loss."""

    loss: float
    score: float | None
    losses: FloatArray


def measure_split(
    engine: Engine, spec: RunSpec, split: DatasetSplit, on_progress: Callable[[int], None] = lambda _: None
) -> SplitScore:
    """Score `engine` on the labeled `split` of the run `spec`. The loss may be infinite or NaN."""
    metrics, losses = spec.task.create_metrics(), []
    with np.errstate(invalid="ignore", over="ignore"):
        for chunk in iterate_chunks(
            engine, spec.task, spec.graph.output_shape, spec.target_scaling, split, on_progress
        ):
            metrics.update(chunk.outputs, chunk.losses, chunk.targets)
            losses.append(chunk.losses)
        return SplitScore(metrics.compute_loss(), metrics.compute_score(), np.concatenate(losses, dtype=np.float32))
