"""A model compiled for this processor, with its weights and its workers."""

import collections
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partrain.engine.compilation import CompiledModel, CompileRequest, TrainingSpec, compile_graph
from partrain.engine.startup import translate_startup_errors
from partrain.engine.trainer import StepResults, Trainer, TrainingJob
from partrain.errors import RunError
from partrain.ir.graph import Graph
from partrain.ir.parameters import Weights
from partrain.ops.batch_norm import BatchNorm
from partrain.ops.loss import Loss
from partrain.ops.resampling import TakeWindow
from partrain_workers import system
from partrain_workers.cache import CompilationCache
from partrain_workers.exchange import get_rank_range
from partrain_workers.executor import Executor
from partrain_workers.process import PrestartedWorkers
from partrain_workers.ranks import Ranks
from partrain_workers.target import LANES, Target
from partrain_workers.worker_pool import WorkerError

WORKER_STARTUP_INSTRUCTION_COUNT = 2 * 10**9
"""The number of instructions that take about as long as starting a worker."""

_CACHE = CompilationCache(Path(__file__).parents[1])


class ProfileRow(NamedTuple):
    """The time that all workers together spent in one kind of call."""

    layer_index: int | None
    name: str
    seconds: float


def _compile_with_cache(request: CompileRequest) -> CompiledModel:
    # The cache key does not cover the source of a layer that a user has defined.
    if all(type(node.op).__module__.startswith("partrain.") for node in request.graph.nodes):
        return _CACHE.get_or_create(repr(request), lambda: compile_graph(request))
    return compile_graph(request)


