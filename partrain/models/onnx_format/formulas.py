"""Recognizes the activation functions and the layer norm that exporters write as several ONNX operators.

Exporters and opsets decompose one function in many ways, so a subgraph is identified by its values on a probe array,
and not by its structure.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.ir.node import Layer
from partrain.models.onnx_format.values import Value
from partrain.ops import activations
from partrain.ops.layer_norm import LayerNorm

type _Array = NDArray[np.float64]

_MAX_DEPTH = 10
"""The length of the longest path through a formula. The tanh form of GELU has 8 operators."""

_PROBE = np.linspace(-1, 1.25, 14)[:, None] * np.geomspace(1e-4, 1e6, 60)
"""(channels, positions). Small values reveal a norm's epsilon, and large ones a clip's bounds."""


def _compute_sigmoid(x: _Array) -> _Array:
    return (1 + np.tanh(x / 2)) / 2


def _compute_gelu(x: _Array, approximate: str = "none") -> _Array:
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + FUNCTIONS["Erf"](x / math.sqrt(2))) / 2  # type: ignore[no-any-return]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
    "Sigmoid": _compute_sigmoid,
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "Elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Swish": lambda x, alpha=1.0: x * _compute_sigmoid(alpha * x),
    "Gelu": _compute_gelu,
}
"""The elementwise ONNX operators, as functions of their inputs and attributes."""

CHANNEL_MEAN = "ChannelMean"
"""The operator that stands for a ReduceMean over the channels."""


@functools.cache
def _get_fixed_candidates() -> list[tuple[Layer, _Array]]:
    """Return the activation functions without an attribute, and their values on the probe."""
    return [
        (activations.Relu(), FUNCTIONS["Relu"](_PROBE)),
        (activations.Relu6(), np.clip(_PROBE, 0, 6)),
        (activations.HardTanh(), np.clip(_PROBE, -1, 1)),
        (activations.Sigmoid(), _compute_sigmoid(_PROBE)),
        (activations.Tanh(), np.tanh(_PROBE)),
        (activations.HardSigmoid(), FUNCTIONS["HardSigmoid"](_PROBE, 1 / 6)),
        (activations.HardSwish(), FUNCTIONS["HardSwish"](_PROBE)),
        (activations.Swish(), FUNCTIONS["Swish"](_PROBE)),
        (activations.Gelu(approximate="none"), _compute_gelu(_PROBE)),
        (activations.Gelu(approximate="tanh"), _compute_gelu(_PROBE, "tanh")),
        (activations.Softplus(), FUNCTIONS["Softplus"](_PROBE)),
        (activations.Softsign(), FUNCTIONS["Softsign"](_PROBE)),
        (activations.Elu(), FUNCTIONS["Elu"](_PROBE)),
        (activations.LeakyRelu(0.01), FUNCTIONS["LeakyRelu"](_PROBE)),
    ]


def _iterate_candidates(constants: list[float]) -> Iterator[tuple[Layer, _Array]]:
    """Yield layers and their values on the probe. Any of a formula's `constants` may be a layer's attribute."""
    yield from _get_fixed_candidates()
    for constant in constants:
        yield activations.Swish(constant), FUNCTIONS["Swish"](_PROBE, constant)
        if constant > 0:
            yield activations.Elu(constant), FUNCTIONS["Elu"](_PROBE, constant)
        if 0 < constant < 1:
            yield activations.LeakyRelu(constant), FUNCTIONS["LeakyRelu"](_PROBE, constant)
            yield LayerNorm(epsilon=constant), (_PROBE - _PROBE.mean(0)) / np.sqrt(_PROBE.var(0) + constant)


def shorten_float(value: float) -> float:
    """Return the shortest decimal that rounds to the same float32 as `value`, such as 1e-5 for 9.9999997e-6."""
    return float(str(np.float32(value)))


def identify_formula(value: Value) -> tuple[Layer, Value] | None:
    """Return a layer and its input that compute `value`, preferring the most distant input, or None."""
    ancestors: list[Value] = []
    frontier = [value]
    for _ in range(_MAX_DEPTH):
        operands = (operand for item in frontier if item.operation for operand in item.operation.operands)
        frontier = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Value)))
        ancestors += frontier
    for source in dict.fromkeys(reversed(ancestors)):
        constants: list[float] = []
        with np.errstate(all="ignore"):
            actual = _evaluate_formula(value, {source: _PROBE}, constants, _MAX_DEPTH)
            if actual is None or source.shape != value.shape:
                continue
            for layer, expected in _iterate_candidates(constants):
                if np.allclose(actual, expected, rtol=1e-5, atol=1e-6):
                    return layer, source
    return None


def _evaluate_formula(value: Value, results: dict[Value, _Array], constants: list[float], depth: int) -> _Array | None:
    """Return `value` as a function of `results`, or None if it has other inputs. Its scalars go into `constants`."""
    if value in results:
        return results[value]
    operation = value.operation
    if operation is None or depth == 0 or operation.operator not in (*FUNCTIONS, CHANNEL_MEAN):
        return None
    arguments: list[Any] = []
    for operand in operation.operands:
        if isinstance(operand, Value):
            if (result := _evaluate_formula(operand, results, constants, depth - 1)) is None:
                return None
            arguments.append(result)
        elif operand is None:
            arguments.append(None)
        elif operand.size == 1:
            arguments.append(float(operand.item()))
        else:
            return None
    scalars = (*arguments, *operation.attributes.values())
    constants += [shorten_float(scalar) for scalar in scalars if isinstance(scalar, float) and math.isfinite(scalar)]
    if operation.operator == CHANNEL_MEAN:
        results[value] = arguments[0].mean(axis=0, keepdims=True)
    else:
        results[value] = FUNCTIONS[operation.operator](*arguments, **operation.attributes)
    return results[value]
