"""Turns option values into the specification of a run: reads the data and the starting model, and selects defaults."""

from dataclasses import replace

from partrain.data.dataset import Dataset, load_dataset
from partrain.models.decoder import count_backbone_nodes
from partrain.models.freezing import find_last_stage
from partrain.models.presets import Preset, select_finetune_preset, select_segmentation_preset
from partrain.ops.batch_norm import BatchNorm
from partrain.passes.algorithms import set_precision
from partrain.store.checkpoint import Checkpoint
from partrain.tasks import infer_task
from partrain.training.adaptation import AdaptedModel, adapt_model, drop_source_samples
from partrain.training.base_model import is_model_path, load_base_model
from partrain.training.config import is_auto_model, resolve_config, resolve_data_options, validate_notation
from partrain.training.distributed import require_equal_on_all_ranks
from partrain.training.evaluation import reload_dataset
from partrain.training.input_policy import RESIZE_CHOICES, InputSelector
from partrain.training.observer import Observer
from partrain.training.options import PATH_OPTIONS, Options, OptionValues, format_flag
from partrain.training.resume import validate_resume
from partrain.training.spec import RunSpec, build_recipe, build_spec, list_epoch_samples, restore_spec
from partrain.training.symmetry import allows_flip
from partrain_workers.ranks import Ranks

_WHOLE_IMAGE_TASKS = "regress", "multilabel"


def resolve_run(
    values: OptionValues, checkpoint: Checkpoint | None, ranks: Ranks, observer: Observer
) -> tuple[RunSpec, AdaptedModel | None]:
    """Return the run that `values` describe, or that continues `checkpoint`, and the model that a new run starts from.

    Raise InputError for invalid options or data. All ranks must call this.
    """
    if checkpoint:
        return _resolve_resumed_run(values, checkpoint, ranks, observer), None
    validate_notation(values)
    source = values.get("model", Options.model)
    # Each rank decides on its own what a name means, so they must agree before one of them broadcasts a model.
    base = load_base_model(source, ranks, observer) if ranks.broadcast(is_model_path(source)) else None
    dataset, selector = _load_new_dataset(values, base, observer)
    survey = dataset.preparation.survey
    is_resized = not dataset.preparation.mask_format
    if survey and is_resized and (rule := selector.select_input(survey)):
        values = {**values, "resize": RESIZE_CHOICES[rule.resize_rule.mode]}
    if backbone := ranks.broadcast(selector.select_backbone(survey) if survey else None):
        base = load_base_model(backbone.repo_id, ranks, observer)
        if is_resized and "shape" not in values:
            values = {"resolution": backbone.resolution, **values}
    start = adapt_model(base, dataset) if base else None
    dataset = drop_source_samples(dataset, start.source_hashes if start else None)
    sample_count = len(list_epoch_samples(dataset))
    preset = _select_preset(values, start, dataset, sample_count) if start else None
    if start and start.origin.is_pretrained and values.get("precision", "auto") == "auto":
        values = {**values, "precision": set_precision(start.graph, "auto").layout.precision}
    task = infer_task(dataset.classes, dataset.preparation)
    options = resolve_config(values, task, dataset.shape, sample_count, lambda: allows_flip(dataset.train), preset)
    _require_same_run(ranks, options, dataset)
    return build_spec(options, dataset, task, build_recipe(options), start), start


def _resolve_resumed_run(values: OptionValues, checkpoint: Checkpoint, ranks: Ranks, observer: Observer) -> RunSpec:
    # A resumed run takes its layers from the checkpoint, so its stored notation is not parsed.
    stored = checkpoint.settings
    validate_notation({name: value for name, value in values.items() if name != "model" or value != stored.get(name)})
    if values.get("precision") == "auto":
        values = {**values, "precision": checkpoint.graph.layout.precision}
    dataset = reload_dataset(checkpoint, values, observer.on_progress)
    task = infer_task(dataset.classes, dataset.preparation)
    options = resolve_config(
        {"resize": stored.get("resize"), **values},
        task,
        dataset.shape,
        len(list_epoch_samples(dataset)),
        lambda: "flip" in str(stored.get("augment")),
        {"model": values["model"]} if checkpoint.origin else None,
    )
    _require_same_run(ranks, options, dataset)
    spec = restore_spec(options, dataset, task, build_recipe(options), checkpoint)
    validate_resume(spec, checkpoint)
    return spec


def _load_new_dataset(
    values: OptionValues, base: Checkpoint | None, observer: Observer
) -> tuple[Dataset, InputSelector]:
    """Return the dataset of a new run, and the selector of its input."""
    data_options = resolve_data_options(values)
    assumed = InputSelector(values, base, is_auto_model(values), values.get("task") in _WHOLE_IMAGE_TASKS)
    dataset = load_dataset(*data_options, observer.on_progress, select_input=assumed.select_input)
    # The targets are known only after the images have been read. A backbone's head cannot output an image.
    target_shape, survey = dataset.preparation.target_shape, dataset.preparation.survey
    is_image_to_image = target_shape is not None and target_shape[1:] != (1, 1)
    selector = replace(
        assumed,
        is_auto=assumed.is_auto and not is_image_to_image,
        needs_whole_image=dataset.preparation.task in _WHOLE_IMAGE_TASKS,
    )
    if survey and selector.select_input(survey) != assumed.select_input(survey):
        del dataset
        dataset = load_dataset(*data_options, observer.on_progress, select_input=selector.select_input)
    return dataset, selector


def _select_preset(values: OptionValues, start: AdaptedModel, dataset: Dataset, sample_count: int) -> Preset:
    if dataset.preparation.mask_format:
        backbone = start.graph.nodes[: count_backbone_nodes(start.graph)]
        has_batch_norm = any(isinstance(node.op, BatchNorm) for node in backbone)
        preset = select_segmentation_preset(values, dataset.shape, sample_count, len(dataset.classes), has_batch_norm)
        return preset | {"model": start.origin.source}
    survey = dataset.preparation.survey
    # A run under mse may end in a sigmoid, which does not suit the cross-entropy.
    is_same_task = start.base.preparation.task == dataset.preparation.task
    loss = "mse" if not dataset.classes else start.base.loss.function if is_same_task else "cross-entropy"
    preset = select_finetune_preset(
        values,
        survey.sample_count if survey else sample_count,
        find_last_stage(start.graph) if start.origin.is_pretrained else None,
        loss,
        allows_probe=start.allows_probe,
    )
    # Smoothing gives every sample a share of each label, which must not outweigh a rare label's positives.
    rarest_fraction = min(dataset.summary.counts, default=0) / sample_count
    if dataset.preparation.is_multilabel and rarest_fraction < float(preset.get("label_smoothing", 0)):
        preset["label_smoothing"] = 0.0
    return preset | {"model": start.origin.source}


def _require_same_run(ranks: Ranks, options: Options, dataset: Dataset) -> None:
    if ranks.size == 1:
        return
    # Paths are not compared, because each host may store its copy of the data elsewhere.
    settings = {format_flag(name): value for name, value in options.to_settings().items() if name not in PATH_OPTIONS}
    data = f"{len(dataset.train):,} training samples with the fingerprint {dataset.fingerprint[:16]}"
    require_equal_on_all_ranks(ranks, {"the data": data, **settings})
