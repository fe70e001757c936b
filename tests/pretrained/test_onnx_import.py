"""The ONNX import, on hand-written files and on partrain's own exports, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import partrain
from partrain.errors import InputError
from partrain.models.pretrained import find_head
from partrain.models.sources import load_pretrained_model
from partrain.store.export import build_onnx_model
from partrain.store.run_directory import read_checkpoint
from tests.pretrained.helpers import (
    assert_close,
    compute_probabilities,
    create_images,
    create_onnx_model,
    run_graph,
    run_onnx,
)

SHAPE = 3, 10, 10


def create_classifier(*nodes, prefix=(), **constants):
    """Return a convolution to `x`, then `nodes` from `x` to `y`, a pool and a head. `prefix` computes `normalized`."""
    rng = np.random.default_rng(0)
    weights = {"kernel": rng.standard_normal((4, 3, 3, 3), "f4"), "matrix": rng.standard_normal((4, 5), "f4")}
    nodes = [
        *prefix,
        make_node("Conv", ["normalized" if prefix else "images", "kernel"], ["x"]),
        *(nodes or [make_node("Relu", ["x"], ["y"])]),
        make_node("GlobalAveragePool", ["y"], ["pooled"]),
        make_node("Flatten", ["pooled"], ["flat"]),
        make_node("MatMul", ["flat", "matrix"], ["logits"]),
    ]
    return create_onnx_model(nodes, weights | {name: np.asarray(x) for name, x in constants.items()}, SHAPE)


def import_model(directory, onnx_model):
    onnx.save(onnx_model, directory / "model.onnx")
    return load_pretrained_model(str(directory / "model.onnx"))


VALID_MODELS = {
    "swish": (
        create_classifier(make_node("Sigmoid", ["x"], ["s"]), make_node("Mul", ["s", "x"], ["y"])),
        ["swish"],
    ),
    "hard swish as arithmetic": (
        create_classifier(
            make_node("Add", ["x", "three"], ["a"]),
            make_node("Clip", ["a", "zero", "six"], ["b"]),
            make_node("Mul", ["x", "b"], ["c"]),
            make_node("Div", ["c", "six"], ["y"]),
            zero=np.float32(0),
            three=np.float32(3),
            six=np.float32(6),
        ),
        ["hard_swish"],
    ),
    "an activation plus its input": (
        create_classifier(make_node("Tanh", ["x"], ["t"]), make_node("Add", ["x", "t"], ["y"])),
        ["tanh", "add"],
    ),
    "a bias whose input has another consumer": (
        create_classifier(
            make_node("Add", ["x", "bias"], ["a"]),
            make_node("Mul", ["a", "x"], ["y"]),
            bias=np.float32([1, 2, 3, 4]).reshape(4, 1, 1),
        ),
        ["scale", "multiply"],
    ),
    "a Pad before a convolution": (
        create_classifier(
            make_node("Pad", ["x", "pads"], ["p"]),
            make_node("Conv", ["p", "depthwise"], ["y"], strides=[2, 2], group=4),
            pads=[0, 0, 0, 0, 0, 0, 1, 1],
            depthwise=np.arange(36, dtype="f4").reshape(4, 1, 3, 3),
        ),
        ["conv"],
    ),
    "slices in another order": (
        create_classifier(
            make_node("Slice", ["x", "last", "end", "one"], ["a"]),
            make_node("Slice", ["x", "zero", "last", "one"], ["b"]),
            make_node("Concat", ["a", "b"], ["y"], axis=1),
            zero=[0],
            one=[1],
            last=[-1],
            end=[2**63 - 1],
        ),
        ["slice", "slice", "concat"],
    ),
}


@pytest.mark.parametrize("name", VALID_MODELS)
def test_operators_become_layers_with_the_same_outputs(tmp_path, name):
    (onnx_model, expected_keywords), images = VALID_MODELS[name], create_images(SHAPE)
    model = import_model(tmp_path, onnx_model)
    assert [node.op.keyword for node in model.graph.nodes] == ["conv", *expected_keywords, "avgpool", "dense"]
    assert_close(run_graph(model.graph, model.weights, images), run_onnx(onnx_model, images))


def test_a_last_convolution_of_one_position_is_the_head(tmp_path):
    nodes = [make_node("GlobalMaxPool", ["images"], ["x"]), make_node("Conv", ["x", "kernel"], ["y"])]
    kernel = np.arange(15, dtype="f4").reshape(5, 3, 1, 1)
    model = import_model(tmp_path, create_onnx_model(nodes, {"kernel": kernel}, SHAPE))
    np.testing.assert_array_equal(model.weights[find_head(model.graph).get_tensor_name("kernel")], kernel[:, :, 0, 0])


@pytest.mark.parametrize("scale", [1, 255])
def test_normalization_in_the_file_becomes_mean_and_std(tmp_path, scale):
    prefix = make_node("Sub", ["images", "mean"], ["a"]), make_node("Div", ["a", "std"], ["normalized"])
    mean, std = np.float32([[0.2, 0.4, 0.6], [0.1, 0.2, 0.4]]).reshape(2, 3, 1, 1) * scale
    model = import_model(tmp_path, create_classifier(prefix=prefix, mean=mean, std=std))
    assert model.graph.nodes[0].op.keyword == "conv"
    np.testing.assert_allclose([model.mean, model.std], [[51, 102, 153], [25.5, 51, 102]], rtol=1e-6)


def test_normalization_defaults_to_that_of_imagenet(tmp_path):
    model = import_model(tmp_path, create_classifier())
    np.testing.assert_allclose([model.mean, model.std], [[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]], rtol=1e-6)


def test_ultralytics_metadata_gives_labels_and_a_unit_range(tmp_path):
    onnx_model = create_classifier()
    metadata = {"author": "Ultralytics", "names": str(dict(enumerate("abcde"))), "license": "AGPL-3.0"}
    onnx.helper.set_model_props(onnx_model, metadata)
    model = import_model(tmp_path, onnx_model)
    assert (model.label_names, model.license) == (tuple("abcde"), "AGPL-3.0")
    assert (model.mean.tolist(), model.std.tolist()) == ([0] * 3, [255] * 3)


def test_own_export_imports_with_the_same_probabilities(tmp_path):
    layers = (
        "conv(8,3,bias=position) tanh minpool(2) conv(8,2,pad=same,bias=none) batchnorm swish(1.5) "
        "residual(conv(8,3,pad=1,groups=2) layernorm gelu) avgpool(2,rounding=ceil) elu(0.5) "
        "conv(4,2,stride=2,pad=fit) dense(6) batchnorm softplus dropout(0.2) dense(classes)"
    )
    images = np.random.default_rng(0).integers(0, 256, (32, 3, 12, 12), np.uint8)
    labels = np.array(["ant", "bee"] * 16)
    partrain.train((images, labels), model=layers, epochs=1, batch_size=8, workers=1, run=tmp_path / "run")
    onnx_model = build_onnx_model(read_checkpoint(tmp_path / "run"))
    model = import_model(tmp_path, onnx_model)
    assert model.label_names == ("ant", "bee")
    assert_close(compute_probabilities(model, images), run_onnx(onnx_model, images.astype(np.float32)))


def test_all_unsupported_operators_are_named(tmp_path):
    onnx_model = create_classifier(
        make_node("LRN", ["x"], ["a"], size=3),
        make_node("Softmax", ["a"], ["b"]),
        make_node("Relu", ["b"], ["y"], domain="vendor"),
    )
    with pytest.raises(InputError, match=r"not supported: LRN, Softmax, vendor\.Relu\."):
        import_model(tmp_path, onnx_model)


@pytest.mark.parametrize(
    ("onnx_model", "message"),
    [
        (create_classifier(make_node("Clip", ["x", "", "high"], ["y"]), high=np.float32(50)), "Clip node 'y'"),
        (create_classifier(make_node("Concat", ["x", "x"], ["y"], axis=2)), "Concat node 'y', only"),
        (create_classifier(make_node("Reshape", ["x", "to"], ["y"]), to=[0, 2, 2, 8, 8]), r"to \(1, 2, 2, 8, 8\)"),
        (create_classifier(make_node("Conv", ["x", "kernel"], ["y"])), "Conv node 'y', its kernel has the shape"),
        (create_classifier(make_node("MaxPool", ["x"], ["y"], kernel_shape=[3, 3], pads=[1, 0, 0, 0])), "asymmetric"),
        (create_classifier(kernel=np.full((4, 3, 3, 3), np.nan, "f4")), "NaN"),
        (create_classifier(make_node("Relu", ["undefined"], ["y"])), "model.onnx"),
    ],
    ids=["clip", "concat", "reshape", "kernel", "padding", "nan", "undefined"],
)
def test_an_unsupported_form_is_named(tmp_path, onnx_model, message):
    with pytest.raises(InputError, match=message):
        import_model(tmp_path, onnx_model)


@pytest.mark.parametrize("content", [b"", b"text\n" * 9, create_classifier().SerializeToString()[:-90], None])
def test_a_damaged_or_missing_file_is_an_input_error(tmp_path, content):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.onnx"):
        load_pretrained_model(str(tmp_path / "model.onnx"))


@pytest.fixture
def external_model(tmp_path):
    """The path of a model whose weights are in weights.bin beside it."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(create_classifier(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_beside_the_model_is_read(external_model):
    model, images = load_pretrained_model(str(external_model)), create_images(SHAPE)
    assert_close(run_graph(model.graph, model.weights, images), run_onnx(create_classifier(), images))


@pytest.mark.parametrize("location", ["../weights.bin", "absolute", "file_link", "directory_link/weights.bin"])
def test_external_data_outside_the_directory_is_refused(tmp_path, external_model, location):
    outside = external_model.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external_model.with_name("file_link").symlink_to(outside)
    external_model.with_name("directory_link").symlink_to(tmp_path)
    onnx_model = onnx.load(external_model, load_external_data=False)
    for entry in (entry for tensor in onnx_model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = str(outside) if location == "absolute" else location
    external_model.write_bytes(onnx_model.SerializeToString())
    with pytest.raises(InputError, match="not a valid ONNX model"):
        load_pretrained_model(str(external_model))
