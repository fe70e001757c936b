"""From a model to an executable: passes, lowering, memory planning and native code."""

from collections.abc import Sequence
from typing import NamedTuple

from partrain.engine.evaluator import Evaluator, create_inference_inputs
from partrain.engine.trainer import TrainingProgram
from partrain.ir.graph import OUTPUT, Graph
from partrain.kernels.model_state import ModelState
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.step_inputs import StepInputs
from partrain.ops.augmentation import Augmentation
from partrain.ops.loss import Loss
from partrain.ops.optimizers import Optimizer
from partrain.passes.lowering import lower_graph
from partrain.passes.pipelines import apply_passes, list_inference_passes, list_training_passes
from partrain.passes.step import SCORES
from partrain_workers.buffers import ExternalBuffer
from partrain_workers.exchange import find_subtrees
from partrain_workers.executable import Executable
from partrain_workers.program import Program
from partrain_workers.protocol import MAX_STEPS
from partrain_workers.target import LANES, Target

_MAX_BUFFERED_SAMPLE_COUNT = 2**16
"""Of all the steps that run between two returns to Python."""
_MIN_CHUNK_SIZE = 8
"""The samples of one worker in a step of inference."""


class TrainingSpec(NamedTuple):
    """The part of a recipe that is compiled in."""

    optimizer: Optimizer
    augmentations: tuple[Augmentation, ...]
    batch_size: int
    groups: range
    """The groups of each batch that this rank computes."""
    is_distributed: bool


class CompileRequest(NamedTuple):
    """All that determines a CompiledModel. Without a `worker_count`, there are as many as training has work for."""

    graph: Graph
    loss: Loss | None
    training: TrainingSpec | None
    worker_count: int | None
    slot_count: int
    target: Target
    guarded: bool


class CompiledModel(NamedTuple):
    """Plain data, so that the cache can hold it."""

    state: ModelState
    evaluator: Evaluator
    training: TrainingProgram | None
    executable: Executable


def compile_graph(request: CompileRequest) -> CompiledModel:
    """Compile the inference step and, if requested, the training step. They share one state."""
    graph, spec, slot_count = request.graph, request.training, request.slot_count
    programs, training = [], None
    if spec:
        shapes, moment_names = graph.tensor_shapes, spec.optimizer.moment_names
        mutable_names, trainable_names = list(graph.mutable_shapes), list(graph.trainable_shapes)
        state = ModelState(shapes, graph.input_shape.channels, mutable_names, trainable_names, moment_names)
        builder, training = _lower_training(request, spec, state)
        programs.append((builder, training.program))
        slot_count = slot_count if request.worker_count else min(slot_count, training.program.max_work_item_count)
    else:
        state = ModelState(graph.tensor_shapes, graph.input_shape.channels)

    # A chunk is a few hundredths of a second of work, unless its samples would take more than a few megabytes.
    # Workers wait for each other after a chunk, so it has several samples for each even if they are slow.
    chunk_size = max(_MIN_CHUNK_SIZE, 6 * 10**9 // graph.flop_count)
    chunk_size = min(chunk_size, 2**21 // (graph.input_shape.size + graph.output_shape.size))
    inputs = create_inference_inputs(graph, slot_count * max(1, min(64, chunk_size // graph.layout.samples_per_group)))
    builder = ProgramBuilder(state, inputs, request.target)
    results = lower_graph(apply_passes(graph, list_inference_passes(graph.layout, request.loss)), builder)
    builder.persist_preparation()
    program = builder.build(slot_count, updates_state=False)
    can_share_sample = graph.layout.samples_per_group == 1 < slot_count
    latency_program = builder.build_single_group(slot_count) if can_share_sample else None
    outputs, scores = results[OUTPUT].stored, results.get(SCORES)
    evaluator = Evaluator(inputs, request.loss, program, latency_program, outputs, graph.output_shape, scores)
    programs += [(builder, each) for each in (program, latency_program) if each]
    executable = link_programs(programs, request.worker_count or slot_count, slot_count, guarded=request.guarded)
    return CompiledModel(state, evaluator, training, executable)


def _lower_training(
    request: CompileRequest, spec: TrainingSpec, state: ModelState
) -> tuple[ProgramBuilder, TrainingProgram]:
    assert request.loss is not None
    group_count, first = max(1, len(spec.groups)), spec.groups.start
    step_count = max(1, min(MAX_STEPS, _MAX_BUFFERED_SAMPLE_COUNT // (group_count * LANES)))
    inputs = StepInputs(request.graph.layout, group_count, step_count, ExternalBuffer(0), ExternalBuffer(1))
    subtrees = [
        range(subtree.start - first, subtree.stop - first)
        for subtree in find_subtrees(spec.groups, inputs.layout.groups_per_leaf)
    ]
    builder = ProgramBuilder(
        state,
        inputs,
        request.target,
        batch_size=spec.batch_size,
        slot_count=request.slot_count,
        subtrees=subtrees if spec.is_distributed else None,
    )
    step = apply_passes(
        request.graph, list_training_passes(request.graph.layout, request.loss, spec.optimizer, spec.augmentations)
    )
    scores = lower_graph(step, builder)[SCORES]
    return builder, TrainingProgram(inputs, request.loss, builder.build(request.slot_count, updates_state=True), scores)


def link_programs(
    programs: Sequence[tuple[ProgramBuilder, Program]], worker_count: int, slot_count: int, *, guarded: bool
) -> Executable:
    """Plan the memory of `programs`, whose builders share one state, and compile their functions."""
    builders = [builder for builder, _ in programs]
    state = builders[0].state
    return Executable(
        [program for _, program in programs],
        {symbol: source for builder in builders for symbol, source in builder.sources.items()},
        builders[0].target,
        persistent_buffers=[*state.buffers, *(buffer for builder in builders for buffer in builder.inputs.buffers)],
        halt_flag=state.halt_flag,
        worker_count=worker_count,
        slot_count=slot_count,
        guarded=guarded,
    )
