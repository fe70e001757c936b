"""Keras on TensorFlow: the step that `fit` runs, without its metrics, callbacks and input pipeline."""

import keras
import tensorflow as tf
from keras import layers

STEPS_PER_EXECUTION = 32
"""Steps in one call, as with `steps_per_execution`."""

ACTIVATIONS = {
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "elu": "elu",
    "swish": "silu",
    "gelu": lambda x: keras.activations.gelu(x, approximate=True),
}


def apply_convolution(layer, x):
    """Apply the conv `layer` to `x`, using Keras's "same" padding where it equals the layer's explicit padding."""
    is_same_padding = all(
        outputs == -(-inputs // stride) and before == max(0, (outputs - 1) * stride + kernel - inputs) // 2
        for inputs, outputs, kernel, stride, (before, _) in zip(
            layer["input"][1:], layer["output"][1:], layer["kernel"], layer["stride"], layer["pads"], strict=True
        )
    )
    is_padded = any(map(any, layer["pads"]))
    if is_padded and not is_same_padding:
        x = layers.ZeroPadding2D(layer["pads"])(x)
    padding = "same" if is_padded and is_same_padding else "valid"
    return layers.Conv2D(
        layer["output"][0], layer["kernel"], layer["stride"], padding, use_bias=layer["bias"] == "map"
    )(x)


def apply_layer(layer, x):
    """Apply the described `layer` to the channels-last tensor `x`."""
    match layer["op"]:
        case "conv":
            return apply_convolution(layer, x)
        case "dense":
            return layers.Dense(layer["output"][0], use_bias=layer["bias"] == "map")(layers.Flatten()(x))
        case "maxpool":
            return layers.MaxPooling2D(layer["kernel"], layer["stride"])(x)
        case "avgpool" if layer["kernel"] == layer["input"][1:]:
            return layers.GlobalAveragePooling2D(keepdims=True)(x)
        case "avgpool":
            return layers.AveragePooling2D(layer["kernel"], layer["stride"])(x)
        case "batchnorm":
            return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
        case "dropout":
            return layers.Dropout(layer["probability"])(x)
        case "residual":
            return x + apply_layers(layer["layers"], x)
        case "leaky_relu":
            return layers.LeakyReLU(layer["slope"])(x)
    return layers.Activation(ACTIVATIONS[layer["op"]])(x)


def apply_layers(layer_descriptions, x):
    """Apply `layer_descriptions` to `x` in order."""
    for layer in layer_descriptions:
        x = apply_layer(layer, x)
    return x


def build_model(job):
    """Return the Keras model of `job`, and check its parameter count against partrain's."""
    channel_count, *spatial_shape = job["input"]
    inputs = keras.Input((*spatial_shape, channel_count))
    model = keras.Model(inputs, layers.Flatten()(apply_layers(job["layers"], inputs)))
    assert sum(weight.shape.num_elements() for weight in model.trainable_weights) == job["parameters"]
    return model


def create_optimizer(job):
    """Return the optimizer of `job`. Weight decay applies only to conv and dense weights."""
    common_options = {"learning_rate": job["lr"], "weight_decay": job["weight_decay"] or None}
    if job["optimizer"] == "sgd":
        optimizer = keras.optimizers.SGD(momentum=job["momentum"], **common_options)
    else:
        optimizer_class = keras.optimizers.Adam if job["optimizer"] == "adam" else keras.optimizers.Nadam
        optimizer = optimizer_class(beta_1=job["momentum"], beta_2=job["beta2"], epsilon=1e-8, **common_options)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return optimizer


def prepare_configurations(variant, job):
    """Return (function, samples per call) for one step of `job`, and a loop if it is small. `variant` selects XLA."""
    model, optimizer = build_model(job), create_optimizer(job)
    optimizer.build(model.trainable_weights)
    images = tf.random.normal((job["batch_size"], *model.input_shape[1:]))
    targets = tf.one_hot(tf.random.uniform((job["batch_size"],), 0, job["classes"], tf.int32), job["classes"])
    targets = targets * (1 - job["smoothing"]) + job["smoothing"] / job["classes"]

    @tf.function(jit_compile="xla" in variant, autograph=False)
    def run_step(images, targets):
        with tf.GradientTape() as tape:
            outputs = model(images, training=True)
            if job["loss"] == "mse":
                loss = tf.nn.l2_loss(outputs - targets) / job["batch_size"]
            else:
                loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, outputs))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    @tf.function
    def run_steps(images, targets):
        for _ in tf.range(STEPS_PER_EXECUTION):
            run_step(images, targets)

    configurations = [(lambda: run_step(images, targets), job["batch_size"])]
    if job["is_small"]:
        configurations.append((lambda: run_steps(images, targets), STEPS_PER_EXECUTION * job["batch_size"]))
    return configurations
