"""The reference is itself held to finite differences and to sums worked out on paper."""

import numpy as np
import pytest

from partrain.models.notation import parse_model
from partrain.shapes import Shape
from tests.kernels.cases import CASES, IDENTITY_DROPOUT, REGRESSION, Case
from tests.reference.layers import LAYERS
from tests.reference.model import run_batch

SMALL = [name for name in CASES if not name.startswith(("wide", "large"))]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", SMALL)
def test_gradients_are_the_gradient_of_the_mean_loss(name, training):
    case, rng = CASES[name], np.random.default_rng(0)
    graph = parse_model(case.layers.replace(IDENTITY_DROPOUT, "dropout(0.4)"), Shape(*case.shape))
    inputs = rng.standard_normal((5, *case.shape))
    masks = {node.layer_index: rng.random((5, *node.input_shape)) > 0.4 for node in graph.layers}

    def run(weights):
        return run_batch(graph, case.loss, weights, inputs, case.targets[:5], training=training, masks=masks)

    weight_gradients = run(case.weights).weight_gradients
    assert weight_gradients.keys() == graph.trainable_shapes.keys()
    for tensor, gradient in weight_gradients.items():
        direction = rng.standard_normal(gradient.shape)
        up, down = (run(case.weights | {tensor: case.weights[tensor] + h * direction}) for h in (1e-7, -1e-7))
        derivative = (up.losses - down.losses).mean() / 2e-7
        assert derivative == pytest.approx((gradient * direction).sum(), rel=1e-5, abs=1e-7), tensor


def test_the_smaller_half_of_the_padding_goes_on_top_and_left():
    graph = parse_model("conv(1,2,pad=same,bias=none)", Shape(1, 2, 2))
    weights = {"0/kernel": np.array([[[[1, 10], [100, 1000]]]])}
    batch = run_batch(graph, REGRESSION, weights, np.array([[[[1.0, 2], [3, 4]]]]), np.zeros((1, 1, 2, 2)))
    assert batch.outputs.tolist() == [[[[4321, 402], [43, 4]]]]


@pytest.mark.parametrize("pool", ["maxpool", "minpool"])
def test_a_tie_goes_to_the_first_position(pool):
    graph = parse_model(f"relu {pool}(2)", Shape(1, 2, 2))
    batch = run_batch(graph, REGRESSION, {}, np.ones((1, 1, 2, 2)), np.zeros((1, 1, 1, 1)))
    assert batch.activation_gradients[0].tolist() == [[[[1, 0], [0, 0]]]]


def test_a_layer_without_a_reference_gets_one_from_its_onnx_form(monkeypatch):
    case = Case("conv(3,1) scale(bias=map) multiply(tanh) dense(2)", (2, 2, 3))
    arguments = case.graph, case.loss, case.weights, case.images[:4] / 255, case.targets[:4]
    expected = run_batch(*arguments)
    for keyword in "scale", "multiply", "tanh":
        monkeypatch.delitem(LAYERS, keyword)
    actual = run_batch(*arguments)
    np.testing.assert_allclose(actual.outputs, expected.outputs, rtol=1e-12)
    for name, gradient in expected.weight_gradients.items():
        np.testing.assert_allclose(actual.weight_gradients[name], gradient, atol=1e-8)
