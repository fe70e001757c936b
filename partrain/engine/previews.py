"""Values that exist only inside a training step, computed for a few samples so that they can be shown."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.engine.compilation import link_programs
from partrain.engine.evaluator import create_inference_inputs, write_chunk
from partrain.engine.startup import translate_startup_errors
from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ir.node import Node
from partrain.ir.parameters import Weights
from partrain.kernels.model_state import ModelState
from partrain.kernels.program_builder import ProgramBuilder
from partrain.kernels.rng import compute_sample_keys
from partrain.ops.augmentation import Augmentation
from partrain.ops.loss import Loss
from partrain.ops.storage import Store
from partrain.passes.fusion import fuse_nodes
from partrain.passes.gradients import GRADIENT
from partrain.passes.lowering import lower_graph
from partrain.passes.pipelines import Pass, apply_passes, get_watch_name, list_gradient_passes
from partrain.passes.step import attach_input
from partrain.shapes import Shape
from partrain_workers.executor import Executor
from partrain_workers.target import Target

type FloatArray = NDArray[np.float32]


def augment_images(
    images: NDArray[Any], mean: FloatArray, std: FloatArray, augmentations: Sequence[Augmentation]
) -> FloatArray:
    """Return the raw `images` (samples, channels, height, width) after one draw each of `augmentations`, in raw units.

    The kernels are those of training, which normalizes by `mean` and `std` (channels,).
    """
    builder = GraphBuilder(Shape(*images.shape[1:]))
    graph = builder.build({OUTPUT: builder.add("augmented", Store(persistent=True), [INPUT])})
    passes: list[Pass] = [partial(attach_input, augmentations=augmentations), fuse_nodes]
    [normalized] = _run_batch(graph, passes, {OUTPUT: graph.input_shape}, mean, std, {}, images)
    return normalized * std[:, None, None] + mean[:, None, None]


def trace_selected_layers(
    graph: Graph,
    layers: Sequence[Node],
    loss: Loss,
    mean: FloatArray,
    std: FloatArray,
    weights: Weights,
    images: NDArray[Any],
    targets: NDArray[Any],
) -> list[tuple[FloatArray, FloatArray]]:
    """Return the activation of each of `layers` of `graph` and its gradient, both (samples, channels, height, width).

    Unlike `trace_layers`, whose parameters these are, it fuses the other layers and computes no weight gradient.
    """
    watched = {get_watch_name(node.name): node.output_shape for node in layers}
    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        builder.copy(node, is_frozen=True)
        if (name := get_watch_name(node.name)) in watched:
            builder.replacements[node.name] = builder.add(name, Store(persistent=True), [node.name])
    passes = list_gradient_passes(graph.layout, loss, watched)
    graph = replace(builder.build({**graph.outputs, **{name: name for name in watched}}), layout=graph.layout)
    shapes = {prefix + name: shape for name, shape in watched.items() for prefix in ("", GRADIENT)}
    tensors = _run_batch(graph, passes, shapes, mean, std, weights, images, loss, targets)
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def _run_batch(
    graph: Graph,
    passes: Sequence[Pass],
    result_shapes: dict[str, Shape],
    mean: FloatArray,
    std: FloatArray,
    weights: Weights,
    images: NDArray[Any],
    loss: Loss | None = None,
    targets: NDArray[Any] | None = None,
) -> list[FloatArray]:
    """Compile `graph` through `passes`, run it on `images`, and return the results that `result_shapes` names."""
    sample_count, state = len(images), ModelState(graph.tensor_shapes, graph.input_shape.channels)
    inputs = create_inference_inputs(graph, graph.layout.count_groups(sample_count))
    builder = ProgramBuilder(state, inputs, Target.get_default())
    results = lower_graph(apply_passes(graph, passes), builder)
    program = builder.build(1, updates_state=False)
    with translate_startup_errors("Use a model with a smaller --shape."):
        executor = Executor(link_programs([(builder, program)], 1, 1, guarded=False))
    state.write_normalization(executor.get_array, mean, std)
    state.weights.write(executor.get_array, weights)
    write_chunk(executor, inputs, loss, images, targets, np.arange(sample_count))
    keys = compute_sample_keys(0, np.arange(inputs.capacity))
    executor.get_array(inputs.random_keys)[0] = keys.reshape(inputs.group_count, -1)
    executor.run(program, inputs.count_lanes(np.array([sample_count])))
    tensors = ((results[role].stored, shape) for role, shape in result_shapes.items())
    return [
        graph.layout.unpack(tensor, executor.get_array(tensor.buffer), shape)[:sample_count]
        for tensor, shape in tensors
    ]
