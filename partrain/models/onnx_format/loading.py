"""Reads an ONNX classifier: evaluates the nodes that do not depend on the image, and converts the others to layers."""

import ast
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, numpy_helper

from partrain.errors import InputError
from partrain.ir.graph import INPUT
from partrain.models.onnx_format.draft import Draft
from partrain.models.onnx_format.operators import CONVERTERS, resolve_layer
from partrain.models.onnx_format.values import Operation, Value
from partrain.models.pretrained import IMAGENET_MEAN, IMAGENET_STD, PretrainedModel, adapt_statistic
from partrain.models.serialization import MAX_NODE_COUNT
from partrain.shapes import MAX_SIDE, Shape

_DEFAULT_INPUT_SHAPE = 1, 3, 224, 224
"""The sizes of the axes that a file leaves dynamic."""
_MAX_UNIT_RANGE_STD = 2
"""A file that divides its input by less than this takes values in 0..1."""
_STANDARD_DOMAINS = "", "ai.onnx"
_CONSTANT_OPERATORS = frozenset(
    {
        *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Div"),
        *("Equal", "Expand", "Flatten", "Floor", "Gather", "Greater", "Identity", "Less", "Max", "Min", "Mod", "Mul"),
        *("Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceProd", "Reshape", "Shape", "Slice", "Split"),
        *("Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"),
    }
)
"""The operators of shape arithmetic and of weight preparation, which are evaluated during the import."""
_CONVERSION_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, MemoryError
"""What converters raise for an unsupported form, and what NumPy and onnx raise for inconsistent inputs."""


def load_onnx_model(path: Path) -> PretrainedModel:
    """Return the classifier in the ONNX file `path`, without its final Softmax or Sigmoid. Raises InputError."""
    try:
        # The library refuses external data that is outside the file's directory, or is a link.
        model = onnx.load(path, format="protobuf")
        input_name, input_shape = _get_input(model)
        nodes, output_name = _select_nodes(model)
        if operators := _find_unsupported_operators(nodes, input_name):
            raise ValueError(f"these operators are not supported: {', '.join(operators)}")
        onnx.checker.check_model(model)

        draft = Draft(Shape(*input_shape[1:]))
        tensors: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        tensors[input_name] = Value("NCHW", input_shape, INPUT)
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        with np.errstate(all="ignore"):
            for node in nodes:
                tensors.update(zip(node.output, _convert_node(draft, node, tensors, opsets), strict=False))
            graph, weights = draft.build(resolve_layer(draft, tensors[output_name]), str(path))
        if graph.output_shape[1:] != (1, 1):
            raise ValueError(f"its output is {graph.output_shape} for each image, and not one value per class")
        if len(graph.nodes) > MAX_NODE_COUNT:
            raise ValueError(f"it has {len(graph.nodes):,} layers, and the limit is {MAX_NODE_COUNT:,}")
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        is_ultralytics = metadata.get("author") == "Ultralytics"
        mean, std = _infer_normalization(draft, model.producer_name == "partrain", is_ultralytics)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ProtobufError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is not a valid ONNX model: {_format_error(error)}.") from None
    except _CONVERSION_ERRORS as error:
        raise InputError(f"Cannot import {path}: {_format_error(error)}. Choose another model.") from None

    label_names = _parse_label_names(metadata, graph.output_shape.channels)
    license_name = metadata.get("license") or metadata.get("model_license")
    return PretrainedModel(
        graph, weights, mean, std, str(path), "bilinear", label_names=label_names, license=license_name
    )


def _format_error(error: Exception) -> str:
    """Return the first line of the message, which may quote the file, without control characters."""
    line = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return "".join(character if character.isprintable() else "?" for character in line[:1000])


def _get_input(model: ModelProto) -> tuple[str, tuple[int, ...]]:
    """Return the name and the shape, (N, channels, height, width), of the model's only input."""
    constant_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constant_names]
    if len(inputs) != 1 or len(axes := inputs[0].type.tensor_type.shape.dim) != 4 or not model.graph.output:
        raise ValueError("it must have one input, of the shape (N, channels, height, width), and an output")
    shape = tuple(
        axis.dim_value if axis.dim_value > 0 else size for axis, size in zip(axes, _DEFAULT_INPUT_SHAPE, strict=True)
    )
    if max(shape) > MAX_SIDE:
        raise ValueError(f"its input has the shape {shape}, and the limit for an axis is {MAX_SIDE:,}")
    return inputs[0].name, shape


