"""Embeddings and Grad-CAM against PyTorch's forward pass and autograd."""

import numpy as np
import pytest

import partrain
from tests.finetuning.samples import create_images

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")

from tests.pretrained.torch_helpers import write_random_model  # noqa: E402

functional = torch.nn.functional


def normalize_images(model, images):
    mean, std = (values[:, None, None] for values in (model.checkpoint.mean, model.checkpoint.std))
    return torch.from_numpy((images - mean) / std).double()


def compute_grad_cam(features, outputs, size, output_index=None):
    scores = outputs.max(dim=1).values if output_index is None else outputs[:, output_index]
    (gradients,) = torch.autograd.grad(scores.sum(), features, retain_graph=True)
    heatmaps = (gradients.mean(dim=(2, 3), keepdim=True) * features).sum(dim=1, keepdim=True).relu()
    heatmaps = functional.interpolate(heatmaps, size, mode="bilinear")[:, 0]
    return (heatmaps / heatmaps.amax(dim=(1, 2), keepdim=True)).nan_to_num().detach().numpy()


@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [
        ("resnet18", {"layers": [1, 1, 1, 1], "channels": [16, 16, 24, 40]}),
        ("mobilenetv3_small_050", {}),
        ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [16, 16, 24, 40]}),
    ],
)
def test_pretrained_model_matches_timm(architecture, model_args, tmp_path):
    module = write_random_model(tmp_path, architecture, (3, 224, 224), **model_args).double()
    with partrain.load(tmp_path, workers=1, precision="float32") as model:
        images, _ = create_images(3, *model.graph.input_shape[1:])
        features = module.forward_features(normalize_images(model, images))
        expected = module.forward_head(features, pre_logits=True).detach().numpy()
        np.testing.assert_allclose(model.embed(images), expected, atol=1e-4 * np.abs(expected).max())
        for target in None, 4:
            expected = compute_grad_cam(features, module.forward_head(features), images.shape[2:], target)
            assert expected.max() == 1
            np.testing.assert_allclose(model.explain(images, target=target), expected, atol=2e-3)


@pytest.mark.parametrize("is_regression", [False, True])
def test_notation_model_matches_pytorch(is_regression):
    images, labels = create_images(37, 14, 19)
    targets = images.mean(axis=(2, 3))[:, :2] if is_regression else labels
    layers = f"conv(5,3) relu maxpool(2) dropout(0.2) dense(9) tanh dense({2 if is_regression else 3})"
    task = "regress" if is_regression else "classify"
    with partrain.train((images, targets), model=layers, task=task, epochs=2, workers=1, quiet=True).model as model:
        weights = {name: torch.tensor(values).double() for name, values in model.checkpoint.weights.items()}
        inputs = normalize_images(model, images).requires_grad_()
        features = functional.conv2d(inputs, weights["0/kernel"], weights["0/bias"].flatten()).relu()
        pooled = functional.max_pool2d(features, 2).flatten(1)
        hidden = functional.linear(pooled, weights["4/kernel"], weights["4/bias"].flatten()).tanh()
        outputs = functional.linear(hidden, weights["6/kernel"], weights["6/bias"].flatten())
        np.testing.assert_allclose(model.embed(images), hidden.detach(), atol=1e-5)
        for target, output_index in [(None, 0), (1, 1)] if is_regression else [(None, None), ("red", 2)]:
            expected = compute_grad_cam(features, outputs, (14, 19), output_index)
            assert expected.max() == 1
            np.testing.assert_allclose(model.explain(images, target=target), expected, atol=1e-3)
