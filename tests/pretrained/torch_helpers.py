"""Creates and runs PyTorch models. Import it after `pytest.importorskip("timm")`."""

import json

import timm
import torch
from safetensors.torch import save_file


def randomize_weights(module, input_shape):
    """Return `module` in inference mode, with every tensor affecting its output and with activations of order 1."""
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, *((-0.3, 0.3) if name.endswith("bias") else (0.3, 0.9)))
        else:
            torch.nn.init.kaiming_normal_(parameter, nonlinearity="linear")
    norms = [norm for norm in module.modules() if isinstance(norm, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.randn(8, *input_shape))
        for norm in norms:
            norm.running_var.mul_(torch.empty_like(norm.running_var).uniform_(1, 1.1)).add_(1e-3)
    return module.eval()


def run_module(module, images):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(images)).numpy()


def write_random_model(directory, architecture, input_shape, class_count=7, **model_args):
    """Write a timm model with random weights to `directory`, and return the module."""
    module = randomize_weights(timm.create_model(architecture, num_classes=class_count, **model_args), input_shape)
    config = {"architecture": architecture, "num_classes": class_count, "model_args": model_args, "pretrained_cfg": {}}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.contiguous() for name, tensor in module.state_dict().items()}, directory / "model.safetensors"
    )
    return module
