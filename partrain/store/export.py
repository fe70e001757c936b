"""A checkpoint as an ONNX model, from raw values to the model's outputs. Each layer adds its own nodes."""

import json

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from partrain.errors import InputError
from partrain.ir.graph import INPUT, OUTPUT
from partrain.ir.node import Layer
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.store.checkpoint import Checkpoint

OPSET = 20
MAX_BYTES = 2_000_000_000
"""A protocol buffer holds at most 2 GiB."""


def build_onnx_model(checkpoint: Checkpoint) -> ModelProto:
    """Return the model with the input `images`, (N, channels, height, width), and the output `outputs`."""
    graph, builder = checkpoint.graph, OnnxBuilder(checkpoint.weights)
    if (size := sum(values.nbytes for values in checkpoint.weights.values())) > MAX_BYTES:
        raise InputError(f"The weights take {size / 1e9:.1f} GB, but an ONNX file holds 2. Train a smaller model.")
    mean, std = (builder.add_constant(values.reshape(-1, 1, 1)) for values in (checkpoint.mean, checkpoint.std))
    values = {INPUT: builder.add_node("Div", builder.add_node("Sub", "images", mean), std)}
    for node in graph.nodes:
        assert isinstance(node.op, Layer)
        values[node.name] = node.op.export_onnx(builder, node, *(values[name] for name in node.inputs))
    output = values[graph.outputs[OUTPUT]]
    output = builder.flatten(output) if len(checkpoint.output_shape) == 1 else output
    if scaling := checkpoint.target_scaling:
        shape = (-1,) if len(checkpoint.output_shape) == 1 else (-1, 1, 1)
        output = builder.add_node("Mul", output, builder.add_constant(scaling.std.reshape(shape)))
        builder.add_node("Add", output, builder.add_constant(scaling.mean.reshape(shape)))
    if checkpoint.loss.activation != "identity":
        if checkpoint.temperature:
            output = builder.add_node("Div", output, builder.add_constant(checkpoint.temperature))
        if checkpoint.loss.activation == "softmax":
            builder.add_node("Softmax", output, axis=1)
        else:
            builder.add_node("Sigmoid", output)
    builder.nodes[-1] = builder.nodes[-1]._replace(output="outputs")

    onnx_graph = helper.make_graph(
        [helper.make_node(node.operator, node.inputs, [node.output], **node.attributes) for node in builder.nodes],
        "partrain",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["N", *graph.input_shape])],
        [helper.make_tensor_value_info("outputs", TensorProto.FLOAT, ["N", *checkpoint.output_shape])],
        [numpy_helper.from_array(array, name) for name, array in builder.constants.items()],
    )
    model = helper.make_model_gen_version(
        onnx_graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="partrain"
    )
    metadata = {
        "classes": json.dumps(checkpoint.classes),
        "image_rule": checkpoint.preparation.image_rule,
        "model": str(graph),
        "weights_sha256": checkpoint.weights_sha256,
    }
    if checkpoint.thresholds:
        metadata["thresholds"] = json.dumps(checkpoint.thresholds)
    if mask_format := checkpoint.preparation.mask_format:
        metadata["image_rule"] = (
            f"Do not resize. Cut the image into overlapping tiles of {graph.input_shape}, repeating its edge if it is "
            f"smaller. Values are those of a {checkpoint.preparation.depth}-bit image."
        )
        metadata["mask_values"] = json.dumps(mask_format.to_values(np.arange(len(checkpoint.classes))).tolist())
    helper.set_model_props(model, metadata)
    return model
