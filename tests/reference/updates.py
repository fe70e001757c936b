"""Schedules, optimizers and the update of a step in float64, from the formulas in PyTorch's manual."""

import math

import numpy as np


def compute_learning_rate(schedule, peak, step, total):
    """Steps count from 0."""

    def interpolate(start_engine, end, fraction):
        return start_engine + (end - start_engine) * math.sin(math.pi * fraction / 2) ** 2

    top = 0.3 * total - 1
    match schedule:
        case "constant":
            return peak
        case "cosine":
            return interpolate(peak, 0, step / total)
        case "one-cycle" if step <= top:
            return interpolate(peak / 25, peak, step / top)
        case "one-cycle":
            return interpolate(peak, peak / 25 / 1e4, (step - top) / (total - 1 - top))


def apply_sgd(optimizer, gradient, moments, t):
    if not optimizer.momentum:
        return gradient, {}
    velocity = optimizer.momentum * moments["velocity"] + gradient
    return velocity, {"velocity": velocity}


def _update_moments(optimizer, gradient, moments, t):
    first = optimizer.momentum * moments["first"] + (1 - optimizer.momentum) * gradient
    second = optimizer.beta2 * moments["second"] + (1 - optimizer.beta2) * gradient**2
    return {"first": first, "second": second}, np.sqrt(second / (1 - optimizer.beta2**t)) + 1e-8


def apply_adam(optimizer, gradient, moments, t):
    moments, denominator = _update_moments(optimizer, gradient, moments, t)
    return moments["first"] / (1 - optimizer.momentum**t) / denominator, moments


def apply_nadam(optimizer, gradient, moments, t):
    moments, denominator = _update_moments(optimizer, gradient, moments, t)
    mu = [optimizer.momentum * (1 - 0.96 ** (0.004 * i) / 2) for i in range(1, t + 2)]
    numerator = mu[-1] * moments["first"] / (1 - math.prod(mu)) + (1 - mu[-2]) * gradient / (1 - math.prod(mu[:-1]))
    return numerator / denominator, moments


RULES = {"Sgd": apply_sgd, "Adam": apply_adam, "NAdam": apply_nadam}
"""Each gives the direction and the new moments in step t, counted from 1."""


def _scale_to_unit_magnitude(kernel):
    largest = abs(kernel).max(tuple(range(1, kernel.ndim)), keepdims=True)
    return kernel / np.where(largest == 0, 1, largest)


def apply_update(graph, optimizer, lr, step, weights, moments, batch):
    """The weights and moments after the step whose `BatchResult` is `batch`."""
    new_weights = {name: np.float64(values) for name, values in weights.items()} | batch.statistics
    new_moments = {moment_name: {} for moment_name in moments}
    for name, gradient in batch.weight_gradients.items():
        index, tensor = name.split("/")
        layer, weight = graph.layers[int(index)].op, new_weights[name]
        rate = getattr(layer, "rate" if tensor == "kernel" else "bias_rate", 1)
        normalized = tensor == "kernel" and layer.update == "normalized"
        if normalized:
            gradient = _scale_to_unit_magnitude(gradient)
        if tensor == "kernel":
            weight = weight * (1 - lr * optimizer.weight_decay)
        old = {moment_name: np.float64(tensors[name]) for moment_name, tensors in moments.items()}
        direction, new = RULES[type(optimizer).__name__](optimizer, gradient, old, step + 1)
        weight = weight - lr * rate * direction
        if normalized:
            weight = _scale_to_unit_magnitude(weight - weight.mean(tuple(range(1, weight.ndim)), keepdims=True))
        new_weights[name] = weight
        for moment_name, values in new.items():
            new_moments[moment_name][name] = values
    return new_weights, new_moments
