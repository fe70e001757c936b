"""Reading and writing timm's format, on a tiny hand-written model."""

import hashlib
import json
import struct

import numpy as np
import pytest
import safetensors.numpy

from partrain.errors import InputError
from partrain.models.notation import parse_model
from partrain.models.sources import is_pretrained_source, load_pretrained_model
from partrain.models.timm_format.export import build_timm_files
from partrain.models.weights import create_initial_weights
from tests.pretrained.helpers import create_tiny_tensors, write_tiny_model


def test_configuration_gives_the_preprocessing_and_the_labels(tmp_path):
    settings = {"input_size": [3, 64, 32], "mean": [0.2], "std": [0.2, 0.4, 1], "interpolation": "bilinear"}
    settings |= {"crop_pct": 0.95, "crop_mode": "squash", "license": "mit", "num_classes": 1000, "unknown": 1}
    model = load_pretrained_model(write_tiny_model(tmp_path, pretrained_cfg=settings, label_names=["a", "b", "c"]))
    assert (model.graph.input_shape, model.graph.output_shape) == ((3, 64, 32), (3, 1, 1))
    assert (model.mean.tolist(), model.std.tolist()) == ([51, 51, 51], [51, 102, 255])
    assert (model.interpolation, model.crop_fraction, model.crop_mode) == ("bilinear", 0.95, "squash")
    assert (model.label_names, model.license) == (("a", "b", "c"), "mit")


def test_flat_configuration_of_early_versions_is_read(tmp_path):
    source, path = write_tiny_model(tmp_path), tmp_path / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config.pop("pretrained_cfg") | config | {"labels": {"0": "a", "2": "c"}}))
    model = load_pretrained_model(source)
    assert (model.graph.input_shape, model.label_names) == ((3, 32, 32), ("a", "1", "c"))


def test_a_model_without_a_head_gets_one_that_exports(tmp_path):
    tensors = {name: values for name, values in create_tiny_tensors().items() if "head.fc" not in name}
    model = load_pretrained_model(write_tiny_model(tmp_path, tensors, num_classes=0)).adapt(output_count=4)
    files = build_timm_files(model.graph, model.weights, model.timm_config, None, model.mean, model.std)
    assert safetensors.numpy.load(files["model.safetensors"])["head.fc.weight"].shape == (4, 8)


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_half_precision_is_widened(tmp_path, dtype):
    # Multiples of 1/8 are exact in both formats.
    tensors = {name: np.round(values * 8) / 8 for name, values in create_tiny_tensors().items()}
    expected = load_pretrained_model(write_tiny_model(tmp_path, tensors)).weights
    header, data = {}, b""
    for name, values in tensors.items():
        chunk = (values.astype("<f2") if dtype == "F16" else values.view("<u2")[..., 1::2]).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(chunk)]}
        data += chunk
    encoded = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    for name, values in load_pretrained_model(str(tmp_path)).weights.items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_every_mismatched_tensor_is_named(tmp_path):
    tensors = create_tiny_tensors()
    del tensors["stem.1.bias"]
    tensors |= {"extra": np.zeros(1, "f4"), "head.fc.bias": np.zeros(4, "f4"), "stem.0.bias": np.zeros(8, "i1")}
    with pytest.raises(InputError) as error:
        load_pretrained_model(write_tiny_model(tmp_path, tensors))
    for expected in ("missing tensors: stem.1.bias", "'extra'", "head.fc.bias is [4] instead of [3]", "0.bias is I8"):
        assert expected in str(error.value)


def test_a_tensor_with_nan_is_named(tmp_path):
    with pytest.raises(InputError, match=r"stem\.1\.bias .* NaN"):
        load_pretrained_model(write_tiny_model(tmp_path, create_tiny_tensors() | {"stem.1.bias": np.full(8, np.nan)}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "vit_base_patch16_224"}, "'vit_base_patch16_224' is not supported.*ONNX"),
        ({"architecture": "resnet19"}, "the closest is resnet18"),
        ({"model_args": {"use_grn": True, "global_pool": "max"}}, "global_pool='max', use_grn=True"),
        ({"model_args": {"depths": [1, 1, 1, 10**9]}}, "depths"),
        ({"model_args": {"in_chans": -1}}, "config.json"),
        ({"pretrained_cfg": {"std": [0, 1, 1]}}, "pretrained_cfg.std"),
        ({"pretrained_cfg": {"input_size": [3, 224]}}, "pretrained_cfg.input_size"),
        ({"num_classes": "many"}, "num_classes"),
    ],
)
def test_an_invalid_configuration_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        load_pretrained_model(write_tiny_model(tmp_path, **changes))


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(tmp_path, file_name):
    source, path = write_tiny_model(tmp_path), tmp_path / file_name
    for content in (path.read_bytes()[:-9], b"", b"{}"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=file_name):
            load_pretrained_model(source)
    path.unlink()
    with pytest.raises(InputError, match=f"Cannot read .*{file_name}"):
        load_pretrained_model(source)


def test_weights_must_have_the_pinned_digest(tmp_path):
    source = write_tiny_model(tmp_path)
    digest = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert load_pretrained_model(source, sha256=digest).source == source
    with pytest.raises(InputError, match=f"has the SHA-256 {digest}"):
        load_pretrained_model(source, sha256="0" * 64)


def test_export_has_the_tensors_that_were_read(tmp_path):
    model = load_pretrained_model(write_tiny_model(tmp_path))
    files = build_timm_files(model.graph, model.weights, model.timm_config, None, model.mean, model.std)
    np.testing.assert_equal(safetensors.numpy.load(files["model.safetensors"]), create_tiny_tensors())


def test_export_refuses_a_graph_of_another_source(tmp_path):
    graph = parse_model("dense(3)", (3, 32, 32))
    for timm_config in (None, load_pretrained_model(write_tiny_model(tmp_path)).timm_config):
        with pytest.raises(InputError, match="--format onnx"):
            build_timm_files(graph, create_initial_weights(graph, 0), timm_config, None, 0, 1)


def test_pretrained_sources_are_distinguished_from_other_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "models" / "tiny")
    (tmp_path / "runs" / "first").mkdir(parents=True)
    assert all(map(is_pretrained_source, ["timm/resnet18.a1_in1k", "models/tiny", "model.onnx"]))
    assert not any(map(is_pretrained_source, ["lenet", "runs/first", "runs/best.h5", "conv(8,3) relu " * 50, "../a"]))
