"""The shape of one sample or activation, and the geometry of a sliding window."""

from typing import NamedTuple

MAX_CHANNELS = 1_000_000
MAX_KERNEL_SIZE = 128
MAX_SIDE = 8192
"""The maximum height or width, in pixels."""

type Size = tuple[int, int]
"""A height and a width."""


class Shape(NamedTuple):
    """The dimensions of one sample, in PyTorch's order and without the batch axis."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.channels * self.height * self.width

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"


class WindowAxis(NamedTuple):
    """A window that slides along the height or the width.

    Output `o` reads input `o * stride - padding + tap * dilation` for each `tap` below `kernel_size`. `padding` is the
    number of positions added before the first input.
    """

    input_size: int
    output_size: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int = 1

    @staticmethod
    def fit(input_size: int, kernel_size: int, stride: int, pad: int | str = 0, dilation: int = 1) -> WindowAxis:
        """Create the axis with as many outputs as fit.

        `pad` is the padding on each side, "same" for the least that gives ceil(input_size / stride) outputs, or "fit"
        for the least with which the windows cover the input. The smaller half of an odd padding comes first.
        """
        extent = (kernel_size - 1) * dilation + 1
        if isinstance(pad, int):
            total_padding = 2 * pad
        elif pad == "same":
            total_padding = max(0, (input_size - 1) // stride * stride + extent - input_size)
        else:
            total_padding = (extent - input_size) % stride
        output_size = (input_size + total_padding - extent) // stride + 1
        return WindowAxis(input_size, output_size, kernel_size, stride, total_padding // 2, dilation)

    @property
    def extent(self) -> int:
        """The number of input positions that one window spans."""
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def used_input_size(self) -> int:
        """One more than the last position that a window reads. It exceeds `input_size` if that is padding."""
        return (self.output_size - 1) * self.stride + self.extent - self.padding


type WindowAxes = tuple[WindowAxis, WindowAxis]
"""The vertical axis and the horizontal axis."""


def is_pointwise(axes: WindowAxes) -> bool:
    """Return whether each output reads only the input at its own position."""
    return all(
        axis.kernel_size == axis.stride == 1 and axis.input_size == axis.output_size and not axis.padding
        for axis in axes
    )
