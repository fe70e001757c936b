"""Every layer in float64, from its definition. Only the layers' arguments come from the product.

A function takes the op, its tensors and its inputs, of shape (sample, channel, row, column). It returns the output and
`backward`, which maps the output gradient to the input gradients and each tensor's gradient, summed over samples.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def compute_sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def compute_gelu(x, op):
    if op.approximate == "none":
        probability = np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
        return x * probability, probability + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    c = math.sqrt(2 / math.pi)
    t = np.tanh(c * (x + 0.044715 * x**3))
    return x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t**2) * c * (1 + 3 * 0.044715 * x**2) / 2


def compute_swish(x, op):
    z = op.beta * x
    return x * compute_sigmoid(z), compute_sigmoid(z) * (1 + z * compute_sigmoid(-z))


def compute_elu(x, op):
    negative = np.minimum(x, 0)
    return np.where(x > 0, x, op.alpha * np.expm1(negative)), np.where(x > 0, 1, op.alpha * np.exp(negative))


ACTIVATIONS = {
    "sigmoid": lambda x, _: (compute_sigmoid(x), compute_sigmoid(x) * compute_sigmoid(-x)),
    "tanh": lambda x, _: (np.tanh(x), 4 * compute_sigmoid(2 * x) * compute_sigmoid(-2 * x)),
    "relu": lambda x, _: (np.maximum(x, 0), x > 0),
    "relu6": lambda x, _: (np.clip(x, 0, 6), (x > 0) & (x < 6)),
    "leaky_relu": lambda x, op: (np.where(x > 0, x, op.slope * x), np.where(x > 0, 1, op.slope)),
    "elu": compute_elu,
    "gelu": compute_gelu,
    "swish": compute_swish,
    "softplus": lambda x, _: (np.logaddexp(0, x), compute_sigmoid(x)),
    "softsign": lambda x, _: (x / (1 + abs(x)), (1 + abs(x)) ** -2),
    "hard_tanh": lambda x, _: (np.clip(x, -1, 1), abs(x) < 1),
    "hard_sigmoid": lambda x, _: (np.clip(x + 3, 0, 6) / 6, (abs(x) < 3) / 6),
    "hard_swish": lambda x, _: (x * np.clip(x + 3, 0, 6) / 6, np.where(abs(x) < 3, x / 3 + 0.5, x > 0)),
}
"""Each gives the value and the derivative."""


def run_activation(op, tensors, x):
    y, derivative = ACTIVATIONS[op.keyword](x, op)
    return y, lambda gradient: ([gradient * derivative], {})


def compute_padding(pad, sides, extents, strides):
    """Return (before, after) for the height and for the width."""
    pads = []
    for axis, (n, k, s) in enumerate(zip(sides, extents, strides, strict=True)):
        if pad == "same":
            total = max((math.ceil(n / s) - 1) * s + k - n, 0)
        elif pad == "fit":
            total = math.ceil((n - k) / s) * s - (n - k)
        else:
            total = 2 * pad[axis]
        pads.append((total // 2, total - total // 2))
    return pads


def extract_windows(x, extents, stride, dilation=(1, 1)):
    """Return (sample, channel, row, column, window row, window column)."""
    windows = sliding_window_view(x, extents, axis=(2, 3))
    return windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def scatter_windows(windows, shape, pads, stride, dilation=(1, 1)):
    """The transpose of padding by `pads` and `extract_windows`: add each value to the input that it was read from."""
    total = np.pad(np.zeros(shape), [(0, 0), (0, 0), *pads])
    height, width = windows.shape[2:4]
    for y, x in np.ndindex(windows.shape[4:]):
        total[:, :, y * dilation[0] :: stride[0], x * dilation[1] :: stride[1]][:, :, :height, :width] += windows[
            ..., y, x
        ]
    (top, _), (left, _) = pads
    return total[:, :, top : top + shape[2], left : left + shape[3]]


def run_linear(op, tensors, x):
    if op.keyword == "dense":
        extents, stride, dilation, pads, group_count = x.shape[2:], (1, 1), (1, 1), [(0, 0), (0, 0)], 1
    else:
        stride, dilation, group_count = op.stride, op.dilation, x.shape[1] if op.groups == "all" else op.groups
        extents = [(k - 1) * d + 1 for k, d in zip(op.kernel_size, dilation, strict=True)]
        pads = compute_padding(op.pad, x.shape[2:], extents, stride)
    windows = extract_windows(np.pad(x, [(0, 0), (0, 0), *pads]), extents, stride, dilation)
    grouped = windows.reshape(len(x), group_count, -1, *windows.shape[2:])
    weight = tensors["kernel"].reshape(group_count, op.channel_count // group_count, -1, *windows.shape[4:])
    y = np.einsum("ngirckl,goikl->ngorc", grouped, weight, optimize=True).reshape(len(x), -1, *windows.shape[2:4])
    if op.bias != "none":
        y = y + (tensors["bias"] if op.bias == "position" else tensors["bias"][:, None, None])

    def backward(gradient):
        by_group = gradient.reshape(len(x), group_count, -1, *gradient.shape[2:])
        weight_gradient = np.einsum("ngirckl,ngorc->goikl", grouped, by_group, optimize=True)
        gradients = {"kernel": weight_gradient.reshape(tensors["kernel"].shape)}
        if op.bias != "none":
            gradients["bias"] = gradient.sum(0 if op.bias == "position" else (0, 2, 3))
        window_gradient = np.einsum("ngorc,goikl->ngirckl", by_group, weight, optimize=True).reshape(windows.shape)
        return [scatter_windows(window_gradient, x.shape, pads, stride, dilation)], gradients

    return y, backward


def run_pool(op, tensors, x):
    """A tie goes to the first position in reading order."""
    size = x.shape[2:] if op.size == "all" else op.size
    stride = op.stride or size
    pads, overhangs = compute_padding(op.pad, x.shape[2:], size, stride), []
    for n, k, s, (before, after) in zip(x.shape[2:], size, stride, pads, strict=True):
        last_start = math.ceil((n + before + after - k) / s) * s
        overhangs.append(
            (0, last_start + k - n - before - after if op.rounding == "ceil" and last_start < n + before else 0)
        )

    def extract(values, padding_value, overhang_value):
        values = np.pad(values, [(0, 0), (0, 0), *pads], constant_values=padding_value)
        return extract_windows(
            np.pad(values, [(0, 0), (0, 0), *overhangs], constant_values=overhang_value), size, stride
        )

    windows = extract(x, 0, 0)
    if op.keyword == "avgpool":
        is_counted = extract(np.ones(x.shape), op.count_padding == "yes", 0)
        factors = is_counted / is_counted.sum((4, 5), keepdims=True)
    else:
        keys = extract(x if op.keyword == "maxpool" else -x, -np.inf, -np.inf).reshape(*windows.shape[:4], -1)
        factors = (np.arange(keys.shape[-1]) == keys.argmax(-1, keepdims=True)).reshape(windows.shape)
    all_pads = np.add(pads, overhangs).tolist()
    return (windows * factors).sum((4, 5)), lambda gradient: (
        [scatter_windows(factors * gradient[..., None, None], x.shape, all_pads, stride)],
        {},
    )


def run_normalization(op, tensors, x, axes=None):
    """Normalize over `axes` or, without them, by the running statistics."""
    scale, bias = (tensors[name][:, None, None] for name in ("scale", "bias"))
    if axes:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    else:
        mean, variance = (tensors[name][:, None, None] for name in ("mean", "variance"))
    std = np.sqrt(variance + op.epsilon)
    normalized = (x - mean) / std

    def backward(gradient):
        gradients = {"scale": (gradient * normalized).sum((0, 2, 3)), "bias": gradient.sum((0, 2, 3))}
        g = gradient * scale
        if axes:
            g = g - g.mean(axes, keepdims=True) - normalized * (g * normalized).mean(axes, keepdims=True)
        return [g / std], gradients

    return normalized * scale + bias, backward


def compute_running_statistics(op, tensors, x):
    """Return batch norm's mean and variance after a training batch."""
    if x[:, 0].size == 1:
        return {}
    measured = {"mean": x.mean((0, 2, 3)), "variance": x.var((0, 2, 3), ddof=1)}
    return {name: (1 - op.momentum) * tensors[name] + op.momentum * values for name, values in measured.items()}


