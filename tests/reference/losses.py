"""The losses in float64."""

import numpy as np


def compute_log_softmax(outputs):
    return outputs - np.logaddexp.reduce(outputs, axis=1, keepdims=True)


def compute_loss(loss, activation, targets):
    """Return each sample's loss, and its gradient with respect to that sample's `activation`."""
    outputs = activation.reshape(len(activation), -1)
    weights = np.ones(len(outputs))
    if loss.reads_target_values:
        expected = targets.reshape(outputs.shape)
    else:
        class_count = outputs.shape[1]
        expected = (1 - loss.label_smoothing) * np.eye(class_count)[targets] + loss.label_smoothing / class_count
        if loss.class_weights:
            weights = np.array(loss.class_weights)[targets]
    if loss.activation == "sigmoid":
        expected = (1 - loss.label_smoothing) * expected + loss.label_smoothing / 2
        losses = (np.logaddexp(0, outputs) - expected * outputs).mean(1)
        gradient = (compute_reported_outputs(loss, outputs) - expected) / outputs.shape[1]
    elif loss.function == "mse":
        losses, gradient = ((outputs - expected) ** 2).sum(1) / 2, outputs - expected
    else:
        log_probabilities = compute_log_softmax(outputs)
        losses, gradient = -(expected * log_probabilities).sum(1), np.exp(log_probabilities) - expected
    return weights * losses, (weights[:, None] * gradient).reshape(activation.shape)


def compute_reported_outputs(loss, activation):
    """Return probabilities under cross-entropy, else `activation` itself."""
    if loss.function == "mse":
        return activation
    if loss.activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -activation))
    return np.exp(compute_log_softmax(activation.reshape(len(activation), -1))).reshape(activation.shape)
