"""Builds PyTorch modules, optimizers and schedulers from a job description, for benchmarks and parity tests."""

import math
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional


class Lambda(nn.Module):
    """Applies `function` to its input."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    """Adds its input to the output of its submodules."""

    def forward(self, x):
        return x + super().forward(x)


class Dense(nn.Linear):
    """A linear layer from (sample, channel, height, width) to (sample, feature, 1, 1)."""

    def forward(self, x):
        return super().forward(x.flatten(1))[:, :, None, None]


class AsymmetricallyPaddedConv2d(nn.Conv2d):
    """A convolution with zero padding `pads`: (before, after) for the height and for the width."""

    def __init__(self, *arguments, pads, **options):
        super().__init__(*arguments, **options)
        self.pads = (*pads[1], *pads[0])

    def forward(self, x):
        return super().forward(functional.pad(x, self.pads))


def create_weighted_module(layer):
    """Return the module of the conv or dense `layer`, with its learning rate multipliers in `rates`."""
    out_channels, bias = layer["output"][0], {"map": True, "none": False}[layer["bias"]]
    if layer["op"] == "dense":
        module = Dense(math.prod(layer["input"]), out_channels, bias)
    else:
        geometry = layer["input"][0], out_channels, layer["kernel"], layer["stride"]
        before, after = zip(*layer["pads"], strict=True)
        if before == after:
            module = nn.Conv2d(*geometry, before, bias=bias)
        else:
            module = AsymmetricallyPaddedConv2d(*geometry, bias=bias, pads=layer["pads"])
    module.rates = {"weight": layer["rate"], "bias": layer["bias_rate"]}
    return module


def create_pool_module(pool_class, layer):
    """Return a `pool_class` module for `layer`, or adaptive pooling for a global average."""
    if pool_class is nn.AvgPool2d and layer["kernel"] == layer["input"][1:]:
        return nn.AdaptiveAvgPool2d(1)
    return pool_class(layer["kernel"], layer["stride"])


MODULES = {
    "conv": create_weighted_module,
    "dense": create_weighted_module,
    "avgpool": lambda layer: create_pool_module(nn.AvgPool2d, layer),
    "maxpool": lambda layer: create_pool_module(nn.MaxPool2d, layer),
    "minpool": lambda layer: nn.Sequential(
        Lambda(torch.neg), create_pool_module(nn.MaxPool2d, layer), Lambda(torch.neg)
    ),
    "batchnorm": lambda layer: nn.BatchNorm2d(layer["input"][0]),
    "dropout": lambda layer: nn.Dropout(layer["probability"]),
    "residual": lambda layer: Residual(create_modules(layer["layers"])),
    "sigmoid": lambda _: nn.Sigmoid(),
    "tanh": lambda _: nn.Tanh(),
    "relu": lambda _: nn.ReLU(),
    "leaky_relu": lambda layer: nn.LeakyReLU(layer["slope"]),
    "elu": lambda layer: nn.ELU(layer["alpha"]),
    "gelu": lambda _: nn.GELU("tanh"),
    "swish": lambda layer: nn.SiLU() if layer["beta"] == 1 else Lambda(lambda x: x * torch.sigmoid(layer["beta"] * x)),
    "softplus": lambda _: nn.Softplus(),
    "softsign": lambda _: nn.Softsign(),
    "hard_tanh": lambda _: nn.Hardtanh(),
    "hard_sigmoid": lambda _: nn.Hardsigmoid(),
}


def create_modules(layers):
    """Return the modules of `layers` in order, keyed by layer index."""
    modules, previous_op = OrderedDict(), None
    for layer in layers:
        modules[str(layer["index"])] = module = MODULES[layer["op"]](layer)
        if layer["op"] == "relu":
            module.inplace = previous_op in ("conv", "batchnorm", "residual")
        previous_op = layer["op"]
    return modules


def build_model(description):
    """Return the model of `description`, and check its parameter count against partrain's."""
    model = nn.Sequential(create_modules(description["layers"]))
    assert sum(parameter.numel() for parameter in model.parameters()) == description["parameters"]
    return model


def create_criterion(description):
    """Return the loss of `description`, as a function of outputs (sample, class) and labels (sample)."""

    def compute_squared_error(outputs, labels):
        smoothing, classes = description["smoothing"], description["classes"]
        targets = torch.full_like(outputs, smoothing / classes).scatter_(
            1, labels[:, None], 1 - smoothing + smoothing / classes
        )
        return functional.mse_loss(outputs, targets, reduction="sum") / (2 * len(outputs))

    def compute_cross_entropy(outputs, labels):
        return functional.cross_entropy(outputs, labels, label_smoothing=description["smoothing"])

    return compute_squared_error if description["loss"] == "mse" else compute_cross_entropy


def create_optimizer(description, model):
    """Return the optimizer of `description` for `model`, fused where PyTorch supports it.

    Weight decay applies only to conv and dense weights, and is independent of a layer's `rate=`.
    """
    groups = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            rate = getattr(module, "rates", {}).get(name, 1)
            decay = description["weight_decay"] / rate if parameter.ndim > 1 else 0
            groups.setdefault((rate, decay), []).append(parameter)
    groups = [
        {"params": parameters, "lr": description["lr"] * rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]
    betas = description["momentum"], description["beta2"]
    match description["optimizer"]:
        case "sgd":
            return torch.optim.SGD(groups, momentum=description["momentum"], fused=True)
        case "adam":
            return torch.optim.AdamW(groups, betas=betas, fused=True)
        case "nadam":
            return torch.optim.NAdam(groups, betas=betas, decoupled_weight_decay=True, foreach=True)


def create_scheduler(description, optimizer, steps):
    """Return the learning rate scheduler of `description` for `optimizer`, over a total of `steps` steps."""
    schedules = torch.optim.lr_scheduler
    match description["schedule"]:
        case "constant":
            return schedules.ConstantLR(optimizer, 1)
        case "cosine":
            return schedules.CosineAnnealingLR(optimizer, steps)
        case "one-cycle":
            max_rates = [group["lr"] for group in optimizer.param_groups]
            return schedules.OneCycleLR(optimizer, max_rates, total_steps=steps, cycle_momentum=False)
