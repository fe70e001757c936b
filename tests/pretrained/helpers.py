"""Runs a graph without compiling it, and writes small model files."""

import json

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from partrain.engine.engine import Engine
from partrain.ir.graph import INPUT, OUTPUT
from partrain.ir.onnx_builder import OnnxBuilder
from partrain.ops.loss import ClassificationLoss


def create_onnx_model(nodes, constants, input_shape, opset=20):
    """Return a model with the input `images`, whose output is that of the last of `nodes`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["N", *input_shape])],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["N", "outputs"])],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def run_onnx(model, images):
    """Return the first output of `model`, a ModelProto or a path, in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(getattr(model, "SerializeToString", lambda: model)(), options)
    return session.run(None, {session.get_inputs()[0].name: images})[0]


def run_graph(graph, weights, images):
    """Return the flattened outputs of `graph` for normalized `images`, from each layer's ONNX form."""
    builder, values = OnnxBuilder(weights), {INPUT: "images"}
    for node in graph.nodes:
        values[node.name] = node.op.export_onnx(builder, node, *(values[name] for name in node.inputs))
    builder.add_node("Flatten", values[graph.outputs[OUTPUT]])
    nodes = [helper.make_node(node.operator, node.inputs, [node.output], **node.attributes) for node in builder.nodes]
    return run_onnx(create_onnx_model(nodes, builder.constants, graph.input_shape), images)


def compute_probabilities(model, raw_images):
    """Return the outputs of the PretrainedModel `model` from partrain's compiled kernels."""
    with Engine(model.graph, ClassificationLoss(), model.mean, model.std, worker_count=1) as engine:
        engine.write_weights(model.weights)
        return engine.evaluate(raw_images)[0].reshape(len(raw_images), -1)


def create_images(shape, count=2):
    """Return noise with an offset per image and channel, which survives a global pool."""
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, *shape), np.float32) + rng.uniform(-1, 1, (count, shape[0], 1, 1)).astype("f4")


def assert_close(actual, expected, tolerance=1e-4):
    """Assert equality within `tolerance` of the largest value, for outputs that must depend on the image."""
    scale = np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 10 * tolerance * scale
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def create_tiny_tensors(class_count=3):
    """Return the tensors of the ConvNeXt of `write_tiny_model`, which has one block of 8 channels per stage."""
    shapes = {"stem.0": (8, 3, 4, 4), "stem.1": (8,), "head.norm": (8,), "head.fc": (class_count, 8)}
    for index in range(4):
        block = f"stages.{index}.blocks.0"
        shapes |= {f"{block}.conv_dw": (8, 1, 7, 7), f"{block}.norm": (8,)}
        shapes |= {f"{block}.mlp.fc1": (32, 8), f"{block}.mlp.fc2": (8, 32)}
        if index:
            shapes |= {f"stages.{index}.downsample.0": (8,), f"stages.{index}.downsample.1": (8, 8, 2, 2)}
    shapes = (
        {f"{name}.weight": shape for name, shape in shapes.items()}
        | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
        | {f"stages.{index}.blocks.0.gamma": (8,) for index in range(4)}
    )
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def write_tiny_model(directory, tensors=None, **config_changes):
    """Write a model in timm's format, and return the name of its directory."""
    config = {
        "architecture": "convnext_tiny",
        "num_classes": 3,
        "model_args": {"depths": [1, 1, 1, 1], "dims": [8, 8, 8, 8]},
        "pretrained_cfg": {"input_size": [3, 32, 32], "mean": [0.2, 0.4, 0.6], "std": [0.5, 0.5, 1.0]},
    }
    directory.mkdir(exist_ok=True, parents=True)
    (directory / "config.json").write_text(json.dumps(config | config_changes))
    save_file(create_tiny_tensors() if tensors is None else tensors, directory / "model.safetensors")
    return str(directory)
