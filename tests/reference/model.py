"""One batch forward and backward through a graph, in float64."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from partrain.ir.graph import INPUT, OUTPUT
from tests.reference import layers
from tests.reference.derived import run_from_onnx
from tests.reference.losses import compute_loss, compute_reported_outputs


@dataclass
class BatchResult:
    activations: dict = field(default_factory=dict)
    """By layer index."""
    activation_gradients: dict = field(default_factory=dict)
    """The gradient of the samples' summed loss, by layer index."""
    weight_gradients: dict = field(default_factory=dict)
    """The gradient of the mean loss, by tensor name."""
    statistics: dict = field(default_factory=dict)
    """The running statistics that a training batch changes, by tensor name."""
    losses: np.ndarray | None = None
    outputs: np.ndarray | None = None


def normalize(images, mean, std):
    return (images.astype(np.float64) - mean[:, None, None]) / std[:, None, None]


def run_batch(graph, loss, weights, inputs, targets, *, training=False, masks=None, perturb=lambda values: values):
    """`inputs` are normalized. `masks` has what each dropout keeps, by layer index; without one it keeps everything.

    `perturb` is applied to what layers with tensors compute, so that a test can see the effect of rounding.
    """
    result, values, tape = BatchResult(), {INPUT: inputs}, []
    for node in graph.nodes:
        op, index, arguments = node.op, node.layer_index, [values[name] for name in node.inputs]
        tensors = {name: np.float64(weights[f"{index}/{name}"]) for name in node.parameters}
        is_training = training and not node.is_frozen
        if is_training and op.keyword == "dropout":
            arguments.append((masks or {}).get(index))
        if is_training and op.keyword == "batchnorm" and not node.keeps_statistics:
            statistics = layers.compute_running_statistics(op, tensors, *arguments)
            result.statistics |= {f"{index}/{name}": value for name, value in statistics.items()}
            arguments.append((0, 2, 3))
        output, backward = layers.LAYERS.get(op.keyword, partial(run_from_onnx, node))(op, tensors, *arguments)
        values[node.name] = result.activations[index] = perturb(output) if tensors else output
        tape.append((node, backward))

    output, gradients = values[graph.outputs[OUTPUT]], defaultdict(float)
    result.outputs = compute_reported_outputs(loss, output)
    result.losses, gradients[graph.outputs[OUTPUT]] = compute_loss(loss, output, targets)
    for node, backward in reversed(tape):
        gradient = perturb(gradients[node.name]) if node.parameters else gradients[node.name]
        result.activation_gradients[node.layer_index] = gradient
        input_gradients, totals = backward(gradient)
        for name, input_gradient in zip(node.inputs, input_gradients, strict=True):
            gradients[name] = gradients[name] + input_gradient
        for name, total in () if training and node.is_frozen else totals.items():
            result.weight_gradients[f"{node.layer_index}/{name}"] = perturb(total) / len(inputs)
    return result
