"""Collects ONNX nodes as plain data, so that ops define their export without importing the optional onnx package."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partrain.ir.parameters import Weights
from partrain.shapes import Shape, WindowAxes


class OnnxNode(NamedTuple):
    """The arguments of `onnx.helper.make_node`."""

    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


class OnnxBuilder:
    """Values are names. After a dense layer they stay 2D until an op requires 4D, so that runtimes can fuse."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[OnnxNode] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self._flat_values: set[str] = set()

    def add_constant(self, values: ArrayLike, dtype: type = np.float32) -> str:
        """Add an initializer, and return its name."""
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def add_weight(self, tensor_name: str, shape: tuple[int, ...] | None = None) -> str:
        """Add the model's tensor `tensor_name`, reshaped to `shape` if that is given."""
        values = self.weights[tensor_name]
        return self.add_constant(values.reshape(shape or values.shape))

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        output = f"{operator}{len(self.nodes)}"
        self.nodes.append(OnnxNode(operator, inputs, output, attributes))
        if operator == "Flatten" or (operator != "Reshape" and inputs[0] in self._flat_values):
            self._flat_values.add(output)
        return output

    def add_window_node(self, operator: str, axes: WindowAxes, *inputs: str, **attributes: Any) -> str:
        """Add a convolution or a pool over `axes`."""
        end_padding = [max(axis.padding, axis.used_input_size - axis.input_size) for axis in axes]
        geometry = {
            "kernel_shape": [axis.kernel_size for axis in axes],
            "strides": [axis.stride for axis in axes],
            "pads": [axis.padding for axis in axes] + end_padding,
        }
        return self.add_node(operator, *inputs, **geometry | attributes)

    def flatten(self, x: str) -> str:
        """Return `x` with the shape (N, features)."""
        return x if x in self._flat_values else self.add_node("Flatten", x)

    def unflatten(self, x: str, shape: Shape) -> str:
        """Return `x` with the shape (N, *shape)."""
        return self.add_node("Reshape", x, self.add_constant([-1, *shape], np.int64)) if x in self._flat_values else x
