"""Training steps, as many at a time as fit between two returns to Python."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partrain.engine.cropping import CropSampler
from partrain.engine.recipe import Recipe
from partrain.errors import DivergenceError, RunError
from partrain.kernels.layouts import Layout
from partrain.kernels.lazy_tensor import Label
from partrain.kernels.rng import compute_sample_keys
from partrain.kernels.step_inputs import StepInputs, StepScalars
from partrain.ops.loss import Loss
from partrain_workers.buffers import Buffer
from partrain_workers.exchange import Exchanger, get_rank_range
from partrain_workers.executor import Executor
from partrain_workers.program import Exchange, Phase, Program
from partrain_workers.ranks import Ranks
from partrain_workers.worker_pool import WorkerError


@dataclass(frozen=True)
class TrainingJob:
    """The training samples, which are the rows `indices` of `images` and `targets`, and the recipe.

    With a `crop_sampler`, both arrays are flat and hold images of its sizes. Each of `indices` then stands for a crop.
    """

    images: NDArray[Any]
    targets: NDArray[Any]
    indices: NDArray[np.int64]
    recipe: Recipe
    crop_sampler: CropSampler | None = None

    @property
    def batch_size(self) -> int:
        """The size of a full batch."""
        return min(self.recipe.batch_size, len(self.indices))

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch."""
        return self.recipe.count_steps_per_epoch(len(self.indices))

    def get_groups(self, layout: Layout, ranks: Ranks) -> range:
        """Return the groups of each batch that this rank computes."""
        return get_rank_range(layout.count_groups(self.batch_size), ranks.rank, ranks.size, layout.groups_per_leaf)


class StepResults(NamedTuple):
    """One entry per completed step."""

    loss_sums: NDArray[np.float64]
    correct_counts: NDArray[np.int64]
    sample_counts: NDArray[np.int64]
    learning_rates: NDArray[np.float64]


class TrainingProgram(NamedTuple):
    """The compiled training step. `scores` receives each step's sum of losses and count of correct predictions."""

    inputs: StepInputs
    loss: Loss
    program: Program
    scores: Buffer


class Trainer:
    """Writes the inputs of training steps, runs them on `executor` and reads their scores."""

    def __init__(self, job: TrainingJob, compiled: TrainingProgram, executor: Executor, ranks: Ranks) -> None:
        self.job, self.executor, self.ranks = job, executor, ranks
        self.inputs, self.loss, self.program, self.scores = compiled
        self.groups = job.get_groups(self.inputs.layout, ranks)
        layout = self.inputs.layout
        self.exchanger = Exchanger(ranks, layout.count_groups(job.batch_size), layout.groups_per_leaf)
        self.seconds = 0.0
        self._epoch, self._order, self._epoch_key = -1, job.indices, 0
        self._steps_per_second, self._max_step_count = 0.0, 0
        self._error: RunError | None = None

    def train(self, first_step: int, seconds: float) -> StepResults:
        """Run steps from `first_step` on: at least one, for about `seconds`, and not past the end of the epoch."""
        if self._error:
            raise self._error
        start_time = time.perf_counter()
        remaining_count = self.job.steps_per_epoch - first_step % self.job.steps_per_epoch
        # The first steps run on cold caches, so their speed is no guide and the count grows gradually.
        limits = int(seconds * self._steps_per_second), 4 * self._max_step_count, self.inputs.step_count
        steps = first_step + np.arange(self.ranks.broadcast(max(1, min(*limits, remaining_count))))
        learning_rates = self.job.recipe.compute_learning_rates(steps, len(self.job.indices))
        sample_counts, local_counts = self._write_inputs(steps, learning_rates)
        try:
            self.executor.run(self.program, local_counts, lambda phase: self._exchange(phase, sample_counts))
        except WorkerError as error:
            self._error = RunError(str(error))
        if not (count := self.executor.completed_step_count):
            raise self._error or DivergenceError(first_step)
        elapsed = time.perf_counter() - start_time
        self.seconds += elapsed
        self._steps_per_second, self._max_step_count = count / elapsed, max(count, self._max_step_count)
        loss_sums, correct_counts = self.executor.get_array(self.scores)[:count, :2].T
        return StepResults(
            loss_sums.astype(np.float64), correct_counts.astype(np.int64), sample_counts[:count], learning_rates[:count]
        )

    def measure_batch(self, step: int) -> None:
        """Run the batch of `step` up to the last batch norm, writing only the next running statistics."""
        start_time = time.perf_counter()
        phase_count = 1 + max(
            index
            for index, phase in enumerate(self.program.phases)
            if isinstance(phase, Phase)
            and any(isinstance(c.label, Label) and c.label.name == "statistics" for c in phase.calls)
        )
        sample_counts, batch_sizes = self._write_inputs(np.array([step]), np.zeros(1))
        try:
            self.executor.run(
                self.program, batch_sizes, lambda phase: self._exchange(phase, sample_counts), range(phase_count)
            )
        except WorkerError as error:
            raise RunError(str(error)) from error
        self.seconds += time.perf_counter() - start_time
        if not self.executor.completed_step_count:
            raise DivergenceError(step)

    def _write_inputs(
        self, steps: NDArray[np.int64], learning_rates: NDArray[np.float64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Write the batches of `steps`, all of one epoch. Return their sample counts and executor batch sizes."""
        job, recipe, get_array = self.job, self.job.recipe, self.executor.get_array
        if (epoch := int(steps[0]) // job.steps_per_epoch) != self._epoch:
            self._epoch, self._epoch_key = epoch, recipe.compute_epoch_key(epoch)
            self._order = recipe.shuffle_samples(epoch, len(job.indices))
        starts = steps % job.steps_per_epoch * job.batch_size
        sample_counts = np.minimum(job.batch_size, len(job.indices) - starts)
        group_size = self.inputs.layout.samples_per_group
        first_sample = self.groups.start * group_size
        offsets = np.minimum(first_sample + np.arange(self.inputs.capacity), sample_counts[:, None] - 1)
        samples = self._order[starts[:, None] + offsets]
        rows, local_counts = (
            job.indices[samples],
            np.clip(sample_counts - first_sample, 0, len(self.groups) * group_size),
        )
        labels = None if self.loss.reads_target_values else job.targets[rows]
        keys = compute_sample_keys(self._epoch_key, samples)
        self.inputs.write_samples(
            get_array, job.images.dtype, rows, local_counts, labels, self.loss.class_weights, keys
        )
        if job.crop_sampler:
            self.inputs.write_windows(get_array, job.crop_sampler.select_windows(rows, keys))
        decay_factors = 1 - learning_rates * recipe.optimizer.weight_decay
        with np.errstate(over="ignore"):
            corrections = recipe.optimizer.compute_corrections(steps)
            self.inputs.write_scalars(get_array, StepScalars(sample_counts, learning_rates, decay_factors, corrections))
        return sample_counts, self.inputs.count_lanes(local_counts)

    def _exchange(self, phase: Exchange, sample_counts: NDArray[np.int64]) -> None:
        arrays = [(self.executor.get_array(sums), self.executor.get_array(total)) for sums, total in phase.buffer_pairs]
        self.exchanger.allreduce(
            arrays, self.inputs.layout.count_groups(int(sample_counts[self.executor.completed_step_count]))
        )