class Engine:
    """Runs inference and, given a `job`, training.

    Images have the shape (N, channels, height, width) and the dtype uint8, uint16 or float32; the model sees
    (raw - mean) / std. Targets are int32 class indices, or `loss.target_dtype` in the shape of the output.
    Without a `loss`, `evaluate` gives the last activation. Under MPI, `train` and `evaluate` are collective:
    all ranks call them with the same arguments, and get the same result.

    Without a `worker_count` there are as many workers as help; they are taken from `prestarted_workers` first. `notify`
    receives one-line notices. `guarded` puts a guard page after every tensor. Raises InputError if memory is short.
    """

    def __init__(
        self,
        graph: Graph,
        loss: Loss | None,
        mean: ArrayLike,
        std: ArrayLike,
        job: TrainingJob | None = None,
        *,
        worker_count: int | None = None,
        notify: Callable[[str], None] = lambda _: None,
        ranks: Ranks | None = None,
        prestarted_workers: PrestartedWorkers | None = None,
        target: Target | None = None,
        guarded: bool = False,
    ) -> None:
        self.graph = graph
        self.ranks = ranks = ranks or Ranks()
        spec, external_arrays = None, []
        if job:
            recipe = job.recipe
            spec = TrainingSpec(
                recipe.optimizer,
                (TakeWindow(), *recipe.augmentations) if job.crop_sampler else recipe.augmentations,
                job.batch_size,
                job.get_groups(graph.layout, ranks),
                ranks.size > 1,
            )
            external_arrays = [job.images, job.targets] if loss and loss.reads_target_values else [job.images]
        # More running processes than cores would only preempt each other in the middle of work items.
        core_count = system.count_cores()
        slot_count = min(worker_count, max(2, core_count)) if worker_count else core_count
        request = CompileRequest(graph, loss, spec, worker_count, slot_count, target or Target.get_default(), guarded)
        # Python holds copies of the weights and moments while it saves them.
        moment_count = (
            len(spec.optimizer.moment_names) * sum(map(math.prod, graph.trainable_shapes.values())) if spec else 0
        )
        reserved_bytes = 8 * (graph.parameter_count + moment_count)
        with translate_startup_errors("Lower --batch-size or --workers, reduce --shape, or use fewer channels."):
            system.require_memory(
                reserved_bytes + 4 * graph.layout.samples_per_group * max(node.input_shape.size for node in graph.nodes)
            )
            self.state, self.evaluator, training, executable = _compile_with_cache(request)
            self.executor = Executor(executable, external_arrays, reserved_bytes=reserved_bytes, notify=notify)
        self.state.write_normalization(self.executor.get_array, mean, std)
        self.set_temperature(1)
        self.trainer = Trainer(job, training, self.executor, ranks) if job and training else None
        self.worker_count, self.slot_count = executable.worker_count, executable.slot_count
        self._instruction_count, self._is_prepared = 0, False
        self._constant_weights: Weights = {}
        if worker_count or prestarted_workers:
            self.executor.prestarted_workers = prestarted_workers or PrestartedWorkers()
        if prestarted_workers:
            prestarted_workers.keep(self.worker_count - 1)
        if job and self.trainer:
            self._expect_work(self.trainer.program.instruction_count * job.recipe.epoch_count * job.steps_per_epoch)
            if notice := self._describe_idle_workers(self.trainer, worker_count or core_count):
                notify(notice)

    def _describe_idle_workers(self, trainer: Trainer, worker_count: int) -> str | None:
        group_count = len(trainer.groups)
        if group_count >= worker_count:
            return None
        part_count = max(phase.part_count for phase in trainer.program.compute_phases if not phase.per_batch)
        if group_count * part_count < worker_count:
            effect = f"leaves {worker_count - group_count * part_count} of {worker_count} workers idle"
        else:
            effect = f"leaves {worker_count - group_count} of {worker_count} workers idle except in its large layers"
        full_size = self.graph.layout.samples_per_group * worker_count * self.ranks.size
        return f"A batch of {trainer.job.batch_size} {effect}; --batch-size {full_size} would use them all."

    def _expect_work(self, instruction_count: int) -> None:
        """Start workers and request huge pages once past and announced work is enough to repay the time they take."""
        if self._instruction_count < WORKER_STARTUP_INSTRUCTION_COUNT <= self._instruction_count + instruction_count:
            self.executor.prestarted_workers = self.executor.prestarted_workers or PrestartedWorkers()
            self.executor.arena.use_huge_pages()
        self._instruction_count += instruction_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers."""
        self.executor.pool.stop_workers()

    def write_weights(self, weights: Weights, moments: dict[str, Weights] | None = None) -> None:
        """Set the tensors that `weights` contains, and the optimizer's state: `moments`, or zeros."""
        self._is_prepared = False
        self.state.weights.write(self.executor.get_array, weights)
        self._constant_weights |= {name: weights[name] for name in weights.keys() - set(self.state.mutable_names)}
        for name, tensors in self.state.moments.items():
            zeros = {key: np.broadcast_to(np.float32(0), shape) for key, shape in tensors.shapes.items()}
            tensors.write(self.executor.get_array, moments[name] if moments else zeros)

    def read_weights(self) -> Weights:
        """Return all tensors. Those that training changes are copies; the others are as `write_weights` got them."""
        weights = self._constant_weights | self.state.weights.read(self.executor.get_array, self.state.mutable_names)
        return {name: weights[name] for name in self.state.weights}

    def set_temperature(self, temperature: float) -> None:
        """Make `evaluate` divide the logits by `temperature` before the softmax."""
        self.executor.get_array(self.state.logit_scale)[:] = 1 / temperature

    def estimate_running_statistics(self, first_step: int, batch_count: int) -> None:
        """Set the trainable running statistics to their mean over `batch_count` batches from `first_step` on.

        It skips an epoch's short last batch, and changes nothing else. Under MPI it is collective.
        """
        assert self.trainer is not None
        job, get_array, sums = self.trainer.job, self.executor.get_array, {}
        for node in self.graph.nodes:
            for name, parameter in node.parameters.items():
                if parameter.is_statistic and node.get_tensor_name(name) in self.state.mutable_names:
                    assert isinstance(node.op, BatchNorm)
                    # Over a single value there are no statistics, and the step leaves them unchanged.
                    if job.batch_size * node.input_shape.size > node.input_shape.channels:
                        buffer = self.state.weights[node.get_tensor_name(name)].buffer
                        sums[buffer] = np.zeros(buffer.size), node.op.momentum, get_array(buffer).copy()
        self._is_prepared = False
        full_count = len(job.indices) // job.batch_size
        steps = (step for step in itertools.count(first_step) if step % job.steps_per_epoch < full_count)
        try:
            for buffer in sums:
                # A running value of 0 becomes momentum times the batch's value.
                get_array(buffer)[:] = 0
            for step in itertools.islice(steps, batch_count if sums else 0):
                self.trainer.measure_batch(step)
                for buffer, (total, momentum, _) in sums.items():
                    total += get_array(buffer.next_buffer) / momentum
        except BaseException:
            for buffer, (_, _, previous) in sums.items():
                get_array(buffer)[:] = previous
            raise
        for buffer, (total, _, _) in sums.items():
            get_array(buffer)[:] = total / batch_count

    def read_moments(self) -> dict[str, Weights]:
        """Return a copy of the optimizer's state, by moment name."""
        return {name: tensors.read(self.executor.get_array) for name, tensors in self.state.moments.items()}

    def train(self, first_step: int, seconds: float = 0.03) -> StepResults:
        """Run steps from `first_step` on: at least one, for about `seconds`, and not past the end of the epoch.

        A step that fails changes nothing. The steps before it are returned, and the next call raises RunError.
        """
        assert self.trainer is not None
        self._is_prepared = False
        return self.trainer.train(first_step, seconds)

    def evaluate(
        self,
        images: NDArray[Any],
        indices: NDArray[np.int64] | None = None,
        targets: NDArray[Any] | None = None,
        tick: Callable[[int], None] = lambda _: None,
    ) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """Return the outputs of the samples `indices` (default: all) and, given `targets`, their plain losses."""
        indices = np.arange(len(images)) if indices is None else indices
        own = get_rank_range(len(indices), self.ranks.rank, self.ranks.size)
        evaluator = self.evaluator
        self._expect_work(
            evaluator.program.instruction_count
            * self.graph.layout.count_groups(len(own))
            // evaluator.inputs.group_count
        )
        chunks, done_count = [], 0
        try:
            if not self._is_prepared:
                evaluator.prepare(self.executor)
                self._is_prepared = True
            for chunk in evaluator.iterate_chunks(self.executor, images, indices[own.start : own.stop], targets):
                chunks.append(chunk)
                tick(done_count := done_count + len(chunk[0]))
        except WorkerError as error:
            raise RunError(str(error)) from error
        chunks = [chunk for rank_chunks in self.ranks.gather(chunks) for chunk in rank_chunks]
        outputs, losses = (np.concatenate(arrays) for arrays in zip(*chunks, strict=True))
        return outputs, None if targets is None else losses

    @property
    def worker_pids(self) -> list[int]:
        """The process ids, the master's first."""
        return [os.getpid(), *self.executor.pool.pids]

    @property
    def worker_sample_counts(self) -> list[int]:
        """The number of training samples that each worker has computed."""
        lane_counts = self.executor.get_sample_counts(self.trainer.program) if self.trainer else [0] * self.worker_count
        # Workers that share a sample's lanes get fractions of it. Rounding the running total preserves the sum.
        totals = np.cumsum([0, *lane_counts]) * self.graph.layout.samples_per_group // LANES
        return [int(count) for count in np.diff(totals)]

    @property
    def worker_seconds(self) -> list[float]:
        """The time that each worker has spent in training or, without a job, in inference."""
        _, seconds = self.executor.get_call_seconds((self.trainer or self.evaluator).program)
        return [float(total) for total in seconds.sum(axis=1)]

    @property
    def exchange_seconds(self) -> float:
        """The time that this rank has spent exchanging sums."""
        return self.trainer.exchanger.seconds if self.trainer else 0

    @property
    def exchange_bytes(self) -> int:
        """The number of bytes that this rank has sent."""
        return self.trainer.exchanger.bytes_sent if self.trainer else 0

    def get_profile(self) -> list[ProfileRow]:
        """Return where the time of training has gone. A fused loop counts under its first layer."""
        assert self.trainer is not None
        labels, seconds = self.executor.get_call_seconds(self.trainer.program)
        totals: dict[Any, float] = collections.defaultdict(float)
        for label, call_seconds in zip(labels, seconds.sum(axis=0).tolist(), strict=True):
            totals[label] += call_seconds
        if self.ranks.size > 1:
            totals[None, "exchange"] = self.exchange_seconds
        totals[None, "waiting"] = max(0, self.trainer.seconds * self.slot_count - sum(totals.values()))
        return [ProfileRow(layer_index, name, total) for (layer_index, name), total in totals.items()]
