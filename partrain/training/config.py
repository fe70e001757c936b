"""Resolves option values. Explicit values override the preset's, which override the defaults."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from partrain.data.options import ReaderOptions
from partrain.data.sources import DATASET_NAMES
from partrain.errors import InputError, format_suggestion
from partrain.ir.notation import format_notation
from partrain.models import presets
from partrain.models.notation import get_vocabulary, parse_layers
from partrain.ops.augmentation import parse_augmentations
from partrain.shapes import Shape
from partrain.tasks.base import Task
from partrain.training.base_model import is_model_path
from partrain.training.options import DEFAULT_PRECISION, PATH_OPTIONS, Options, OptionValues


class DataOptions(NamedTuple):
    """The leading arguments of `load_dataset`."""

    data: Any
    test: Any
    validation: Any
    split_seed: int
    reader_options: ReaderOptions


def validate_notation(values: OptionValues) -> None:
    """Raise InputError for a syntax error in --model or --augment, which can be found before the data is loaded."""
    name = _get_preset_name(values)
    if name not in presets.PRESET_NAMES and not is_model_path(values.get("model", name)):
        if "(" not in name and " " not in name and name not in get_vocabulary():
            raise InputError(
                f"--model: there is no preset {name[:30]!r}. {format_suggestion(name, presets.PRESET_NAMES)} "
                "A pretrained model is named as on Hugging Face, such as timm/resnet18.a1_in1k."
            )
        try:
            parse_layers(values["model"], class_count=2)
        except InputError as error:
            raise InputError(f"--model: {error}") from None
    try:
        parse_augmentations(values.get("augment", Options.augment))
    except InputError as error:
        raise InputError(f"--augment: {error}") from None


def resolve_data_options(values: OptionValues) -> DataOptions:
    """Return the options that determine the dataset. They do not depend on what `--model auto` selects."""
    # The loss decides whether real-valued labels are regression targets, and a named preset may set it.
    preset = presets.PRESETS.get(_get_preset_name(values), {})
    options = Options(**{"loss": preset.get("loss", _get_default_loss(values)), **values, **_resolve_paths(values)})
    reader_options = ReaderOptions(**{field.name: getattr(options, field.name) for field in fields(ReaderOptions)})
    return DataOptions(options.data, options.test, options.validation, options.split_seed, reader_options)


def resolve_config(
    values: OptionValues,
    task: Task,
    input_shape: Shape,
    sample_count: int,
    allows_flip: Callable[[], bool] = lambda: False,
    preset: presets.Preset | None = None,
) -> Options:
    """Return the options that the run uses, with `model` as layer notation or a model's source, and `lr` set.

    `values` must have passed `validate_notation`. `preset` is that of a run from trained weights. Without one, auto and
    scratch select a preset for `task` and `sample_count` training samples of `input_shape`. A preset's `flip` is kept
    only if `allows_flip` returns True.
    """
    name = _get_preset_name(values)
    if preset is None and name in ("auto", "scratch"):
        preset = task.select_preset(input_shape, sample_count)
    if preset is None:
        preset = presets.PRESETS.get(name) or {"model": values["model"]}
        if task.is_dense:
            # A classifier's recipe does not suit crops, so only its layers are used.
            preset = task.select_preset(input_shape, sample_count) | {"model": preset["model"]}
    resolved = {"loss": _get_default_loss(values), **preset, **values, **_resolve_paths(values)}
    if "augment" not in values and "flip" in (augment := str(preset.get("augment"))) and not allows_flip():
        resolved["augment"] = re.sub(r"v?flip", "", augment).strip() or "none"
    resolved["model"] = preset["model"]
    resolved.setdefault("lr", 0.05 if resolved.get("optimizer") == "sgd" else 0.003)
    if resolved.get("precision", "auto") == "auto":
        resolved["precision"] = DEFAULT_PRECISION
    options = Options(**resolved)
    return replace(options, augment=format_notation(parse_augmentations(options.augment)) or "none")


def is_auto_model(values: OptionValues) -> bool:
    """Return whether `values` leave the choice of the model to `--model auto`."""
    return _get_preset_name(values) == "auto"


def _get_preset_name(values: OptionValues) -> str:
    return str(values.get("model", Options.model)).strip().lower()


def _get_default_loss(values: OptionValues) -> str:
    return "mse" if values.get("task") == "regress" else Options.loss


def _resolve_paths(values: OptionValues) -> dict[str, Any]:
    """Return the data paths as absolute paths, so that the run resumes from any working directory."""
    return {
        name: str(Path(source).absolute())
        for name in PATH_OPTIONS
        if isinstance(source := values.get(name), str) and (source not in DATASET_NAMES or name == "image_directory")
    }
