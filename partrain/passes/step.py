"""Turns a model into a step: the nodes that load its input and compute its loss."""

from collections.abc import Sequence

from partrain.errors import InputError
from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ir.node import Op
from partrain.kernels.layouts import SAMPLE_LANES, Layout
from partrain.ops.augmentation import Augmentation, Flip
from partrain.ops.gather import GatherImages, GatherTargets
from partrain.ops.layout_conversion import ToSampleLanes
from partrain.ops.loss import Loss
from partrain.ops.pixel_loss import PixelSoftmax
from partrain.ops.resampling import Resample, Resampling, TakeWindow

LOSS = "step.loss"
"""The name of the loss node."""
SCORES = "scores"
"""The key in `Graph.outputs` of the losses and the counts of correct predictions."""


def enable_training(graph: Graph) -> Graph:
    """Make dropout random, and batch norm use the batch's statistics, in the layers that are not frozen."""
    builder = GraphBuilder(graph.input_shape)
    for node in graph.nodes:
        builder.copy(node, op=node.op if node.is_frozen else node.op.get_training_op(node))
    return builder.build(graph.outputs)


def attach_input(graph: Graph, augmentations: Sequence[Augmentation] = ()) -> Graph:
    """Put the gather and `augmentations` before the model."""
    builder = GraphBuilder(graph.input_shape)
    builder.replacements[INPUT] = _add_gather(builder, "images", GatherImages(graph.input_shape), augmentations)
    for node in graph.nodes:
        builder.copy(node)
    return builder.build(graph.outputs)


def attach_loss(graph: Graph, loss: Loss, layout: Layout, augmentations: Sequence[Augmentation] = ()) -> Graph:
    """Put `loss` after the model. Targets that are images get the geometric ones of the input's `augmentations`.

    Outside training, a dense `loss` gives only the probabilities, because it is computed after tiles are blended.
    """
    builder = GraphBuilder.extend(graph)
    inputs, shape = [graph.outputs[OUTPUT]], graph.output_shape
    if loss.is_dense:
        if TakeWindow() not in augmentations:
            return append_op(graph, PixelSoftmax())
        gather = GatherTargets(shape._replace(channels=1), loss.target_dtype)
        resample = Resample(gather, tuple(op for op in augmentations if op.is_geometric), is_mask=True)
        inputs.append(builder.add("step.masks", resample, ()))
    elif layout != SAMPLE_LANES:
        inputs = [builder.add("step.sample_lanes", ToSampleLanes(), inputs)]
    if loss.reads_target_values and not loss.is_dense:
        geometric = [op for op in augmentations if op.is_geometric and shape[1:] != (1, 1)]
        if shape[1:] != graph.input_shape[1:] and (unsupported := [op for op in geometric if not isinstance(op, Flip)]):
            raise InputError(
                f"--augment {unsupported[0]} cannot move targets of {shape} with images of {graph.input_shape}, whose "
                "height and width differ. Remove it, or use targets of the images' size."
            )
        inputs.append(_add_gather(builder, "targets", GatherTargets(shape, loss.target_dtype), geometric))
    builder.add(LOSS, loss, inputs)
    return builder.build({**graph.outputs, OUTPUT: LOSS, SCORES: f"{LOSS}:scores"})


def append_op(graph: Graph, op: Op, role: str = OUTPUT) -> Graph:
    """Apply `op` to the result `role`."""
    builder = GraphBuilder.extend(graph)
    return builder.build({**graph.outputs, role: builder.add(f"step.{role}", op, [graph.outputs[role]])})


def _add_gather(builder: GraphBuilder, name: str, gather: GatherImages, augmentations: Sequence[Augmentation]) -> str:
    has_window = TakeWindow() in augmentations
    resamplings = tuple(op for op in augmentations if isinstance(op, Resampling) or (has_window and op.is_geometric))
    sources = [builder.add(f"step.{name}.resample", Resample(gather, resamplings), ())] if resamplings else []
    value = builder.add(f"step.{name}", gather, sources)
    for augmentation in (op for op in augmentations if op not in resamplings):
        value = builder.add(f"step.{name}.{augmentation.keyword}", augmentation, [value])
    return value
