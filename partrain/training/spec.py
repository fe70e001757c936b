"""The constants of a run: its network, loss, input normalization and training recipe."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from partrain.data.dataset import Dataset
from partrain.data.preprocessing import Preprocessing
from partrain.data.samples import DatasetSplit
from partrain.data.splits import hold_out
from partrain.data.summary import DatasetSummary
from partrain.engine.cropping import CropSampler, count_crops
from partrain.engine.recipe import Recipe
from partrain.engine.trainer import TrainingJob
from partrain.errors import InputError
from partrain.ir.graph import Graph
from partrain.models.decoder import attach_decoder, count_backbone_nodes
from partrain.models.freezing import freeze_layers
from partrain.models.notation import parse_model
from partrain.ops.augmentation import parse_augmentations
from partrain.ops.batch_norm import BatchNorm
from partrain.ops.loss import Loss
from partrain.ops.optimizers import OPTIMIZERS
from partrain.passes.algorithms import prefer_channel_lanes, select_layout, set_precision
from partrain.shapes import Shape
from partrain.store.checkpoint import Checkpoint, ModelOrigin
from partrain.tasks.base import FloatArray, Task
from partrain.tasks.target_scaling import TargetScaling
from partrain.training.activations import ModelInputs
from partrain.training.adaptation import AdaptedModel, adapt_normalization
from partrain.training.options import Options

_HOLDOUT_FRACTION, _MAX_HOLDOUT_FRACTION = 0.06, 0.15
_MIN_HOLDOUT_COUNT, _MAX_HOLDOUT_COUNT = 32, 512


@dataclass(frozen=True, kw_only=True, eq=False)
class RunSpec:
    """Everything that is fixed before the first step. It has no weights, which may not fit in memory."""

    options: Options
    dataset: Dataset
    task: Task
    recipe: Recipe
    graph: Graph
    loss: Loss
    mean: FloatArray
    """(channels,): subtracted from the raw inputs."""
    std: FloatArray
    """(channels,): divides the centered inputs."""
    preprocessing: Preprocessing
    summary: DatasetSummary
    """Like `preprocessing`, as recorded when the run started: a resumed run may read the samples from another file."""
    target_scaling: TargetScaling | None
    calibrates: bool
    estimates_statistics: bool
    origin: ModelOrigin | None
    source_hashes: NDArray[np.uint64] | None
    """See the `Checkpoint` fields of these names."""

    @cached_property
    def inputs(self) -> ModelInputs:
        """The whole model with the raw samples. Without a validation split, `--probe fallback` holds some out."""
        dataset, train, holdout = self.dataset, list_epoch_samples(self.dataset), None
        if self.options.probe == "fallback" and not dataset.validation:
            count = min(max(_HOLDOUT_FRACTION * len(train), _MIN_HOLDOUT_COUNT), _MAX_HOLDOUT_COUNT)
            fraction = min(count / len(train), _MAX_HOLDOUT_FRACTION)
            train, holdout = hold_out(train, fraction, self.options.split_seed, "holdout", group_similar=True)
        return ModelInputs(self.graph, self.mean, self.std, train, holdout or None, dataset.validation, dataset.test)

    def create_job(self, train: DatasetSplit) -> TrainingJob:
        """Return what the engine trains on, given `inputs.train` or its cached activations as `train`."""
        assert train.targets is not None
        output_shape, images, masks = self.graph.output_shape, train.full_images, train.masks
        if images is not None and masks is not None:
            sampler = CropSampler(masks.values, masks.sizes, output_shape[1:], output_shape.channels)
            return TrainingJob(images.values, masks.values, train.index, self.recipe, sampler)
        targets = self.task.encode_targets(train.targets, output_shape)
        if self.target_scaling:
            targets = self.target_scaling.standardize_targets(targets)
        return TrainingJob(train.images, targets, train.index, self.recipe)

    @property
    def has_constant_inputs(self) -> bool:
        """Whether every epoch gives the model the same samples, so that the output of frozen layers can be cached."""
        return not (self.recipe.augmentations or self.task.is_dense)

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in the training split."""
        return self.recipe.count_steps_per_epoch(len(self.inputs.train))


def list_epoch_samples(dataset: Dataset) -> DatasetSplit:
    """Return the training split of `dataset`. For segmentation, each image is repeated once per crop of an epoch."""
    train = dataset.train
    if train.full_images is None:
        return train
    crop_counts = count_crops(train.full_images.sizes[train.index], dataset.shape[1:])
    return replace(train, index=np.repeat(train.index, crop_counts))


def build_recipe(options: Options) -> Recipe:
    """Return the optimizer, schedule and augmentations that the resolved `options` describe."""
    assert options.lr is not None
    optimizer = OPTIMIZERS[options.optimizer](options.momentum, options.beta2, options.weight_decay)
    augment = parse_augmentations(options.augment)
    return Recipe(optimizer, options.lr, options.schedule, options.batch_size, options.epochs, options.seed, augment)


