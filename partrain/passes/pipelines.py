"""The passes that derive each kind of step from a model, in order."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from partrain.ir.graph import Graph, GraphBuilder
from partrain.kernels.layouts import CHANNEL_LANES, Layout
from partrain.ops.augmentation import Augmentation
from partrain.ops.loss import ApplyTemperature, Loss, SumScores
from partrain.ops.optimizers import Optimizer
from partrain.ops.storage import Store
from partrain.ops.update import StoreGradient, Update
from partrain.passes.algorithms import decompose_layers, select_algorithms
from partrain.passes.biases import drop_zero_bias_gradients
from partrain.passes.fusion import fuse_nodes
from partrain.passes.gradients import build_gradients, eliminate_dead_nodes
from partrain.passes.pooling import crop_convolutions, hoist_average_pools, hoist_pools
from partrain.passes.recomputation import recompute_activations
from partrain.passes.step import SCORES, append_op, attach_input, attach_loss, enable_training

type Pass = Callable[[Graph], Graph]


def apply_passes(graph: Graph, passes: Sequence[Pass]) -> Graph:
    """Return `graph` after each of `passes` in turn."""
    return functools.reduce(lambda current, apply: apply(current), passes, graph)


def list_inference_passes(layout: Layout, loss: Loss | None) -> list[Pass]:
    """Return the passes for a forward pass.

    Its results are the outputs and each sample's plain loss or, without a `loss`, the last activation.
    """
    passes: list[Pass] = [
        decompose_layers,
        hoist_pools,
        *[hoist_average_pools] * (layout == CHANNEL_LANES and not layout.has_sample_order),
        crop_convolutions,
        partial(select_algorithms, layout=layout),
        attach_input,
    ]
    if loss is None:
        passes.append(partial(append_op, op=Store(persistent=True)))
    else:
        passes += [partial(append_op, op=ApplyTemperature())] * (loss.function == "cross-entropy")
        passes.append(partial(attach_loss, loss=replace(loss, label_smoothing=0.0, class_weights=None), layout=layout))
    return [*passes, fuse_nodes]


def list_training_passes(
    layout: Layout, loss: Loss, optimizer: Optimizer, augmentations: Sequence[Augmentation] = ()
) -> list[Pass]:
    """Return the passes for a training step, whose results are the updates and the batch's scores."""
    return [
        decompose_layers,
        hoist_pools,
        *[hoist_average_pools] * (layout == CHANNEL_LANES),
        enable_training,
        crop_convolutions,
        partial(select_algorithms, layout=layout),
        partial(attach_input, augmentations=augmentations),
        partial(attach_loss, loss=loss, layout=layout, augmentations=augmentations),
        partial(append_op, op=SumScores(), role=SCORES),
        partial(build_gradients, create_consumer=partial(Update, optimizer=optimizer)),
        drop_zero_bias_gradients,
        eliminate_dead_nodes,
        *[recompute_activations] * (layout == CHANNEL_LANES),
        partial(fuse_nodes, recomputes=layout == CHANNEL_LANES),
    ]


def list_trace_passes(model: Graph, loss: Loss) -> list[Pass]:
    """Return the passes that compute `model` as written, and keep each layer's activation and gradients."""
    watched_names = [get_watch_name(node.name) for node in model.nodes]
    return [_watch_layers, *list_gradient_passes(model.layout, loss, watched_names)]


def list_gradient_passes(layout: Layout, loss: Loss, watched_names: Collection[str]) -> list[Pass]:
    """Return the passes that keep the gradients of the trainable parameters and of the nodes `watched_names`."""
    return [
        decompose_layers,
        partial(select_algorithms, layout=layout),
        attach_input,
        partial(attach_loss, loss=loss, layout=layout),
        partial(build_gradients, create_consumer=lambda name, _: StoreGradient(name), watched_names=watched_names),
        eliminate_dead_nodes,
        fuse_nodes,
    ]


def get_watch_name(node_name: str) -> str:
    """Return the key in a trace's `Graph.outputs` of the activation of the layer `node_name`."""
    return f"{node_name}.watch"


def _watch_layers(graph: Graph) -> Graph:
    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        watch = builder.add(get_watch_name(node.name), Store(persistent=True), [builder.copy(node, is_frozen=False)])
        builder.replacements[node.name] = watch
    return builder.build({**graph.outputs, **{watch: watch for watch in builder.replacements.values()}})
