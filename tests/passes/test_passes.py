"""What each pass does to a graph. That the results compute the right values is tested in tests/kernels."""

import copy

import pytest

from partrain.kernels.layouts import CHANNEL_LANES, SAMPLE_LANES
from partrain.models.freezing import freeze_layers
from partrain.models.notation import parse_model
from partrain.ops.convolution import Convolution
from partrain.ops.loss import ClassificationLoss
from partrain.ops.optimizers import Adam
from partrain.passes.algorithms import decompose_layers, prefer_channel_lanes, select_layout
from partrain.passes.pipelines import apply_passes, list_training_passes
from partrain.passes.pooling import crop_convolutions, hoist_pools
from tests.kernels.cases import CASES


def build_step(text, frozen_fraction=0, layout=SAMPLE_LANES):
    graph = freeze_layers(parse_model(text, (3, 13, 13)), frozen_fraction)
    return apply_passes(graph, list_training_passes(layout, ClassificationLoss(), Adam()))


def list_op_names(graph, layer_index=None):
    return [type(node.op).__name__ for node in graph.nodes if layer_index in (None, node.layer_index)]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_pass_is_pure_and_its_result_is_printable(case):
    graph = case.graph
    for apply in list_training_passes(graph.layout, case.loss, case.optimizer):
        before = copy.deepcopy(graph)
        result = apply(graph)
        assert graph == before
        assert apply(graph) == result
        assert len(result.format_nodes().splitlines()) == len(result.nodes) + len(result.outputs)
        graph = result


def test_a_graph_prints_one_line_per_node():
    assert parse_model("conv(2,3) residual(relu)", (1, 5, 5)).format_nodes().splitlines() == [
        "conv_0 = Convolution(channel_count=2, kernel_size=(3, 3)) [input] -> 2x3x3",
        "relu_2 = Relu() [conv_0] -> 2x3x3",
        "residual_1 = Add() [relu_2, conv_0] -> 2x3x3",
        "return output = residual_1",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("conv(4,3) relu maxpool(2)", ["Convolution", "MaxPool", "AddBias", "Relu"]),
        ("conv(4,3) gelu relu minpool(2)", ["Convolution", "AddBias", "Gelu", "MinPool", "Relu"]),
        ("conv(4,3,bias=position) maxpool(2)", ["Convolution", "AddBias", "MaxPool"]),
        ("relu avgpool(2)", ["Relu", "AveragePool"]),
        ("relu residual(maxpool(3,stride=1,pad=1))", ["Relu", "MaxPool", "Add"]),
    ],
)
def test_a_pool_moves_only_past_monotonic_ops_that_nothing_else_reads(text, expected):
    assert list_op_names(hoist_pools(decompose_layers(parse_model(text, (3, 13, 13))))) == expected


@pytest.mark.parametrize(("middle", "side"), [("gelu dropout(0.1)", 10), ("batchnorm", 11), ("residual(relu)", 11)])
def test_a_convolution_omits_only_outputs_that_nothing_depends_on(middle, side):
    graph = crop_convolutions(decompose_layers(parse_model(f"conv(4,3) {middle} avgpool(2)", (3, 13, 13))))
    assert graph.nodes[0].output_shape == (4, side, side)
    assert graph.output_shape == (4, 5, 5)


def test_gradients_stop_at_the_first_trainable_layer():
    step = build_step("conv(4,3) relu conv(4,3) relu dense(2)", frozen_fraction=0.4)
    assert list_op_names(step, 0) == ["Convolution", "AddBias"]
    assert "ConvolutionWeightGradient" in list_op_names(step, 2)
    assert "ConvolutionInputGradient" not in list_op_names(step)
    assert not step.nodes_by_name["relu_1"].has_gradient


def test_a_bias_in_front_of_batch_statistics_has_no_gradient():
    assert "BiasGradient" not in list_op_names(build_step("conv(4,3) batchnorm dense(2)"), 0)
    assert "BiasGradient" in list_op_names(build_step("conv(4,3) relu batchnorm dense(2)"), 0)


def test_elementwise_ops_and_pools_join_the_loop_of_their_convolution():
    names = list_op_names(build_step("conv(4,2) tanh avgpool(2) dropout(0.5) dense(2)"))
    first = names.index("Convolution")
    assert names[first : first + 7] == ["Convolution", "AddBias", "Tanh", "AveragePool", "RandomMask", "Store", "Dense"]


@pytest.mark.parametrize(("layout", "store_count"), [(SAMPLE_LANES, 1), (CHANNEL_LANES, 2)])
def test_channel_lanes_compute_a_cheap_activation_again_for_the_weight_gradient(layout, store_count):
    step = build_step("conv(4,1) batchnorm relu conv(4,3) avgpool(all)", layout=layout)
    assert sum(node.name.startswith("relu_2.stored") for node in step.nodes) == store_count


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("conv(32,3) conv(32,3,groups=all) concat(relu) avgpool(all) dense(2)", CHANNEL_LANES),
        ("conv(32,3) conv(32,3,groups=4)", CHANNEL_LANES),
        ("conv(24,3) concat(relu)", SAMPLE_LANES),
        ("conv(32,9)", SAMPLE_LANES),
    ],
)
def test_a_model_gets_channel_lanes_only_if_every_layer_has_kernels_for_them(text, expected):
    assert prefer_channel_lanes(parse_model(text, (3, 13, 13))).layout == expected


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("conv(64,1) conv(128,1)", CHANNEL_LANES),
        ("conv(64,1) conv(128,1) conv(64,3)", SAMPLE_LANES),
        ("conv(64,1) conv(8,1)", SAMPLE_LANES),
        ("avgpool(4) conv(64,1) conv(128,1)", SAMPLE_LANES),
    ],
)
def test_a_model_of_wide_pointwise_convolutions_gets_channel_lanes(layers, expected):
    assert select_layout(parse_model(layers, (3, 8, 8))).layout == expected


def test_the_backward_pass_keeps_nothing_of_swish_after_batch_norm():
    step = build_step("conv(4,1) batchnorm swish multiply(avgpool(all)) conv(4,1) avgpool(all)", layout=CHANNEL_LANES)
    backward_nodes = step.nodes[[node.name for node in step.nodes].index("step.loss") :]
    swish_inputs = {value for node in backward_nodes for value in node.inputs if value.startswith("swish_2")}
    assert "swish_2.again:derivative" in swish_inputs
    assert not swish_inputs & {"swish_2", "swish_2.stored", "swish_2:derivative"}


def test_a_global_average_pool_precedes_the_last_convolution_of_a_block():
    step = build_step("conv(4,1) residual(conv(8,1) tanh conv(4,1) scale) avgpool(all) dense(2)", layout=CHANNEL_LANES)
    sizes = [node.input_shape.height for node in step.nodes if isinstance(node.op, Convolution)]
    assert sizes[0] == sizes[1] > sizes[2] == 1
