import json

import numpy as np
import onnx
import onnxruntime
import pytest

from partrain.store.export import build_onnx_model
from partrain.training.model import Model
from tests.kernels import cases
from tests.store.samples import compute_reference, create_checkpoint, create_images

CASES = {
    "convolutions": create_checkpoint(
        "conv(4,(3,2),stride=(2,1),pad=same) relu conv(4,4,stride=3,pad=fit,bias=position) tanh "
        "conv(5,2,stride=2,pad=(2,1),bias=none) sigmoid dense(classes)",
        (3, 12, 11),
    ),
    "pools": create_checkpoint(
        "conv(4,2) batchnorm gelu maxpool(3,stride=2) elu(0.5) minpool((2,1)) leaky_relu(0.1) avgpool(2,stride=1) "
        "dropout(0.5) conv(classes,1) avgpool(all)",
        (2, 14, 13),
    ),
    "maps after dense": create_checkpoint(
        "dense(6,bias=position) batchnorm swish(1.5) residual(dense(6,bias=none) softplus residual(conv(6,1) softsign))"
        " dense(4) conv(3,2,pad=1) hard_tanh dense(classes) hard_sigmoid",
        loss="mse",
    ),
    "regressed maps": create_checkpoint("conv(2,3,stride=2) dropout(0.1)", classes=()),
    "regressed values": create_checkpoint("dense(1)", classes=()),
}


def exported(checkpoint, x):
    model = build_onnx_model(checkpoint)
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["outputs"], {"images": x.astype("f4")})[0]


@pytest.mark.parametrize("case", cases.CASES.values(), ids=cases.CASES)
def test_every_word_has_an_export_rule_that_matches_the_reference(case):
    """The kernels' table has every word, so a new layer needs no row here."""
    checkpoint = create_checkpoint(case.layers, case.shape, classes=())
    x = create_images(checkpoint, records=3)
    outputs = exported(checkpoint, x)
    expected = compute_reference(checkpoint, x).outputs.reshape(outputs.shape)
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("checkpoint", CASES.values(), ids=CASES)
def test_onnx_runtime_matches_the_reference(checkpoint):
    x = create_images(checkpoint)
    outputs = exported(checkpoint, x)
    assert outputs.std(axis=0).max() > 1e-3
    np.testing.assert_allclose(
        outputs, compute_reference(checkpoint, x).outputs.reshape(outputs.shape), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("checkpoint", CASES.values(), ids=CASES)
def test_onnx_runtime_matches_the_models_outputs(checkpoint):
    x = create_images(checkpoint)
    with Model(checkpoint) as model:
        np.testing.assert_allclose(exported(checkpoint, x), model.outputs(x), rtol=0, atol=1e-5, strict=True)


def test_the_metadata_has_the_classes_and_the_image_rule():
    checkpoint = create_checkpoint(classes=("=a", "猫", "\udcff"))
    metadata = (
        onnxruntime.InferenceSession(build_onnx_model(checkpoint).SerializeToString())
        .get_modelmeta()
        .custom_metadata_map
    )
    assert json.loads(metadata["classes"]) == ["=a", "猫", "\udcff"]
    assert metadata["image_rule"] == checkpoint.preparation.image_rule
