"""The workloads, one per table row: presets, matrix product networks, random networks, pretrained models."""

import random
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from partrain.engine.recipe import Recipe
from partrain.errors import InputError
from partrain.models import hub
from partrain.models.notation import parse_model
from partrain.models.presets import PRESETS
from partrain.models.sources import load_pretrained_model
from partrain.models.weights import create_initial_weights
from partrain.ops.linear import LinearLayer
from partrain.ops.loss import ClassificationLoss
from partrain.ops.optimizers import OPTIMIZERS
from partrain.passes.algorithms import prefer_channel_lanes
from partrain.shapes import Shape
from partrain.training.options import Options
from tests.benchmarks.description import describe_job

MNIST_SHAPE, CIFAR_SHAPE = Shape(1, 28, 28), Shape(3, 32, 32)


@dataclass(frozen=True)
class Workload:
    """A network to train: its input `shape`, partrain's `options` with the model in notation, and its class count."""

    name: str
    shape: Shape
    options: dict
    class_count: int = 10

    @property
    def batch_size(self):
        """The batch size in samples."""
        return Options(**self.options).batch_size

    @cached_property
    def graph(self):
        """The parsed network."""
        return parse_model(self.options["model"], self.shape, self.class_count)

    @property
    def weights(self):
        """The random initial weights."""
        return create_initial_weights(self.graph, 0)

    @property
    def flops_per_sample(self):
        """The operations of direct convolution: forward, weight gradient and, after the first layer, input gradient."""
        forward_flops = [node.flop_count for node in self.graph.layers if isinstance(node.op, LinearLayer)]
        return 3 * sum(forward_flops) - forward_flops[0]

    @property
    def job(self):
        """The description for the peers. Per-layer learning rates are removed, as they would split a fused update."""
        options = Options(**self.options)
        graph = parse_model(re.sub(r",(bias_)?rate=[\d.]+", "", options.model), self.shape, self.class_count)
        optimizer = OPTIMIZERS[options.optimizer](options.momentum, options.beta2, options.weight_decay)
        recipe = Recipe(optimizer, options.lr or 0.003, options.schedule, self.batch_size, options.epochs)
        loss = ClassificationLoss(options.loss, label_smoothing=options.label_smoothing)
        return describe_job(graph, loss, recipe) | {"is_small": self.flops_per_sample * self.batch_size < 3e8}


PRETRAINED_MODEL_IDS = {model_id.split("/")[1].split(".")[0]: model_id for model_id in hub.PINS}
"""The Hugging Face id of each architecture that --models accepts."""


@dataclass(frozen=True)
class PretrainedWorkload:
    """The model `name`, a key of PRETRAINED_MODEL_IDS, with a new head and all layers trainable."""

    name: str
    batch_size: int = 32

    shape = Shape(3, 224, 224)
    class_count = 10

    @property
    def model_id(self):
        """The Hugging Face id."""
        return PRETRAINED_MODEL_IDS[self.name]

    @cached_property
    def model(self):
        """The pretrained model at `shape`, with `class_count` outputs."""
        return load_pretrained_model(self.model_id).adapt(self.shape, self.class_count)

    @property
    def graph(self):
        """The network, in the layout that the command line selects for it."""
        return prefer_channel_lanes(self.model.graph)

    @property
    def weights(self):
        """The pretrained weights."""
        return self.model.weights

    def fetch_directory(self):
        """Return the directory of the model's files, after downloading them if necessary. timm reads it offline."""
        hub.fetch_file(self.model_id, hub.WEIGHTS_FILE)
        return hub.fetch_file(self.model_id, hub.CONFIG_FILE).parent

    @property
    def job(self):
        """The description for PyTorch, with the hyperparameters of `engines.create_engine`."""
        return {
            "timm_directory": str(self.fetch_directory()),
            "input": tuple(self.shape),
            "classes": self.class_count,
            "loss": "cross_entropy",
            "smoothing": 0,
            "optimizer": "adam",
            "momentum": 0.9,
            "beta2": 0.999,
            "weight_decay": 0.01,
            "lr": 1e-4,
            "batch_size": self.batch_size,
            "is_small": False,
        }


def write_samples(workload, path, sample_count):
    """Write `sample_count` random images of `workload`, with labels, to the .npz file `path`, and return `path`."""
    images = np.random.default_rng(0).integers(256, size=(sample_count, *workload.shape), dtype=np.uint8)
    np.savez(path, x=images, y=np.arange(sample_count) % workload.class_count)
    return path


