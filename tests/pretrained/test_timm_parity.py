"""The timm families, the adaptation and the export, against timm itself."""

import numpy as np
import pytest

from partrain.models.hub import ModelUnavailableError, fetch_file
from partrain.models.pretrained import find_head
from partrain.models.serialization import deserialize_graph, serialize_graph
from partrain.models.sources import load_pretrained_model
from partrain.models.timm_format.architectures import ARCHITECTURES, build_timm_graph
from partrain.models.timm_format.export import build_timm_files
from partrain.shapes import Shape
from tests.pretrained.helpers import assert_close, compute_probabilities, create_images, run_graph

timm = pytest.importorskip("timm")

import torch  # noqa: E402

from tests.pretrained.torch_helpers import run_module, write_random_model  # noqa: E402

SHAPE = Shape(3, 70, 65)
"""Odd and even sizes, so that padding and rounding rules matter."""


def test_every_architecture_has_the_tensors_of_timm():
    for name in ARCHITECTURES:
        with torch.device("meta"):
            state = timm.create_model(name, num_classes=7).state_dict()
        expected = {key: tuple(tensor.shape) for key, tensor in state.items() if "num_batches_tracked" not in key}
        _, stored_tensors = build_timm_graph(name, {}, SHAPE, 7)
        assert dict(stored_tensors.values()) == expected, name


@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [
        ("resnet10t", {"act_layer": "silu"}),
        ("resnext50d_32x4d", {"layers": [1, 2, 1, 1], "channels": [16, 32, 48, 64]}),
        ("resnet18", {"layers": [2, 1, 1, 1], "channels": [64, 16, 24, 32], "drop_rate": 0.1}),
        ("mobilenetv2_035", {}),
        ("tf_mobilenetv3_small_075", {}),
        ("mobilenetv4_conv_small_035", {"bn_eps": 0.01}),
        ("tf_efficientnet_lite0", {}),
        ("tf_efficientnetv2_b0", {}),
        ("convnext_atto_ols", {"depths": [1, 1, 2, 1], "head_norm_first": True}),
        ("convnext_tiny", {"depths": [1, 1, 1, 1], "dims": [8, 16, 24, 32], "head_hidden_size": 12, "norm_eps": 1e-3}),
    ],
)
def test_random_model_has_the_outputs_of_timm(tmp_path, architecture, model_args):
    module, images = write_random_model(tmp_path, architecture, SHAPE, **model_args), create_images(SHAPE)
    model = load_pretrained_model(str(tmp_path)).adapt(SHAPE)
    graph = deserialize_graph(serialize_graph(model.graph), SHAPE, "")
    assert graph == model.graph
    assert_close(run_graph(graph, model.weights, images), run_module(module, images))


@pytest.mark.parametrize("channel_count", [1, 2, 5])
def test_first_convolution_is_adapted_as_in_timm(tmp_path, channel_count):
    write_random_model(tmp_path, "mobilenetv3_small_050", SHAPE)
    model = load_pretrained_model(str(tmp_path))
    expected = timm.models.adapt_input_conv(channel_count, torch.tensor(model.weights["0/kernel"]))
    np.testing.assert_allclose(model.adapt(Shape(channel_count, 64, 64)).weights["0/kernel"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "model_args", "channel_count"),
    [
        ("resnet10t", {}, 1),
        ("mobilenetv3_small_050", {}, 3),
        ("convnext_tiny", {"depths": [1, 1, 1, 1], "dims": [8, 16, 24, 32]}, 4),
    ],
)
def test_timm_loads_an_export_with_the_same_outputs(tmp_path, architecture, model_args, channel_count):
    write_random_model(tmp_path, architecture, SHAPE, **model_args)
    shape = Shape(channel_count, 64, 96)
    model = load_pretrained_model(str(tmp_path)).adapt(shape, 2)
    kernel_name = find_head(model.graph).get_tensor_name("kernel")
    kernel = np.random.default_rng(0).standard_normal(model.weights[kernel_name].shape, np.float32)
    weights = model.weights | {kernel_name: kernel}
    files = build_timm_files(model.graph, weights, model.timm_config, ["ant", "bee"], model.mean, model.std)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    module, images = timm.create_model(f"local-dir:{tmp_path}", pretrained=True), create_images(shape)
    assert_close(run_module(module, images), run_graph(model.graph, weights, images))
    config = timm.data.resolve_model_data_config(module)
    assert tuple(config["input_size"]) == shape
    np.testing.assert_allclose(np.multiply([config["mean"], config["std"]], 255), [model.mean, model.std], rtol=1e-6)
    assert module.pretrained_cfg["label_names"] == ["ant", "bee"]


@pytest.mark.parametrize(
    "repo_id",
    [
        "timm/mobilenetv3_small_100.lamb_in1k",
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "timm/convnext_atto.d2_in1k",
    ],
)
def test_compiled_model_has_the_probabilities_of_timm(repo_id):
    try:
        model = load_pretrained_model(repo_id).adapt(Shape(3, 64, 64))
    except ModelUnavailableError as error:
        pytest.skip(str(error))
    directory = fetch_file(repo_id, "config.json").parent
    module = timm.create_model(f"local-dir:{directory}", pretrained=True)
    blocks = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 8), np.uint8)
    raw_images = blocks.repeat(8, axis=2).repeat(8, axis=3)
    mean, std = (np.float32(module.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    logits = run_module(module, (raw_images / np.float32(255) - mean) / std)
    expected = torch.softmax(torch.from_numpy(logits), 1).numpy()
    np.testing.assert_allclose(compute_probabilities(model, raw_images), expected, rtol=0, atol=1e-4)
