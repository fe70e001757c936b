"""Creates training engines on random images, for the benchmarks that bypass the command line."""

import numpy as np

from partrain.engine.engine import Engine
from partrain.engine.recipe import Recipe
from partrain.engine.trainer import TrainingJob
from partrain.ops.loss import ClassificationLoss
from partrain.ops.optimizers import Adam


def create_engine(workload, batch_count=1, **engine_options):
    """Return an engine that trains `workload` with AdamW, on `batch_count` batches of random images per epoch.

    It holds the workload's initial weights. `engine_options` are keyword arguments of Engine.
    """
    sample_count, channel_count = workload.batch_size * batch_count, workload.shape.channels
    images = np.random.default_rng(0).integers(256, size=(sample_count, *workload.shape), dtype=np.uint8)
    labels = np.arange(sample_count, dtype=np.int32) % workload.class_count
    recipe = Recipe(Adam(weight_decay=0.01), 1e-4, "constant", workload.batch_size, 10**6)
    job = TrainingJob(images, labels, np.arange(sample_count), recipe)
    mean, std = [128] * channel_count, [74] * channel_count
    engine = Engine(workload.graph, ClassificationLoss(), mean, std, job, **engine_options)
    engine.write_weights(workload.weights)
    return engine
