"""Adapting a trained graph to another input shape and another number of outputs."""

import numpy as np
import pytest

from partrain.errors import InputError
from partrain.models.notation import parse_model
from partrain.models.pretrained import adapt_graph, find_head
from partrain.models.sources import load_pretrained_model
from partrain.models.weights import create_initial_weights
from partrain.shapes import Shape
from tests.pretrained.helpers import assert_close, create_images, run_graph, write_tiny_model


def create_model(layers, shape=(3, 8, 8)):
    graph = parse_model(layers, shape)
    return graph, create_initial_weights(graph, 0)


def test_a_new_head_is_zero_and_the_other_tensors_are_shared():
    graph, weights = create_model("conv(4,3) residual(conv(4,1)) dense(6) relu dense(5)")
    adapted, adapted_weights = adapt_graph(graph, weights, graph.input_shape, 5)
    assert find_head(adapted).layer_index == 5
    assert not adapted_weights["5/kernel"].any()
    assert all(adapted_weights[name] is weights[name] for name in weights if not name.startswith("5/"))


@pytest.mark.parametrize(("trained_count", "channel_count"), [(3, 1), (1, 3), (3, 6)])
def test_a_gray_image_has_the_same_outputs_with_another_channel_count(trained_count, channel_count):
    graph, weights = create_model("conv(4,3) relu dense(5)", (trained_count, 8, 8))
    adapted, images = adapt_graph(graph, weights, Shape(channel_count, 8, 8)), create_images((1, 8, 8))
    expected = run_graph(graph, weights, images.repeat(trained_count, axis=1))
    assert_close(run_graph(*adapted, images.repeat(channel_count, axis=1)), expected)


@pytest.mark.parametrize(("channel_count", "expected"), [(1, [102]), (4, [51, 102, 153, 51])])
def test_mean_follows_the_channel_count(tmp_path, channel_count, expected):
    model = load_pretrained_model(write_tiny_model(tmp_path, label_names=["a", "b", "c"]))
    adapted = model.adapt(Shape(channel_count, 64, 48), 2)
    assert (adapted.mean.tolist(), adapted.label_names, adapted.graph.output_shape) == (expected, None, (2, 1, 1))


def test_a_flattening_layer_accepts_another_size_only_as_the_new_head():
    graph, weights = create_model("conv(4,3) dense(5)")
    assert adapt_graph(graph, weights, Shape(3, 9, 9), 2)[1]["1/kernel"].shape == (2, 4 * 7 * 7)
    with pytest.raises(InputError, match=r"dense\(5\), was trained on an input of 4x6x6.*--shape 3x8x8"):
        adapt_graph(graph, weights, Shape(3, 9, 9))


def test_a_dense_layer_before_other_linear_layers_is_no_head():
    graph, weights = create_model("dense(5) upsample(2) conv(3,1)")
    with pytest.raises(InputError, match="no head to replace"):
        adapt_graph(graph, weights, graph.input_shape, 5)


def test_a_head_is_appended_to_a_model_without_a_dense_layer():
    graph, weights = create_model("conv(4,3) avgpool(all)")
    adapted, adapted_weights = adapt_graph(graph, weights, graph.input_shape, 2)
    assert adapted.output_shape == (2, 1, 1)
    np.testing.assert_array_equal(adapted_weights["2/kernel"], np.zeros((2, 4)))