def _select_nodes(model: ModelProto) -> tuple[list[NodeProto], str]:
    """Return the nodes that compute the logits of the first output, and the name of those."""
    output_name, has_logits = model.graph.output[0].name, False
    required_names, nodes = {output_name}, []
    for node in reversed(model.graph.node):
        if not has_logits and output_name in node.output:
            has_logits = node.op_type != "Identity"
            if node.op_type in ("Identity", "Softmax", "LogSoftmax", "Sigmoid"):
                output_name = node.input[0]
                required_names = {output_name}
                continue
        if required_names.intersection(node.output):
            required_names.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1], output_name


def _find_unsupported_operators(nodes: list[NodeProto], input_name: str) -> list[str]:
    """Return the sorted operators of `nodes` that can be neither evaluated nor converted."""
    activation_names, operators = {input_name}, set()
    for node in nodes:
        operator = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        is_constant = operator == "Shape" or not activation_names.intersection(_get_data_inputs(node))
        if not is_constant:
            activation_names.update(filter(None, node.output))
        if operator not in (_CONSTANT_OPERATORS if is_constant else CONVERTERS):
            operators.add(operator)
    return sorted(operators)


def _get_data_inputs(node: NodeProto) -> list[str]:
    """Return the inputs whose values the node reads. CastLike reads only the dtype of its second input."""
    return list(node.input[:1] if node.op_type == "CastLike" else node.input)


def _convert_node(draft: Draft, node: NodeProto, tensors: dict[str, Any], opsets: dict[str, int]) -> list[Any]:
    """Return the outputs of `node`, each a Value or an array, given the earlier `tensors` by name."""
    name = node.name or node.output[0]
    try:
        operands: tuple[Any, ...] = tuple(tensors[name] if name else None for name in _get_data_inputs(node))
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        attributes = {key: value.decode() if isinstance(value, bytes) else value for key, value in attributes.items()}
        if node.op_type == "Shape":
            return [np.array(operands[0].shape[attributes.get("start") : attributes.get("end")], np.int64)]
        if node.op_type == "Constant" and "value" in attributes:
            return [numpy_helper.to_array(attributes["value"])]
        if any(isinstance(operand, Value) for operand in operands):
            outputs = CONVERTERS[node.op_type](
                draft, Operation(node.op_type, name, operands, attributes, len(node.output))
            )
            return outputs if isinstance(outputs, list) else [outputs]

        # The import takes longer than the rest of a load, and most files do not need it.
        from onnx.reference import ReferenceEvaluator

        constants = {name: tensors[name] for name in node.input if name}
        feeds = {name: np.zeros((), np.float32) if isinstance(x, Value) else x for name, x in constants.items()}
        return [np.asarray(output) for output in ReferenceEvaluator(node, opsets=opsets).run(None, feeds)]
    except _CONVERSION_ERRORS as error:
        raise ValueError(f"in {node.op_type} node {name[:100]!r}, {_format_error(error)}") from None


def _infer_normalization(
    draft: Draft, is_own_export: bool, is_ultralytics: bool
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the mean and the std per channel, on the raw scale. ONNX has no field for them."""
    if draft.normalization:
        mean, std = draft.normalization
        factor = 255 if std.max() < _MAX_UNIT_RANGE_STD and not is_own_export else 1
    else:
        mean, std = map(np.array, ((0,), (1,)) if is_ultralytics else (IMAGENET_MEAN, IMAGENET_STD))
        factor = 255
    mean, std = (adapt_statistic((x * factor).astype(np.float32), draft.input_shape.channels) for x in (mean, std))
    if not (np.isfinite(mean).all() and np.isfinite(std).all() and std.all()):
        raise ValueError("its input normalization has zero, NaN or infinite values")
    return mean, std


def _parse_label_names(metadata: dict[str, str], class_count: int) -> tuple[str, ...] | None:
    """Return the names in partrain's `classes`, a JSON list, or in Ultralytics' `names`, a Python dictionary."""
    try:
        names = json.loads(metadata["classes"]) if "classes" in metadata else ast.literal_eval(metadata["names"])
        return tuple(str(names[index]) for index in range(class_count))
    except (SyntaxError, *_CONVERSION_ERRORS):
        return None