def create_preset_workload(name, batch_size):
    """Return the workload of the preset `name` at `batch_size`, without augmentation, which the peers do not apply."""
    shape = CIFAR_SHAPE if name in ("vgg", "resnet") else MNIST_SHAPE
    return Workload(f"{name}-{batch_size}", shape, PRESETS[name] | {"batch_size": batch_size, "augment": "none"})


PRESET_WORKLOADS = [
    create_preset_workload("classic", 5),
    create_preset_workload("classic", 64),
    create_preset_workload("lenet", 64),
    create_preset_workload("convnet", 128),
    create_preset_workload("vgg", 128),
    create_preset_workload("resnet", 128),
]


MATMUL_WORKLOADS = [
    Workload(name, CIFAR_SHAPE, {"model": f"{layers} dense(classes)", "batch_size": batch_size, "lr": 1e-4})
    for name, batch_size, layers in (
        ("dense-256", 256, "dense(1024) relu dense(1024) relu"),
        (
            "strided-64",
            64,
            " ".join(f"conv({channel_count},3,stride=2,pad=1) relu" for channel_count in (64, 128, 256)),
        ),
        ("pointwise-64", 64, "conv(128,2,stride=2) relu conv(256,1) relu conv(128,1) relu avgpool(all)"),
    )
]
"""Dominated by large matrix products: the peers run near peak FLOP/s, and Winograd does not apply."""


def _generate_random_layers(rng):
    activation = rng.choice(["relu"] * 6 + ["tanh", "sigmoid", "gelu", "elu", "swish", "leaky_relu(0.1)"])
    suffix = f"batchnorm {activation}" if rng.random() < 0.4 else activation
    channel_count, layers = rng.choice((1, 3, 4, 6, 8, 11, 16, 20, 32, 45, 64)), []
    for _ in range(rng.randint(1, 4)):
        stride = rng.choice((1, 1, 1, 2))
        for layer_stride in (stride, 1)[: rng.randint(1, 2)]:
            kernel_size = rng.choice((1, 2, 3, 3, 3, 3, 4, 5, 5, 7, "(3,5)"))
            padding = rng.choice((0, "same", "same"))
            layers.append(f"conv({channel_count},{kernel_size},stride={layer_stride},pad={padding}) {suffix}")
        if rng.random() < 0.2:
            layers.append(f"residual(conv({channel_count},3,pad=same) {suffix} conv({channel_count},3,pad=same))")
        if stride == 1:
            layers.append(rng.choice(("maxpool(2)", "maxpool(2)", "avgpool(2)", "maxpool(3,stride=2)")))
        channel_count = min(
            256, rng.choice((channel_count, 2 * channel_count, 2 * channel_count + 1, 4 * channel_count))
        )
    hidden = f"dense({rng.choice((50, 128, 300, 512, 1024))}) {activation}"
    head = rng.choice(("", "avgpool(all)", hidden, hidden, f"{hidden} dropout(0.5)"))
    return " ".join(filter(None, [*layers, head, "dense(classes)"]))


def generate_random_workloads(seed, count):
    """Yield `count` random workloads for `seed`.

    Input shape and batch size are drawn first, so that the limits on a step's cost do not favor small ones.
    """
    for number in range(1, count + 1):
        rng = random.Random(f"{seed} {number}")
        height = rng.choice((8, 12, 16, 28, 28, 32, 32, 48, 64, 96, 128, 224))
        width = height if rng.random() < 0.7 else min(224, max(8, round(height * rng.uniform(0.5, 2))))
        shape = Shape(rng.choice((1, 3)), height, width)
        batch_size = rng.choice([size for size in (8, 16, 32, 50, 64, 128, 256, 512) if size * height * width < 2e6])
        options = {"batch_size": batch_size, "optimizer": rng.choice(list(OPTIMIZERS)), "lr": 1e-4}
        while True:
            workload = Workload(
                f"random-{number}",
                shape,
                options | {"model": _generate_random_layers(rng)},
                rng.choice((2, 10, 37, 100)),
            )
            try:
                is_within_limits = (
                    workload.flops_per_sample * batch_size < 2e10 and workload.graph.parameter_count < 12e6
                )
            except InputError:
                continue
            if is_within_limits and batch_size * sum(node.output_shape.size for node in workload.graph.layers) < 1e8:
                yield workload
                break
