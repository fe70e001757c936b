"""Splits a model in two, and computes the first part's output once for every sample."""

from typing import NamedTuple

import numpy as np

from partrain.data.samples import DatasetSplit, ProgressCallback
from partrain.data.storage import allocate_array
from partrain.engine.engine import Engine
from partrain.errors import InputError
from partrain.ir.graph import Graph
from partrain.ir.parameters import Weights
from partrain.models.freezing import find_cacheable_node, split_graph
from partrain.tasks.base import FloatArray
from partrain_workers.ranks import Ranks

MAX_CACHE_BYTES = 16 * 10**9
_CHUNK_VALUES = 2**23
_MIN_CHUNK_SIZE = 64


class ModelInputs(NamedTuple):
    """A model, or its last layers, with the samples that it reads as (values - `mean`) / `std`."""

    graph: Graph
    mean: FloatArray
    std: FloatArray
    train: DatasetSplit
    holdout: DatasetSplit | None
    """Training samples that no step uses, on which the trained weights are compared with the probe."""
    validation: DatasetSplit | None
    test: DatasetSplit | None

    @property
    def splits(self) -> dict[str, DatasetSplit]:
        """The splits that exist, by field name."""
        return {name: split for name in ("train", "holdout", "validation", "test") if (split := getattr(self, name))}


def allocate_activations(inputs: ModelInputs, node_name: str) -> ModelInputs:
    """Return the layers of `inputs` after `node_name`, with zeroed samples for `compute_activations` to fill."""
    _, suffix = split_graph(inputs.graph, node_name)
    splits = {}
    for name, split in inputs.splits.items():
        assert split.targets is not None
        activations = allocate_array("The output of the frozen layers", (len(split), *suffix.input_shape), np.float32)
        index = np.arange(len(split), dtype=np.int64)
        splits[name] = DatasetSplit(activations, split.targets[split.index], index, range(len(split)), split.name)
    mean = np.zeros(suffix.input_shape.channels, np.float32)
    return inputs._replace(graph=suffix, mean=mean, std=mean + 1, **splits)


def allocate_cache(inputs: ModelInputs, ranks: Ranks) -> ModelInputs | None:
    """Return `allocate_activations` after the frozen layers, or None if there are none or their output is too large.

    Training gives the same bits either way. All ranks must call this.
    """
    graph, node_name = inputs.graph, find_cacheable_node(inputs.graph)
    if node_name is None or not split_graph(graph, node_name)[0].parameter_count:
        return None
    byte_count = 4 * graph.nodes_by_name[node_name].output_shape.size * sum(map(len, inputs.splits.values()))
    try:
        cache = allocate_activations(inputs, node_name) if byte_count <= MAX_CACHE_BYTES else None
    except InputError:
        cache = None
    return cache if all(ranks.gather(cache is not None)) else None


def compute_activations(
    inputs: ModelInputs,
    destination: ModelInputs,
    weights: Weights,
    worker_count: int | None,
    ranks: Ranks,
    progress: ProgressCallback,
    description: str,
) -> None:
    """Fill the samples of `destination`, which was allocated from `inputs`. All ranks share the work and the result."""
    prefix, _ = split_graph(inputs.graph, inputs.graph.nodes[-len(destination.graph.nodes) - 1].name)
    total, done = sum(map(len, inputs.splits.values())), 0
    chunk_size = max(_MIN_CHUNK_SIZE, _CHUNK_VALUES // prefix.output_shape.size)

    def report_progress(rank_count: int) -> None:
        progress(description, min(done + rank_count * ranks.size, total - 1), total)

    report_progress(0)
    with Engine(prefix, None, inputs.mean, inputs.std, worker_count=worker_count, ranks=ranks) as engine:
        engine.write_weights(weights)
        for name, split in inputs.splits.items():
            for start in range(0, len(split), chunk_size):
                indices = split.index[start : start + chunk_size]
                activations, _ = engine.evaluate(split.images, indices, tick=report_progress)
                destination.splits[name].images[start : start + chunk_size] = activations
                done += len(indices)
    progress(description, total, total)
