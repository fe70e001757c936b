"""Standardization of regression targets. The network learns standardized values, and users see their own units."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from partrain.data.samples import DatasetSplit
from partrain.data.statistics import compute_normalization
from partrain.data.storage import allocate_array
from partrain.ir.graph import OUTPUT, Graph
from partrain.ops.activations import Activation
from partrain.ops.elementwise import Dropout
from partrain.ops.pooling import Pool


@dataclass(frozen=True, eq=False)
class TargetScaling:
    """The network's target is (target - `mean`) / `std`. Both have the shape (output channels,)."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    @classmethod
    def fit(cls, split: DatasetSplit, graph: Graph) -> Self | None:
        """Measure the targets of `split`. Return None if `graph` ends in an activation, which sets its own range."""
        assert split.targets is not None
        node = graph.nodes_by_name[graph.outputs[OUTPUT]]
        while isinstance(node.op, Pool | Dropout) and node.inputs[0] in graph.nodes_by_name:
            node = graph.nodes_by_name[node.inputs[0]]
        if isinstance(node.op, Activation):
            return None
        targets = split.targets.reshape(-1, *graph.output_shape)
        return cls(*compute_normalization(replace(split, images=targets), "standard"))

    @property
    def loss_factor(self) -> float:
        """The ratio of the squared error in the targets' units to the standardized one, averaged over the channels."""
        return float(np.square(self.std, dtype=np.float64).mean())

    def standardize_targets(self, targets: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `targets` (samples, channels, height, width) standardized, in memory that workers can read."""
        standardized = allocate_array("The targets", targets.shape, np.float32)
        np.subtract(targets, self.mean[:, None, None], out=standardized)
        standardized /= self.std[:, None, None]
        return standardized

    def restore_outputs(self, outputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the network's `outputs` (samples, channels, height, width) in the targets' units."""
        with np.errstate(over="ignore"):
            return outputs * self.std[:, None, None] + self.mean[:, None, None]
