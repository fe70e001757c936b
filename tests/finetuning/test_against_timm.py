"""Fine-tuning through the command line against PyTorch, and the export against timm."""

import subprocess
import sys

import numpy as np
import pytest

import partrain
from tests.finetuning.samples import RECIPE, create_images, format_flags

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")

from tests.pretrained.torch_helpers import write_random_model  # noqa: E402


def train_and_export(name, **options):
    """Run both commands, and return the result as timm loads it."""
    flags = format_flags({"data": "data.npz", "test": 0, "model": ".", "shape": "3x64x64", "run": name} | options)
    for arguments in flags, ["export", name, "--output", f"{name}-timm", "--format", "timm"]:
        subprocess.run([sys.executable, "-m", "partrain", *arguments], check=True)
    return timm.create_model(f"local-dir:{name}-timm", pretrained=True)


@pytest.mark.parametrize("architecture", ["mobilenetv3_small_100", "resnet18"])
def test_three_sgd_steps_and_the_exported_outputs_match_pytorch(architecture, tmp_path):
    write_random_model(tmp_path, architecture, (3, 64, 64))
    images, labels = create_images(12, 64, 64)
    np.savez("data.npz", x=images, y=labels)
    recipe = RECIPE | {"freeze": "none", "lr": 0.001, "batch_size": 12, "precision": "float32"}
    expected = train_and_export("start", **recipe, epochs=0).double().train()
    actual = train_and_export("trained", **recipe, epochs=3)

    mean, std = (torch.tensor(actual.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    inputs = (torch.from_numpy(images) / 255 - mean) / std
    start = {name: tensor.clone() for name, tensor in expected.state_dict().items() if tensor.is_floating_point()}
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.001, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(expected(inputs.double()), torch.arange(12) % 3).backward()
        optimizer.step()
    for name, tensor in start.items():
        change, expected_change = actual.state_dict()[name] - tensor, expected.state_dict()[name] - tensor
        # Rounding flips a few ReLUs, and float32 weights resolve a small change only coarsely.
        assert (change - expected_change).norm() <= 0.02 * expected_change.norm() + 2e-7 * tensor.norm(), name

    with torch.no_grad():
        probabilities = actual.eval()(inputs).softmax(dim=1).numpy()
    np.testing.assert_allclose(partrain.load("trained").outputs(images), probabilities, atol=1e-4)
