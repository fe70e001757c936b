"""Synthetic run statuses, so that layout tests need no training."""

import math
from dataclasses import replace

from partrain.models.freezing import freeze_layers
from partrain.models.serialization import serialize_graph
from partrain.models.timm_format.architectures import build_timm_graph
from partrain.shapes import Shape
from partrain.store.history import EpochMetrics
from partrain.store.status import RunStatus, Stage

UNSAFE_TEXT = "[bold red]<script>alert(1)</script>:smile:\x1b[2J\x1b]0;title\x07\n\u202e猫"
DEEP_MODEL = "conv(8,3,pad=1) residual(conv(8,3,pad=1) batchnorm relu) " * 20 + "dense(10)"

_LOSSES = tuple(2.3 * math.exp(-step / 40) for step in range(100))
_RUNNING = RunStatus(
    run="runs/digits-1",
    model="conv(6,5) relu maxpool(2) dense(10)",
    shape=Shape(1, 28, 28),
    data="digits",
    train_records=4000,
    batch_size=100,
    step=100,
    steps_per_epoch=40,
    epochs=10,
    seconds=65,
    seconds_left=195,
    records_per_second=41234.4,
    history=(EpochMetrics(1.5, 0.5, 30, 0.9, 0.7), EpochMetrics(0.5, 0.85, 30, 0.4321, 0.8765)),
    losses=_LOSSES,
    accuracies=tuple(1 - loss / 2.5 for loss in _LOSSES),
    worker_records=(7500, 2500),
    saved_step=80,
    stages=(Stage("decode", 1.5), Stage("compile", 12), Stage("train")),
)


def create_pretrained_status(architecture):
    """Return the status of a run that trains the last half of timm's `architecture`."""
    graph = freeze_layers(build_timm_graph(architecture, {}, Shape(3, 224, 224), 10)[0], 0.5)
    return create_status(model=architecture, nodes=tuple(serialize_graph(graph)), shape=graph.input_shape)


def create_status(**changes):
    return replace(_RUNNING, **changes)
