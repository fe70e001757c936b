import itertools
import math

import pytest

from partrain.models.notation import parse_model
from partrain.shapes import Shape
from tests.reference.layers import compute_padding

LENET = "conv(6,5,pad=2) relu maxpool(2) conv(16,5) relu maxpool(2) dense(120) relu dense(84) relu dense(10)"


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("conv(4,3)", (4, 8, 9)),
        ("conv(4,(2,5),stride=(3,1),pad=(0,1))", (4, 3, 9)),
        ("conv(4,1,pad=3)", (4, 16, 17)),
        ("conv(4,3,stride=2,pad=fit)", (4, 5, 5)),
        ("conv(4,20,stride=3,pad=same)", (4, 4, 4)),
        ("dense(7)", (7, 1, 1)),
        ("maxpool(3)", (3, 3, 3)),
        ("minpool(3,stride=1)", (3, 8, 9)),
        ("avgpool(all)", (3, 1, 1)),
        ("batchnorm dropout(0.5) residual(relu)", (3, 10, 11)),
    ],
)
def test_output_shapes(text, output):
    assert parse_model(text, Shape(3, 10, 11)).output_shape == output


@pytest.mark.parametrize("pad", ["same", "fit"])
def test_named_padding_follows_its_formula(pad):
    for n, k, s in itertools.product(range(5, 14), range(1, 6), range(1, 7)):
        (node,) = parse_model(f"conv(1,{k},stride={s},pad={pad})", Shape(1, n, n)).layers
        axis = node.op.get_axes(node.input_shape)[0]
        assert axis.output_size == (math.ceil(n / s) if pad == "same" else math.ceil((n - k) / s) + 1)
        assert axis.padding == compute_padding(pad, (n, n), (k, k), (s, s))[0][0]


def test_layers_are_numbered_in_reading_order_and_tensors_have_pytorchs_axes():
    text = "conv(8,(3,2),bias=position) residual(conv(8,1,bias=none) batchnorm) dense(10)"
    graph = parse_model(text, Shape(3, 6, 6))
    learned = {
        "0/kernel": (8, 3, 3, 2),
        "0/bias": (8, 4, 5),
        "2/kernel": (8, 8, 1, 1),
        "3/scale": (8,),
        "3/bias": (8,),
        "4/kernel": (10, 160),
        "4/bias": (10,),
    }
    assert graph.trainable_shapes == learned
    assert graph.tensor_shapes == learned | {"3/mean": (8,), "3/variance": (8,)}


def test_lenet_has_its_known_size():
    graph = parse_model(LENET, Shape(1, 28, 28))
    assert graph.parameter_count == 61_706
    assert sum(node.flop_count for node in graph.layers if node.parameters) == 2 * 416_520