def run_scale(op, tensors, x):
    def backward(gradient):
        sums = {"scale": (gradient * x).sum((0, 2, 3)), "bias": gradient.sum((0, 2, 3))}
        return [gradient * scale], {name: sums[name] for name in tensors}

    scale = tensors["scale"][:, None, None]
    return x * scale + np.reshape(tensors.get("bias", 0), (-1, 1, 1)), backward


def run_dropout(op, tensors, x, mask=None):
    """`mask` says which values a training batch keeps."""
    factor = 1 if mask is None else mask / (1 - op.probability)
    return x * factor, lambda gradient: ([gradient * factor], {})


def run_multiply(op, tensors, x, factor):
    axes = () if factor.shape == x.shape else (2, 3)
    return x * factor, lambda gradient: ([gradient * factor, (gradient * x).sum(axes, keepdims=True)], {})


def run_concat(op, tensors, *inputs):
    boundaries = np.cumsum([x.shape[1] for x in inputs])[:-1]
    return np.concatenate(inputs, 1), lambda gradient: (np.split(gradient, boundaries, 1), {})


def run_slice(op, tensors, x):
    pads = [(0, 0), (op.start, x.shape[1] - op.stop), (0, 0), (0, 0)]
    return x[:, op.start : op.stop], lambda gradient: ([np.pad(gradient, pads)], {})


def run_interpolation(x, size):
    def create_matrix(input_size, output_size):
        positions = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
        return np.transpose([np.interp(positions, np.arange(input_size), unit) for unit in np.eye(input_size)])

    rows, columns = map(create_matrix, x.shape[2:], size, strict=True)
    return rows @ x @ columns.T, lambda gradient: ([rows.T @ gradient @ columns], {})


def run_upsample(op, tensors, x):
    if op.mode == "bilinear":
        return run_interpolation(x, [side * op.factor for side in x.shape[2:]])
    size = op.factor, op.factor
    y = x.repeat(op.factor, 2).repeat(op.factor, 3)
    return y, lambda gradient: ([extract_windows(gradient, size, size).sum((4, 5))], {})


LAYERS = {
    **dict.fromkeys(ACTIVATIONS, run_activation),
    **dict.fromkeys(("conv", "dense"), run_linear),
    **dict.fromkeys(("avgpool", "maxpool", "minpool"), run_pool),
    "batchnorm": run_normalization,
    "layernorm": lambda op, tensors, x: run_normalization(op, tensors, x, (1,)),
    "scale": run_scale,
    "dropout": run_dropout,
    "add": lambda op, tensors, x, y: (x + y, lambda gradient: ([gradient, gradient], {})),
    "multiply": run_multiply,
    "concat": run_concat,
    "slice": run_slice,
    "upsample": run_upsample,
    "resize": lambda op, tensors, x: run_interpolation(x, op.size),
}
"""The inference behavior of each keyword."""
