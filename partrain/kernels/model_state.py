"""The buffers that persist between steps: weights, running statistics and the optimizer's moments."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partrain.kernels.tensors import PackedWeights
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType

type GetArray = Callable[[Buffer], NDArray[Any]]
"""Returns a persistent buffer's values in shared memory."""
type TensorShapes = Mapping[str, Sequence[int]]


class TensorSet(dict[str, PackedWeights]):
    """Persistent tensors by name. Those in `mutable_names` are double-buffered: a step writes the next step's copy."""

    def __init__(self, shapes: TensorShapes, mutable_names: Collection[str] = ()) -> None:
        super().__init__()
        self.shapes = shapes
        for name, shape in shapes.items():
            self[name] = PackedWeights(shape[0], math.prod(shape[1:]), persistent=True)
            if name in mutable_names:
                self[name].buffer.enable_double_buffering()

    def write(self, get_array: GetArray, values: Mapping[str, NDArray[np.float32]]) -> None:
        """Copy `values`, which have PyTorch's axes, into the tensors of the same names."""
        for name in self.keys() & values.keys():
            self[name].pack(values[name], get_array(self[name].buffer))

    def read(self, get_array: GetArray, names: Collection[str] | None = None) -> dict[str, NDArray[np.float32]]:
        """Copy the tensors in `names`, by default all, to arrays with PyTorch's axes."""
        names = self if names is None else names
        return {name: self[name].unpack(get_array(self[name].buffer), self.shapes[name]) for name in names}


class ModelState:
    """A model's tensors, and for each of `moment_names` one tensor for each of `trainable_names`.

    `mutable_names` are the trainable tensors and the running statistics that a step updates.
    """

    def __init__(
        self,
        shapes: TensorShapes,
        input_channel_count: int,
        mutable_names: Collection[str] = (),
        trainable_names: Collection[str] = (),
        moment_names: Sequence[str] = (),
    ) -> None:
        self.weights, self.mutable_names = TensorSet(shapes, mutable_names), mutable_names
        trainable_shapes = {name: shapes[name] for name in trainable_names}
        self.moments = {name: TensorSet(trainable_shapes, trainable_shapes) for name in moment_names}
        self.normalization = TensorSet(dict.fromkeys(("mean", "std"), (input_channel_count,)))
        self.logit_scale = Buffer(1, persistent=True)
        """The inverse of the temperature."""
        self.halt_flag = Buffer(1, DType.INT64, persistent=True)

    def write_normalization(self, get_array: GetArray, mean: ArrayLike, std: ArrayLike) -> None:
        """Set the per-channel values with which the input becomes (raw - mean) / std."""
        self.normalization.write(get_array, {"mean": np.asarray(mean, np.float32), "std": np.asarray(std, np.float32)})

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers of all tensors."""
        tensor_sets = self.weights, self.normalization, *self.moments.values()
        return [self.logit_scale, *(tensor.buffer for tensors in tensor_sets for tensor in tensors.values())]