def parse_layers_for_task(notation: str, input_shape: Shape, task: Task) -> Graph:
    """Return the model `notation`. For segmentation, layers whose output is smaller than their input get a decoder."""
    graph = parse_model(notation, input_shape, task.class_count)
    if not task.is_dense:
        return select_layout(graph)
    if 2 * graph.output_shape.height * graph.output_shape.width <= input_shape.height * input_shape.width:
        graph = attach_decoder(graph, task.class_count or 0)
    return prefer_channel_lanes(graph)


def build_graph(options: Options, graph: Graph) -> Graph:
    """Return `graph` in the precision of `options`, with the layers frozen that they name."""
    fraction = options.freeze
    if isinstance(fraction, str):
        has_parameters = [node.parameter_count > 0 for node in graph.nodes]
        frozen_count = sum(has_parameters[: count_backbone_nodes(graph)]) if fraction == "backbone" else 0
        fraction = (frozen_count + 0.5) / max(sum(has_parameters), 1)
    return freeze_layers(
        set_precision(graph, options.precision), fraction, keeps_statistics=bool(options.freeze_batchnorm)
    )


def build_spec(
    options: Options, dataset: Dataset, task: Task, recipe: Recipe, start: AdaptedModel | None = None
) -> RunSpec:
    """Build the network and loss of a new run, which has random weights unless there is a `start`.

    Raise InputError if `options` do not fit `dataset` or `task`.
    """
    if options.probe != "none" and not (start and start.allows_probe):
        raise InputError(
            f"--probe {options.probe} requires a trained --model whose last layer is dense and is replaced for new "
            "targets. Remove the option."
        )
    if options.patience and not dataset.validation:
        raise InputError("--patience requires a validation split. Pass --validation 0.1 or --validation PATH.")
    graph = build_graph(options, start.graph if start else parse_layers_for_task(options.model, dataset.shape, task))
    class_weights = None if options.class_weights == "none" else dataset.class_weights()
    if class_weights and options.class_weights == "sqrt":
        # Like the balanced weights, these have a mean of 1 over the training split.
        roots, counts = list(map(math.sqrt, class_weights)), dataset.summary.counts
        class_weights = tuple(root * sum(counts) / math.sumprod(roots, counts) for root in roots)
    loss = task.build_loss(options.loss, options.label_smoothing, class_weights)
    task.validate_output_shape(graph.output_shape)
    batch_norms = [
        node for node in graph.nodes if isinstance(node.op, BatchNorm) and not (node.is_frozen or node.keeps_statistics)
    ]
    batch_size = min(options.batch_size, len(dataset.train))
    if node := next(
        (node for node in batch_norms if batch_size * node.input_shape.size == node.input_shape.channels), None
    ):
        raise InputError(
            f"{node.title} has the input {node.input_shape}, so in a batch of 1 sample it would normalize one value "
            "per channel, and always get 0. Pass a --batch-size of at least 2, or a model without that batch norm."
        )
    if options.normalize != "pretrained":
        mean, std = dataset.normalization(options.normalize)
    elif start:
        mean, std = adapt_normalization(start.base, dataset)
    else:
        raise InputError("--normalize pretrained requires a trained --model. Pass standard, unit or none.")
    if start and not start.has_new_head:
        target_scaling = start.base.target_scaling
    else:
        target_scaling = None if options.normalize == "none" else task.fit_target_scaling(dataset.train, graph)
    return RunSpec(
        options=options,
        dataset=dataset,
        task=task,
        recipe=recipe,
        graph=graph,
        loss=loss,
        mean=mean,
        std=std,
        preprocessing=dataset.preparation,
        summary=dataset.summary,
        target_scaling=target_scaling,
        calibrates=bool(options.calibrate) and loss.function == "cross-entropy" and not task.is_dense,
        estimates_statistics=bool(options.calibrate and batch_norms),
        origin=start.origin if start else None,
        source_hashes=start.source_hashes if start else None,
    )


def restore_spec(options: Options, dataset: Dataset, task: Task, recipe: Recipe, checkpoint: Checkpoint) -> RunSpec:
    """Take the network, loss and normalization of a resumed run from `checkpoint`, which `validate_resume` accepted."""
    return RunSpec(
        options=options,
        dataset=dataset,
        task=task,
        recipe=recipe,
        graph=checkpoint.graph,
        loss=checkpoint.loss,
        mean=checkpoint.mean,
        std=checkpoint.std,
        preprocessing=checkpoint.preparation,
        summary=checkpoint.summary,
        target_scaling=checkpoint.target_scaling,
        calibrates=checkpoint.calibrates and checkpoint.loss.function == "cross-entropy",
        estimates_statistics=checkpoint.estimates_statistics,
        origin=checkpoint.origin,
        source_hashes=checkpoint.source_hashes,
    )
