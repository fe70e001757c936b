"""What Python writes for the kernels to read: the samples and the hyperparameters of many steps at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.kernels.layouts import Layout
from partrain.kernels.model_state import GetArray
from partrain_workers.buffers import Buffer
from partrain_workers.dtypes import DType
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import UNBOUNDED, Bool, Int, is_equal
from partrain_workers.staging.vectors import Vector
from partrain_workers.target import LANES

IMAGE_DTYPES = (DType.UINT8, DType.UINT16, DType.FLOAT32)


class StepScalars[T](NamedTuple):
    """The values that differ between steps and are the same for all samples."""

    sample_count: T
    """Of the whole batch, on all ranks."""
    learning_rate: T
    decay_factor: T
    corrections: Sequence[T]
    """The optimizer's bias corrections."""


class Window(NamedTuple):
    """Where a crop comes from. Its image has `height` x `width` pixels, and follows `offset` pixels of other images."""

    offset: Int
    height: Int
    width: Int
    top: Int
    """The position of the crop in the image. It is negative where the image is the smaller one."""
    left: Int


class StepInputs:
    """The inputs of `step_count` steps of `group_count` groups each.

    `images` holds samples one after the other, and `targets` their targets unless those are class indices. A
    lane without a sample repeats the last sample with a loss weight of 0, so it stays finite and adds nothing.
    """

    def __init__(self, layout: Layout, group_count: int, step_count: int, images: Buffer, targets: Buffer) -> None:
        self.layout = layout
        self.group_count, self.step_count, self.images, self.targets = group_count, step_count, images, targets
        self.sample_indices, self.labels, self.loss_weights, self.random_keys = (
            Buffer(LANES, dtype, group_count=group_count, step_count=step_count)
            for dtype in (DType.INT64, DType.INT32, DType.FLOAT32, DType.INT32)
        )
        window_size = layout.samples_per_group * len(Window._fields)
        self._windows = Buffer(window_size, DType.INT64, group_count=group_count, step_count=step_count)
        self._batch_header = Buffer(2, DType.INT64, step_count=step_count)
        self._scalars = Buffer(LANES, step_count=step_count)

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that the `write` methods fill."""
        lane_buffers = self.sample_indices, self.labels, self.loss_weights, self.random_keys
        return [*lane_buffers, self._windows, self._batch_header, self._scalars]

    @property
    def capacity(self) -> int:
        """The number of samples in a full step."""
        return self.group_count * self.layout.samples_per_group

    def count_lanes(self, sample_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the batch sizes for the executor, which runs one group for every 16."""
        return sample_counts * (LANES // self.layout.samples_per_group)

    def write_samples(
        self,
        get_array: GetArray,
        image_dtype: np.dtype[Any],
        sample_indices: NDArray[np.int64],
        sample_counts: NDArray[np.int64],
        labels: NDArray[np.int32] | None,
        class_weights: Sequence[float] | None,
        random_keys: NDArray[np.uint32] | None = None,
    ) -> None:
        """Write the batches of some steps.

        `sample_indices`, which index `images`, `labels` and `random_keys` have the shape (step, `capacity`).
        `sample_counts` says how many entries of each step are samples.
        """
        step_count, group_size = len(sample_indices), self.layout.samples_per_group
        loss_weights: NDArray[Any] = np.arange(sample_indices.shape[1]) < sample_counts[:, None]
        if class_weights is not None and labels is not None:
            loss_weights = loss_weights * np.array(class_weights, np.float32)[labels]
        for buffer, values in (
            (self.sample_indices, sample_indices),
            (self.labels, labels),
            (self.loss_weights, loss_weights),
            (self.random_keys, random_keys),
        ):
            if values is not None:
                get_array(buffer)[:step_count] = values.reshape(step_count, self.group_count, group_size)
        get_array(self.loss_weights)[:step_count, :, group_size:] = 0
        headers = get_array(self._batch_header)[:step_count]
        headers[:, 0], headers[:, 1] = -(-sample_counts // group_size), IMAGE_DTYPES.index(DType(image_dtype.name))

    def write_windows(self, get_array: GetArray, windows: NDArray[np.int64]) -> None:
        """Write the crops of some steps. `windows` has the shape (step, `capacity`, the fields of Window)."""
        get_array(self._windows)[: len(windows)] = windows.reshape(len(windows), self.group_count, -1)

    def write_scalars(self, get_array: GetArray, scalars: StepScalars[NDArray[Any]]) -> None:
        """Write the scalars of some steps; each array has one value per step."""
        values = np.transpose([*scalars[:-1], *scalars.corrections])
        get_array(self._scalars)[: len(values), : values.shape[1]] = values

    def load_lanes(self, buffer: Buffer) -> Vector:
        """Emit a load of the running group's labels, loss weights or random keys."""
        return get_current_function().hoist((buffer, "lanes"), lambda: buffer.load(0))

    def load_window(self, sample: Int) -> Window:
        """Emit the loads of the crop of the running group's `sample`."""
        field_count = len(Window._fields)
        return Window(*(self._windows.load_index(sample * field_count + n, -UNBOUNDED) for n in range(field_count)))

    def load_scalars(self, correction_count: int = 0) -> StepScalars[Vector]:
        """Emit broadcasts of the running step's scalars."""
        sample_count, rate, decay, *corrections = map(self._scalars.load_invariant, range(3 + correction_count))
        return StepScalars(sample_count, rate, decay, corrections)

    def load_sample_mask(self) -> Vector:
        """Emit the mask of the lanes that hold a sample."""
        return self.load_lanes(self.loss_weights) > 0

    def load_active_group_count(self) -> Int:
        """Emit the number of this rank's groups that hold a sample."""
        header = self._batch_header
        return get_current_function().hoist((header, "groups"), lambda: header.load_index(0, 0, self.group_count))

    def has_image_dtype(self, dtype: DType) -> Bool:
        """Emit the test whether `images` is stored as `dtype`."""
        return is_equal(self._batch_header.load_index(1), IMAGE_DTYPES.index(dtype))
