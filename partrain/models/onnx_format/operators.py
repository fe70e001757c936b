"""Converts ONNX operations on the image to layers. Each function raises ValueError for a form that has no layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from partrain.ir.node import Layer
from partrain.models.onnx_format.draft import Draft
from partrain.models.onnx_format.formulas import CHANNEL_MEAN, FUNCTIONS, identify_formula, shorten_float
from partrain.models.onnx_format.values import Operation, Value
from partrain.ops.batch_norm import BatchNorm
from partrain.ops.convolution import Convolution
from partrain.ops.dense import Dense
from partrain.ops.layer_norm import LayerNorm
from partrain.ops.merge import Add, ChannelSlice, Concat, Multiply
from partrain.ops.pooling import AveragePool, MaxPool
from partrain.ops.scale import Scale
from partrain.ops.upsample import Upsample
from partrain.shapes import Shape


def resolve_layer(draft: Draft, value: Value) -> str:
    """Return the name of the layer that computes `value`, after adding it if `value` was deferred."""
    if not isinstance(value, Value):
        raise ValueError("it has a constant input where an activation is required")
    if value.layer_name is None:
        assert value.operation is not None
        if match := identify_formula(value):
            op, source = match
            source_name = resolve_layer(draft, source)
            tensors = (
                _create_identity_tensors(draft.get_shape(source_name).channels) if isinstance(op, LayerNorm) else {}
            )
            value.layer_name = draft.add(value.operation.name, op, [source_name], **tensors)
        else:
            value.layer_name = _add_arithmetic(draft, value, value.operation)
    return value.layer_name


def _create_identity_tensors(channel_count: int) -> dict[str, NDArray[Any]]:
    return {"scale": np.ones(channel_count), "bias": np.zeros(channel_count)}


def _add_arithmetic(draft: Draft, value: Value, operation: Operation) -> str:
    """Add the layer of one deferred `operation` that is no part of an activation function or of a layer norm."""
    operator, operands = operation.operator, operation.operands
    if operator == "Neg":
        operator, operands = "Mul", (operands[0], np.array(-1.0))
    if operator in ("Add", "Mul") and all(isinstance(operand, Value) for operand in operands):
        if operator == "Mul":
            # Multiply broadcasts its second input.
            factors = [
                x.operation.operands[0] if x.operation and x.operation.operator == "Expand" else x for x in operands
            ]
            operands = tuple(sorted(factors, key=lambda factor: -math.prod(factor.shape)))
        if operands[0].shape == value.shape:
            inputs = [resolve_layer(draft, operand) for operand in operands]
            return draft.add(operation.name, Add() if operator == "Add" else Multiply(), inputs)
    elif operator in ("Add", "Sub", "Mul", "Div") and not isinstance(operands[1], Value):
        return _add_affine(draft, operation.name, value, operator, *operands)
    elif operator in ("Add", "Mul") and not isinstance(operands[0], Value):
        return _add_affine(draft, operation.name, value, operator, *reversed(operands))
    operator = "ReduceMean" if operator == CHANNEL_MEAN else operator
    raise ValueError(f"it depends on {operator} node {operation.name[:100]!r}, which is no part of a supported layer")


def _add_affine(draft: Draft, name: str, result: Value, operator: str, x: Value, constant: NDArray[Any]) -> str:
    """Add the layer of `operator(x, constant)`."""
    source = resolve_layer(draft, x)
    shape = draft.get_shape(source)
    constant = constant.astype(np.float64).reshape((1,) * (len(x.shape) - constant.ndim) + constant.shape)
    varying_axes = {axis for axis, size in zip(x.layout, constant.shape, strict=True) if size > 1}
    if x.shape == result.shape and varying_axes <= {"C"}:
        constant = np.broadcast_to(constant.ravel(), shape.channels)
    elif x.shape == result.shape and operator == "Add" and x.layout == "NCHW" and "N" not in varying_axes:
        constant = np.broadcast_to(constant[0], shape)
    else:
        raise ValueError(f"it depends on {operator} node {name[:100]!r}, whose constant is not one value per channel")
    tensors = _create_identity_tensors(shape.channels)
    if operator in ("Add", "Sub"):
        tensors["bias"] = constant if operator == "Add" else -constant
    else:
        tensors["scale"] = constant if operator == "Mul" else 1 / constant
    return draft.add(name, Scale(bias="map"), [source], **tensors)


def _add_layer(draft: Draft, operation: Operation, op: Layer, inputs: Sequence[Value], **tensors: Any) -> Value:
    """Add `op`, and return its output in the layout of its first input."""
    tensors = {name: values for name, values in tensors.items() if values is not None}
    name = draft.add(operation.name, op, [resolve_layer(draft, x) for x in inputs], **tensors)
    shape = draft.get_shape(name)
    layout = inputs[0].layout.replace("F", "C") if shape.size == shape.channels else inputs[0].layout
    sizes = {"N": inputs[0].shape[0], "C": shape.channels, "H": shape.height, "W": shape.width, "F": shape.size, "1": 1}
    return Value(layout, tuple(sizes[axis] for axis in layout), name)


def _get_input(operation: Operation, layout: str | None = None) -> Value:
    """Return the first input, which must depend on the image and have `layout` if that is given."""
    x = operation.operands[0]
    if not isinstance(x, Value):
        raise ValueError("its first input is constant")
    if layout and x.layout != layout:
        raise ValueError(f"its input has the axes {x.layout} instead of {layout}")
    return x


def _get_axis_names(x: Value, axes: Sequence[int]) -> str:
    return "".join(sorted(x.layout[axis] for axis in axes))


def _defer_elementwise(draft: Draft, operation: Operation) -> Value:
    values = [operand for operand in operation.operands if isinstance(operand, Value)]
    shape = np.broadcast_shapes(*(operand.shape for operand in operation.operands if operand is not None))
    layout = max(values, key=lambda x: math.prod(x.shape)).layout
    for x in values:
        axes = zip(x.layout, layout, x.shape, strict=False)
        if len(x.shape) != len(shape) or any(axis != other_axis and size > 1 for axis, other_axis, size in axes):
            raise ValueError(f"it combines the axes {x.layout} with {layout}")
    return Value(layout, shape, operation=operation)


def _defer_expand(draft: Draft, operation: Operation) -> Value:
    x = _get_input(operation)
    shape = np.broadcast_shapes(x.shape, tuple(operation.get_argument(1, "shape")))
    if len(shape) != len(x.shape):
        raise ValueError("it adds axes")
    return x if shape == x.shape else Value(x.layout, shape, operation=operation)


def _defer_pad(draft: Draft, operation: Operation) -> Value:
    x, pads = _get_input(operation, "NCHW"), operation.get_argument(1, "pads")
    if not any(pads):
        return x
    is_spatial = len(pads) == 8 and not any(pads[0:2] + pads[4:6]) and operation.get_constant(3) is None
    if not is_spatial or min(pads) < 0 or operation.attributes.get("mode", "constant") != "constant":
        raise ValueError("only constant padding of the height and the width is supported")
    shape = tuple(size + pads[axis] + pads[axis + 4] for axis, size in enumerate(x.shape))
    return Value(x.layout, shape, operation=operation)


def _convert_identity(draft: Draft, operation: Operation) -> Value:
    float_types = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
    if operation.attributes.get("to", TensorProto.FLOAT) not in float_types:
        raise ValueError("it converts to a type that is not floating-point")
    return _get_input(operation)


def _convert_transpose(draft: Draft, operation: Operation) -> Value:
    x, order = _get_input(operation), operation.attributes.get("perm")
    if not order or order[0] != 0 or sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"the permutation {order} does not keep the batch axis first")
    return Value(
        "".join(x.layout[axis] for axis in order), tuple(x.shape[axis] for axis in order), resolve_layer(draft, x)
    )


def _convert_reshape(draft: Draft, operation: Operation) -> Value:
    x = _get_input(operation)
    # A broadcast scalar has the shape without the memory.
    array = np.broadcast_to(False, x.shape)
    match operation.operator:
        case "Flatten":
            shape = array.reshape(math.prod(x.shape[: operation.attributes.get("axis", 1)]), -1).shape
        case "Squeeze":
            shape = array.squeeze(tuple(operation.get_argument(1, "axes", ())) or None).shape
        case "Unsqueeze":
            shape = np.expand_dims(array, tuple(operation.get_argument(1, "axes"))).shape
        case "Gather":
            # PyTorch writes as_strided, which follows a global pool, as a Gather from the flattened batch.
            indices = np.asarray(operation.get_constant(1))
            if x.layout != "B" or not np.array_equal(indices.ravel(), np.arange(array.size)):
                raise ValueError("only a Gather that reshapes a flattened batch is supported")
            shape = indices.shape
        case _:
            shape = array.reshape(
                [size or x.shape[axis] for axis, size in enumerate(operation.get_argument(1, "shape"))]
            ).shape
    if shape == x.shape:
        return x
    name = resolve_layer(draft, x)
    sample_shape = draft.get_shape(name)
    batch_size = array.size // sample_shape.size
    layouts = {}
    if sample_shape.size == sample_shape.channels:
        if len(shape) == 1:
            return Value("B", shape, name)
        channel_count = sample_shape.channels
        layouts = {(channel_count,): "NC", (1, 1, channel_count): "NHWC", (channel_count, 1, 1): "NCHW"}
        layouts |= {(1, channel_count): "N1C", (channel_count, 1): "NC1"}
    elif x.layout in ("NCHW", "NF"):
        layouts = {(sample_shape.size,): "NF", tuple(sample_shape): "NCHW"}
    if shape[:1] != (batch_size,) or shape[1:] not in layouts:
        raise ValueError(f"it reshapes {x.shape} to {shape}, but only flattening is supported")
    return Value(layouts[shape[1:]], shape, name)


def _fit_window[T: Convolution | MaxPool | AveragePool](
    operation: Operation, candidates: Callable[[Any], list[T]], pad_value: float | None
) -> tuple[T, Value]:
    """Return the op whose windows are those of `operation`, and its input.

    `candidates(pad)` returns ops with that padding. A Pad of `pad_value` before `operation` becomes part of the op.
    """
    x, attributes = _get_input(operation, "NCHW"), operation.attributes
    pads = np.array(attributes.get("pads", [0] * 4)).reshape(2, 2)
    if (pad := x.operation) and pad.operator == "Pad" and np.ravel(pad.get_argument(2, "value", 0))[0] == pad_value:
        x, pads = pad.operands[0], pads + np.reshape(pad.get_argument(1, "pads"), (2, 4))[:, 2:]
    input_shape = Shape(*x.shape[1:])
    if attributes.get("auto_pad") == "SAME_UPPER":
        return candidates("same")[0], x
    if attributes.get("auto_pad") == "SAME_LOWER":
        raise ValueError("auto_pad=SAME_LOWER is not supported")

    (top, left), (bottom, right) = pads.tolist()
    symmetric_ops = candidates((top, left))
    if (top, left) == (bottom, right):
        return symmetric_ops[0], x
    expected = [
        (start, (axis.input_size + start + end - axis.extent) // axis.stride + 1)
        for axis, start, end in zip(symmetric_ops[0].get_axes(input_shape), (top, left), (bottom, right), strict=True)
    ]
    for op in (*candidates("same"), *symmetric_ops, *candidates("fit")):
        if [(axis.padding, axis.output_size) for axis in op.get_axes(input_shape)] == expected:
            return op, x
    raise ValueError(f"the asymmetric padding {[top, left, bottom, right]} is not TensorFlow's SAME")


def _convert_convolution(draft: Draft, operation: Operation) -> Value:
    kernel, bias, attributes = operation.get_constant(1), operation.get_constant(2), operation.attributes
    if kernel is None or kernel.ndim != 4:
        raise ValueError("only 2D convolutions are supported")
    op = Convolution(
        kernel.shape[0],
        kernel_size=(kernel.shape[2], kernel.shape[3]),
        stride=tuple(attributes.get("strides", (1, 1))),
        dilation=tuple(attributes.get("dilations", (1, 1))),
        groups=attributes.get("group", 1),
        bias="none" if bias is None else "map",
    )
    op, x = _fit_window(operation, lambda pad: [replace(op, pad=pad)], pad_value=0)
    return _add_layer(draft, operation, op, [x], kernel=kernel, bias=bias)


def _convert_pool(draft: Draft, operation: Operation) -> Value:
    attributes, x = operation.attributes, _get_input(operation, "NCHW")
    pool = MaxPool("all") if "Max" in operation.operator else AveragePool("all")
    size, has_own_padding = tuple(attributes.get("kernel_shape", x.shape[2:])), any(attributes.get("pads", ()))
    is_padded = has_own_padding or "SAME" in attributes.get("auto_pad", "")
    follows_pad = x.operation is not None and x.operation.operator == "Pad"
    # A pool over the whole input must remain one at another resolution.
    if size == x.shape[2:] and not is_padded and not follows_pad:
        return _add_layer(draft, operation, pool, [x])
    if any(dilation != 1 for dilation in attributes.get("dilations", ())):
        raise ValueError("dilated pools are not supported")

    is_ceil = bool(attributes.get("ceil_mode"))
    pool = replace(pool, size=size, stride=tuple(attributes.get("strides", (1, 1))))
    pad_value: float | None = -math.inf
    if isinstance(pool, AveragePool):
        counts_padding = bool(attributes.get("count_include_pad")) or (follows_pad and not is_padded)
        pool, pad_value = replace(pool, count_padding="yes" if counts_padding else "no"), 0 if counts_padding else None

    def create_candidates(pad: Any) -> list[MaxPool | AveragePool]:
        if pad == "fit":
            return []
        # Rounding up equals padding at the end only if that padding is ignored.
        may_round_up = pad != "same" and not (isinstance(pool, AveragePool) and pool.count_padding == "yes")
        return [replace(pool, pad=pad, rounding="ceil" if is_ceil else "floor")] + [
            replace(pool, pad=pad, rounding="ceil")
        ] * may_round_up

    op, x = _fit_window(operation, create_candidates, None if is_ceil else pad_value)
    return _add_layer(draft, operation, op, [x])


def _convert_reduction(draft: Draft, operation: Operation) -> Value:
    x, keeps_axes = _get_input(operation), operation.attributes.get("keepdims", 1)
    axes = _get_axis_names(x, operation.get_argument(1, "axes", ()))
    is_mean = operation.operator == "ReduceMean"
    if axes == "C" and is_mean and keeps_axes:
        shape = tuple(1 if axis == "C" else size for axis, size in zip(x.layout, x.shape, strict=True))
        return Value(x.layout, shape, operation=replace(operation, operator=CHANNEL_MEAN, operands=(x,), attributes={}))
    if axes != "HW":
        raise ValueError(f"it reduces the axes {axes or x.layout}, but only the height with the width is supported")
    y = _add_layer(draft, operation, AveragePool("all") if is_mean else MaxPool("all"), [x])
    return y if keeps_axes else Value("NC", (y.shape[0], y.shape[y.layout.index("C")]), y.layer_name)


def _convert_matrix_product(draft: Draft, operation: Operation) -> Value:
    x, attributes = _get_input(operation), operation.attributes
    matrix, bias = operation.get_constant(1), operation.get_constant(2)
    if matrix is None or matrix.ndim != 2 or attributes.get("transA") or x.layout[-1] not in "CF":
        raise ValueError("only the product of the channels, or of a flattened activation, and a matrix is supported")
    kernel = matrix if attributes.get("transB") else matrix.T
    if (alpha := attributes.get("alpha", 1)) != 1:
        kernel = kernel * alpha
    if bias is not None:
        bias = np.broadcast_to(bias * attributes.get("beta", 1), (1, len(kernel)))[0]
    if math.prod(x.shape[1:-1]) > 1:
        return _add_layer(
            draft,
            operation,
            Convolution(len(kernel), kernel_size=(1, 1), bias="none"),
            [x],
            kernel=kernel[..., None, None],
        )
    op = Dense(len(kernel), bias="none" if bias is None else "map")
    return _add_layer(draft, operation, op, [x], kernel=kernel, bias=bias)


def _convert_batch_norm(draft: Draft, operation: Operation) -> Value:
    x, attributes = _get_input(operation), operation.attributes
    if x.layout[1] != "C" or attributes.get("training_mode"):
        raise ValueError("only inference over the channels is supported; call model.eval() before the export")
    tensors = {
        name: operation.get_constant(index) for index, name in enumerate(("scale", "bias", "mean", "variance"), 1)
    }
    return _add_layer(
        draft, operation, BatchNorm(epsilon=shorten_float(attributes.get("epsilon", 1e-5))), [x], **tensors
    )


def _convert_layer_norm(draft: Draft, operation: Operation) -> Value:
    x, attributes = _get_input(operation), operation.attributes
    axis = attributes.get("axis", -1)
    channel_count = math.prod(x.shape[axis:])
    if "C" not in x.layout[axis:] or channel_count != x.shape[x.layout.index("C")] or "N" in x.layout[axis:]:
        raise ValueError(f"it normalizes the axes {x.layout[axis:]}, but only the channels are supported")
    tensors = _create_identity_tensors(channel_count)
    for index, name in enumerate(("scale", "bias"), 1):
        if (values := operation.get_constant(index)) is not None:
            tensors[name] = np.broadcast_to(values.ravel(), channel_count)
    return _add_layer(
        draft, operation, LayerNorm(epsilon=shorten_float(attributes.get("epsilon", 1e-5))), [x], **tensors
    )


def _convert_concat(draft: Draft, operation: Operation) -> Value:
    x, inputs = _get_input(operation), operation.operands
    if x.layout[operation.attributes["axis"]] != "C" or any(getattr(y, "layout", None) != x.layout for y in inputs):
        raise ValueError("only the concatenation of activations along the channels is supported")
    return _add_layer(draft, operation, Concat(), inputs) if len(inputs) > 1 else x


def _convert_split(draft: Draft, operation: Operation) -> list[Value]:
    x, axis = _get_input(operation), operation.attributes.get("axis", 0)
    if x.layout[axis] != "C":
        raise ValueError("only a split of the channels is supported")
    channel_count = x.shape[axis]
    sizes = (
        operation.get_argument(1, "split")
        or [math.ceil(channel_count / operation.output_count)] * operation.output_count
    )
    stops = np.minimum(np.cumsum(sizes), channel_count).tolist()
    return [
        _add_layer(draft, operation, ChannelSlice(start, stop), [x])
        for start, stop in zip([0, *stops], stops, strict=False)
    ]


def _convert_slice(draft: Draft, operation: Operation) -> Value:
    x, starts, stops = _get_input(operation), operation.get_argument(1, "starts"), operation.get_argument(2, "ends")
    axes = operation.get_argument(3, "axes", range(len(starts)))
    steps = operation.get_argument(4, "steps", [1] * len(starts))
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        indices = range(x.shape[axis])[start:stop:step]
        if indices != range(x.shape[axis]):
            if x.layout[axis] != "C" or step != 1:
                raise ValueError("only a contiguous slice of the channels is supported")
            x = _add_layer(draft, operation, ChannelSlice(indices.start, indices.stop), [x])
    return x


def _convert_resize(draft: Draft, operation: Operation) -> Value:
    x, attributes = _get_input(operation, "NCHW"), operation.attributes
    sizes = operation.get_argument(3, "sizes")
    factors = np.divide(sizes, x.shape).tolist() if sizes else operation.get_argument(2, "scales", [0])
    rule = attributes.get("coordinate_transformation_mode", "half_pixel"), attributes.get("nearest_mode", "round")[:5]
    repeats_values = rule in (("asymmetric", "floor"), ("half_pixel", "round"), ("pytorch_half_pixel", "round"))
    factor = int(factors[-1])
    if attributes.get("mode", "nearest") != "nearest" or not repeats_values or factors != [1, 1, factor, factor]:
        raise ValueError("only nearest-neighbor upsampling by one integer factor is supported")
    return _add_layer(draft, operation, Upsample(factor), [x]) if factor != 1 else x


CONVERTERS: dict[str, Callable[[Draft, Operation], Value | list[Value]]] = {
    **dict.fromkeys(FUNCTIONS, _defer_elementwise),
    **dict.fromkeys(("Identity", "Dropout", "Cast"), _convert_identity),
    **dict.fromkeys(("Flatten", "Gather", "Reshape", "Squeeze", "Unsqueeze"), _convert_reshape),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _convert_pool),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), _convert_reduction),
    **dict.fromkeys(("Gemm", "MatMul"), _convert_matrix_product),
    "BatchNormalization": _convert_batch_norm,
    "Concat": _convert_concat,
    "Conv": _convert_convolution,
    "Expand": _defer_expand,
    "LayerNormalization": _convert_layer_norm,
    "Pad": _defer_pad,
    "Resize": _convert_resize,
    "Slice": _convert_slice,
    "Split": _convert_split,
    "Transpose": _convert_transpose,
}
"""By ONNX operator, for the nodes that depend on the image. A converter returns the node's first or all outputs."""
