"""Describes a network and its recipe as JSON-compatible data, so that peers can build it without importing partrain."""

from dataclasses import asdict

from partrain.ir.graph import INPUT, OUTPUT
from partrain.ops.linear import LinearLayer
from partrain.ops.pooling import Pool


def describe_layer(node):
    """Return the op name, index, (channel, height, width) shapes and attributes of the layer `node`."""
    op, shape = node.op, node.input_shape
    description = {
        "op": op.keyword,
        "index": node.layer_index,
        "input": tuple(shape),
        "output": tuple(node.output_shape),
    }
    if not isinstance(op, LinearLayer | Pool):
        return description | asdict(op)
    axes = (op.to_convolution(shape) if op.keyword == "dense" else op).get_axes(shape)
    description |= {"kernel": tuple(axis.kernel_size for axis in axes), "stride": tuple(axis.stride for axis in axes)}
    if isinstance(op, LinearLayer):
        # (before, after) for height and width. Peers are fastest with symmetric padding, so it is preferred.
        pads = [(axis.padding, max(axis.padding, axis.used_input_size - axis.input_size)) for axis in axes]
        description |= {"pads": pads, "bias": op.bias, "rate": op.rate, "bias_rate": op.bias_rate}
    return description


def describe_chain(graph, start, end):
    """Return the layers from the value `start` to the value `end`. A residual block contains its layers."""
    layers = []
    while end != start:
        node = graph.nodes_by_name[end]
        description, end = describe_layer(node), node.inputs[-1]
        if node.op.keyword == "add":
            description |= {"op": "residual", "layers": describe_chain(graph, end, node.inputs[0])}
        layers.insert(0, description)
    return layers


def describe_job(graph, loss, recipe):
    """Return the layers of `network`, and the hyperparameters in `loss` and `recipe`, as one dictionary."""
    return {
        "layers": describe_chain(graph, INPUT, graph.outputs[OUTPUT]),
        "input": tuple(graph.input_shape),
        "classes": graph.output_shape.size,
        "parameters": graph.parameter_count,
        "loss": loss.function,
        "smoothing": loss.label_smoothing,
        "optimizer": type(recipe.optimizer).__name__.lower(),
        **asdict(recipe.optimizer),
        "lr": recipe.learning_rate,
        "schedule": recipe.schedule,
        "batch_size": recipe.batch_size,
        "epochs": recipe.epoch_count,
    }
