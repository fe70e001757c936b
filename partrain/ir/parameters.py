"""The specification of a layer's stored tensors, and the distributions of their initial values."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError
from partrain.ir.notation import Term, argument, float_reader

type Weights = dict[str, NDArray[np.float32]]
"""Tensors with PyTorch's axes, by names such as "0/kernel": the layer's index, then the parameter's name."""

INITIALIZERS: dict[str, type[Initializer]] = {}


@dataclass(frozen=True)
class Initializer(Term):
    """A normal or uniform distribution with variance 2 / fan_in (He) or 2 / (fan_in + fan_out) (Xavier)."""

    is_xavier: ClassVar[bool] = False
    is_normal: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        INITIALIZERS[cls.keyword] = cls

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Draw a weight of `shape`, which is (output channels, input channels, *kernel size)."""
        output_count, input_count, *kernel_size = shape
        std = math.sqrt(2 / ((input_count + output_count * self.is_xavier) * math.prod(kernel_size)))
        bound = std * math.sqrt(3)
        return rng.normal(0, std, shape) if self.is_normal else rng.uniform(-bound, bound, shape)


class HeUniform(Initializer):
    """He's uniform distribution."""

    keyword = "he_uniform"


class HeNormal(Initializer):
    """He's normal distribution."""

    keyword, is_normal = "he_normal", True


class XavierUniform(Initializer):
    """Xavier's uniform distribution."""

    keyword, is_xavier = "xavier_uniform", True


class XavierNormal(Initializer):
    """Xavier's normal distribution."""

    keyword, is_xavier, is_normal = "xavier_normal", True, True


@dataclass(frozen=True)
class Uniform(Initializer):
    """The uniform distribution from `low` to `high`."""

    keyword = "uniform"
    low: float = argument(float_reader())
    high: float = argument(float_reader())

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise InputError(f"{self} has a lower bound above its upper bound. Write uniform(LOW,HIGH).")

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float64]:
        return rng.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class Parameter:
    """One stored tensor of a layer."""

    shape: tuple[int, ...]
    """PyTorch's axes; the first is the output channel."""
    initial: Initializer | float = 0.0
    is_statistic: bool = False
    """Whether it is measured, like batch norm's running mean, and not optimized."""
    rate_multiplier: float = 1.0
    has_weight_decay: bool = False
    is_normalized: bool = False
    """Whether it has the update rule `update=normalized`."""
