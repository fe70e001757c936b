"""JAX: one jitted step on donated buffers, in the channels-last layout."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

STEPS_PER_CALL = 32
"""Steps per call for small networks, where dispatch overhead is significant."""

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "elu": jax.nn.elu,
    "swish": jax.nn.silu,
    "gelu": jax.nn.gelu,
}


def initialize_parameters(layers, rng):
    """Return the trainable parameters and the running statistics of `layers`, by name, drawn from `rng`."""
    parameters, statistics = {}, {}
    for layer in layers:
        index, channel_count = layer["index"], layer["output"][0]
        if layer["op"] in ("conv", "dense"):
            shape = (*layer["kernel"], layer["input"][0], channel_count)
            weight = rng.normal(0, (2 / math.prod(shape[:3])) ** 0.5, shape)
            parameters[f"{index}/kernel"] = weight.reshape(-1, channel_count) if layer["op"] == "dense" else weight
        if layer["op"] == "batchnorm" or layer.get("bias") == "map":
            parameters[f"{index}/bias"] = np.zeros(channel_count)
        if layer["op"] == "batchnorm":
            parameters[f"{index}/scale"] = np.ones(channel_count)
            statistics |= {f"{index}/mean": np.zeros(channel_count), f"{index}/variance": np.ones(channel_count)}
        if layer["op"] == "residual":
            inner = initialize_parameters(layer["layers"], rng)
            parameters, statistics = parameters | inner[0], statistics | inner[1]
    return parameters, statistics


def apply_pooling(layer, x):
    """Apply the max or average pooling `layer` to `x` (sample, height, width, channel)."""
    (kernel_height, kernel_width), (channel_count, output_height, output_width) = layer["kernel"], layer["output"]
    is_max_pool = layer["op"] == "maxpool"
    # On a CPU, a reshape is faster for the maximum, and reduce_window for the mean of small windows.
    if layer["kernel"] == layer["stride"] and (is_max_pool or output_height * output_width == 1):
        tiles = x[:, : output_height * kernel_height, : output_width * kernel_width].reshape(
            -1, output_height, kernel_height, output_width, kernel_width, channel_count
        )
        return tiles.max((2, 4)) if is_max_pool else tiles.mean((2, 4))
    window = (1, kernel_height, kernel_width, 1), (1, *layer["stride"], 1), "VALID"
    if is_max_pool:
        return lax.reduce_window(x, -jnp.inf, lax.max, *window)
    return lax.reduce_window(x, 0.0, lax.add, *window) / (kernel_height * kernel_width)


def apply_layers(layers, parameters, x, key, batch_statistics):
    """Apply `layers` with `parameters` to `x`. `key` seeds dropout, and batch norm writes to `batch_statistics`."""
    for layer in layers:
        index = layer["index"]
        match layer["op"]:
            case "conv":
                axes = "NHWC", "HWIO", "NHWC"
                weight, pads = parameters[f"{index}/kernel"], list(map(tuple, layer["pads"]))
                x = lax.conv_general_dilated(x, weight, layer["stride"], pads, dimension_numbers=axes)
            case "dense":
                x = (x.reshape(len(x), -1) @ parameters[f"{index}/kernel"])[:, None, None]
            case "maxpool" | "avgpool":
                x = apply_pooling(layer, x)
            case "batchnorm":
                mean = x.mean((0, 1, 2))
                variance = jnp.maximum(0, (x * x).mean((0, 1, 2)) - mean * mean)
                batch_statistics |= {f"{index}/mean": mean, f"{index}/variance": variance}
                x = (x - mean) * (parameters[f"{index}/scale"] * lax.rsqrt(variance + 1e-5))
            case "dropout":
                keep_probability = 1 - layer["probability"]
                mask = jax.random.bernoulli(jax.random.fold_in(key, index), keep_probability, x.shape)
                x = jnp.where(mask, x / keep_probability, 0)
            case "residual":
                x = x + apply_layers(layer["layers"], parameters, x, key, batch_statistics)
            case "leaky_relu":
                x = jax.nn.leaky_relu(x, layer["slope"])
            case op:
                x = ACTIVATIONS[op](x)
        if f"{index}/bias" in parameters:
            x = x + parameters[f"{index}/bias"]
    return x


def compute_update(job, gradient, moments, step_number):
    """Return the update direction and new `moments` for `gradient` at `step_number`, as Optax does for `job`."""
    beta1, beta2 = job["momentum"], job["beta2"]
    if job["optimizer"] == "sgd":
        moments = [beta1 * velocity + gradient for velocity in moments]
        return moments[0] if moments else gradient, moments
    first_moment = beta1 * moments[0] + (1 - beta1) * gradient
    second_moment = beta2 * moments[1] + (1 - beta2) * gradient * gradient
    corrected_moment = first_moment / (1 - beta1**step_number)
    if job["optimizer"] == "nadam":
        corrected_gradient = gradient / (1 - beta1**step_number)
        corrected_moment = beta1 * first_moment / (1 - beta1 ** (step_number + 1)) + (1 - beta1) * corrected_gradient
    return corrected_moment / (jnp.sqrt(second_moment / (1 - beta2**step_number)) + 1e-8), [first_moment, second_moment]


def prepare_configurations(variant, job):
    """Return (function, samples per call) for one step of `job`, and for a loop if it is small. Ignores `variant`."""
    rng, (channel_count, *spatial_shape) = np.random.default_rng(0), job["input"]
    parameters, statistics = initialize_parameters(job["layers"], rng)
    assert sum(values.size for values in parameters.values()) == job["parameters"]
    moment_count = int(job["momentum"] > 0) if job["optimizer"] == "sgd" else 2
    moments = {name: [np.zeros_like(values)] * moment_count for name, values in parameters.items()}
    targets = np.eye(job["classes"])[rng.integers(job["classes"], size=job["batch_size"])]
    targets = targets * (1 - job["smoothing"]) + job["smoothing"] / job["classes"]
    state, batch = jax.tree.map(
        lambda values: jax.device_put(np.array(values, np.float32), may_alias=False),
        (
            (parameters, statistics, moments, 1),
            (rng.normal(size=(job["batch_size"], *spatial_shape, channel_count)), targets),
        ),
    )

    def compute_loss(parameters, images, targets, key):
        batch_statistics = {}
        outputs = apply_layers(job["layers"], parameters, images, key, batch_statistics).reshape(targets.shape)
        terms = (outputs - targets) ** 2 / 2 if job["loss"] == "mse" else -targets * jax.nn.log_softmax(outputs)
        return terms.sum() / len(terms), batch_statistics

    def run_step(state, batch):
        parameters, statistics, moments, step_number = state
        gradients, batch_statistics = jax.grad(compute_loss, has_aux=True)(
            parameters, *batch, jax.random.key(step_number.astype(jnp.uint32))
        )
        parameters, moments = dict(parameters), dict(moments)
        for name, gradient in gradients.items():
            update, moments[name] = compute_update(job, gradient, moments[name], step_number)
            decay = job["weight_decay"] if name.endswith("kernel") else 0
            parameters[name] = parameters[name] * (1 - job["lr"] * decay) - job["lr"] * update
        statistics = {name: 0.9 * old + 0.1 * batch_statistics[name] for name, old in statistics.items()}
        return parameters, statistics, moments, step_number + 1

    def run_steps(state, batch):
        return lax.fori_loop(0, STEPS_PER_CALL, lambda _, state: run_step(state, batch), state)

    def compile_step(function):
        compiled = jax.jit(function, donate_argnums=0)

        def call_compiled():
            nonlocal state
            state = compiled(state, batch)
            return state[-1]

        return call_compiled

    return [
        (compile_step(run_step), job["batch_size"]),
        *([(compile_step(run_steps), STEPS_PER_CALL * job["batch_size"])] if job["is_small"] else []),
    ]
