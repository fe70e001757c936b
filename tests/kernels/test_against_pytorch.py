"""From the same weights, ten steps end where PyTorch's do."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from partrain.ops.loss import ClassificationLoss
from partrain.ops.optimizers import Adam, NAdam, Sgd
from tests.benchmarks.description import describe_job
from tests.kernels.cases import Case
from tests.kernels.checks import start_engine
from tests.reference.model import normalize

torch = pytest.importorskip("torch")
peer = pytest.importorskip("tests.benchmarks.peers.torch_network")

SMOOTHED = ClassificationLoss(label_smoothing=0.2)

# PyTorch's SGD adds its decay to the gradient, where partrain's scales the kernel, so SGD goes without.
RUNS = {
    "sgd": Case(
        "conv(4,(2,5),stride=(1,2),pad=same,rate=3,bias_rate=0.5) hard_sigmoid minpool(2,stride=1) conv(5,3,pad=fit) "
        "softplus avgpool(2) dense(9) elu(0.7) dense(3) sigmoid",
        (2, 10, 13), loss=replace(SMOOTHED, function="mse"), optimizer=Sgd(), learning_rate=0.1,
    ),
    "adam": Case(
        "conv(5,3,bias=none) batchnorm relu residual(conv(5,3,pad=1,bias=none) batchnorm gelu) "
        "maxpool(3,stride=2) dropout(0) dense(4)",
        (3, 9, 10), loss=SMOOTHED, optimizer=Adam(weight_decay=0.5),
    ),
    "nadam": Case(
        "conv(6,3,rate=2) leaky_relu(0.1) conv(4,1) swish(1.5) conv(5,2) softsign hard_tanh avgpool(all) tanh dense(3)",
        (1, 7, 7), optimizer=NAdam(0.8, 0.99, 0.5),
    ),
}  # fmt: skip

NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}


def train_in_pytorch(case):
    description = describe_job(case.graph, case.loss, case.recipe)
    model = peer.build_model(description)
    modules = {name.rpartition(".")[2]: module for name, module in model.named_modules() if hasattr(module, "weight")}
    tensors = {name: getattr(modules[name.split("/")[0]], NAMES[name.split("/")[1]]) for name in case.weights}
    for name, tensor in tensors.items():
        tensor.data.copy_(torch.from_numpy(case.weights[name]))
    criterion, optimizer = peer.create_criterion(description), peer.create_optimizer(description, model)
    scheduler = peer.create_scheduler(description, optimizer, 10)
    inputs = torch.tensor(normalize(case.images, *case.normalization), dtype=torch.float32)
    for epoch in range(case.epoch_count):
        for indices in itertools.batched(
            case.indices[case.recipe.shuffle_samples(epoch, case.sample_count)], case.batch_size, strict=False
        ):
            optimizer.zero_grad()
            criterion(
                model(inputs[list(indices)]).flatten(1), torch.tensor(case.targets[list(indices)]).long()
            ).backward()
            optimizer.step()
            scheduler.step()
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def test_the_networks_use_every_layer_that_pytorch_has():
    assert {node.title.partition("(")[0] for case in RUNS.values() for node in case.graph.layers} == set(peer.MODULES)


@pytest.mark.parametrize("schedule", ["constant", "cosine", "one-cycle"])
@pytest.mark.parametrize("name", RUNS)
def test_ten_steps_match_pytorch(name, schedule):
    case = replace(RUNS[name], schedule=schedule, batch_size=20, sample_count=87, epoch_count=2)
    with start_engine(case) as engine:
        step = 0
        while step < 10:
            step += len(engine.train(step).loss_sums)
        weights = engine.read_weights()
    for tensor, expected in train_in_pytorch(case).items():
        assert np.linalg.norm(weights[tensor] - expected) <= 1e-4 * np.linalg.norm(expected), tensor
