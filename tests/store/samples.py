"""Checkpoints with random weights, created without training."""

import contextlib
import dataclasses
import resource

import numpy as np

from partrain.data.preprocessing import Preprocessing
from partrain.data.summary import DatasetSummary
from partrain.models.notation import parse_model
from partrain.models.weights import create_initial_weights
from partrain.ops.loss import ClassificationLoss, RegressionLoss
from partrain.shapes import Shape
from partrain.store.checkpoint import Checkpoint, Timing, TrainingProgress
from partrain.store.history import EpochMetrics, History
from partrain.store.run_directory import RunDirectory, read_checkpoint
from tests.reference.model import normalize, run_batch

MODEL = "conv(4,3) residual(conv(4,1,bias=position) batchnorm relu) maxpool(2) dense(classes)"
SHAPE = Shape(1, 8, 8)
CLASSES = ("ant", "bee", "cat")


def create_random_weights(graph, seed):
    generator = np.random.default_rng(seed)
    return {
        name: values if name.endswith("kernel") else values + generator.uniform(-0.5, 0.5, values.shape).astype("f4")
        for name, values in create_initial_weights(graph, seed).items()
    }


def create_checkpoint(
    model=MODEL, shape=SHAPE, classes=CLASSES, *, epochs=2, best=False, loss="cross-entropy", **preparation
):
    """Return a run after `epochs` two-step epochs, with weights seeded by `epochs`. No `classes` means regression."""
    shape = Shape(*shape)
    graph = parse_model(model, shape, len(classes))
    history = History()
    for epoch in range(epochs):
        history.add_steps([8.0, 6.0], [1, 3], [4, 4], [0.1, 0.2])
        history.close_epoch(EpochMetrics(1.75, 0.5, seconds=0.25, test_loss=1 / (epoch + 1), test_accuracy=0.75))
    moments = {name: create_random_weights(graph, seed) for name, seed in (("first", 101), ("second", 102))}
    return Checkpoint(
        graph=graph,
        loss=ClassificationLoss(loss) if classes else RegressionLoss(),
        mean=np.arange(120, 120 + shape.channels, dtype="f4"),
        std=np.arange(70, 70 + shape.channels, dtype="f4"),
        classes=tuple(classes),
        weights=create_random_weights(graph, epochs),
        moments={name: {key: tensors[key] for key in graph.trainable_shapes} for name, tensors in moments.items()},
        best_weights=create_random_weights(graph, 1) if best else None,
        settings={"data": None, "epochs": 10, "lr": 0.003},
        preparation=Preprocessing(shape, target_shape=None if classes else graph.output_shape, **preparation),
        summary=DatasetSummary("arrays", shape, "uint8", tuple(classes), (4,) * len(classes), 8, 0, 4, "synthetic", ()),
        fingerprint="0123",
        progress=TrainingProgress(
            step=2 * epochs, steps_per_epoch=2, best_epoch=1 if best else None, timings=(Timing(0, "forward", 0.5),)
        ),
        history=history,
    )


def create_images(checkpoint, records=20):
    return np.random.default_rng(0).integers(0, 256, (records, *checkpoint.graph.input_shape), np.uint8)


def compute_reference(checkpoint, x, targets=None):
    """Run the float64 reference implementation on the raw images `x`."""
    if targets is None:
        targets = np.zeros(len(x), int) if checkpoint.classes else np.zeros((len(x), *checkpoint.graph.output_shape))
    inputs = normalize(x, checkpoint.mean, checkpoint.std)
    return run_batch(checkpoint.graph, checkpoint.loss, checkpoint.weights, inputs, targets)


def save_run(path, *checkpoints):
    with RunDirectory(path).lock() as run_directory:
        for checkpoint in checkpoints:
            run_directory.save(checkpoint)
    return path


def assert_same(first, second):
    for field in dataclasses.fields(Checkpoint):
        np.testing.assert_equal(getattr(first, field.name), getattr(second, field.name), err_msg=field.name)


def count_epochs(run):
    return len(read_checkpoint(run).history.epochs)


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make writes beyond `byte_count` fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
