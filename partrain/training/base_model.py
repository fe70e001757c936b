"""Finds and loads the trained model that `--model` or `partrain.load` names. Every kind becomes a Checkpoint."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from partrain.data.preprocessing import READER_VERSION, Preprocessing, ResizeRule, ValueRange
from partrain.data.summary import DatasetSummary
from partrain.errors import InputError
from partrain.models import hub
from partrain.models.presets import PRESET_NAMES
from partrain.ops.dense import Dense
from partrain.passes.algorithms import prefer_channel_lanes
from partrain.store.checkpoint import Checkpoint, ModelOrigin, TrainingProgress
from partrain.store.run_directory import RunDirectory, find_checkpoint, read_checkpoint
from partrain.tasks import infer_task
from partrain.training.observer import Observer
from partrain_workers.ranks import Ranks

if TYPE_CHECKING:
    from partrain.models.pretrained import PretrainedModel

_RESIZE_MODES: dict[str, Any] = {"center": "center_crop", "squash": "squash", "border": "pad"}
"""The `ResizeRule.mode` for each of timm's crop modes."""


def is_model_path(model: str) -> bool:
    """Return whether the value `model` of --model is a path or a Hugging Face id, and not a preset or layers."""
    if model.strip().lower() in PRESET_NAMES:
        return False
    has_path_form = "(" not in model and ("/" in model or model.lower().endswith((".h5", ".onnx")))
    return has_path_form or os.path.lexists(model)


def is_imported_model(source: str) -> bool:
    """Return whether `source` names a model in another program's format, and not a run, which may be missing."""
    if source.endswith(".h5") or (Path(source).is_dir() and RunDirectory(source).contains_run):
        return False
    from partrain.models.sources import is_hub_id, is_pretrained_source

    # A mistyped run name must not be sent to Hugging Face.
    owner = source.partition("/")[0]
    is_missing_run = is_hub_id(source) and owner != "timm" and (owner == "runs" or Path(owner).is_dir())
    return is_pretrained_source(source) and not is_missing_run


def read_model(source: str, observer: Observer) -> Checkpoint:
    """Return the model in a run, a timm directory or an ONNX file, or with a Hugging Face id. Raise InputError.

    `observer` is told before a download.
    """
    if not is_imported_model(source):
        return read_checkpoint(source)
    from partrain.models.sources import is_hub_id, load_pretrained_model

    if is_hub_id(source) and not (download := hub.get_download_info(source)).is_cached:
        license_name = download.license or "not stated"
        observer.on_download(
            f"Downloading {source} from Hugging Face: {download.byte_count / 1e6:,.0f} MB, license {license_name}."
        )
    model = load_pretrained_model(source, show_progress=observer.shows_progress)
    return _convert_to_checkpoint(model, source if is_hub_id(source) else str(Path(source).absolute()))


def load_base_model(source: str, ranks: Ranks, observer: Observer) -> Checkpoint:
    """Return the model that a run starts from, with `source` as its `origin.source`. Only rank 0 reads it."""
    result: Checkpoint | str = ""
    if ranks.rank == 0:
        try:
            model = replace(read_model(source, observer), moments=None, best_weights=None)
            origin = model.origin or ModelOrigin(source, is_pretrained=False)
            name = str(Path(source).absolute()) if model.is_run else origin.source
            result = replace(model, origin=replace(origin, source=name))
        except hub.ModelUnavailableError as error:
            result = (
                f"{error}\nPass --model DIRECTORY, with the model's {hub.CONFIG_FILE} and {hub.WEIGHTS_FILE} in it, "
                "or --model scratch to train from random weights."
            )
        except InputError as error:
            result = f"--model: {error}"
            if not (is_imported_model(source) or find_checkpoint(source).exists()):
                result += f" Or name a directory with {hub.CONFIG_FILE} and {hub.WEIGHTS_FILE}, or an .onnx file."
    if isinstance(result := ranks.broadcast(result), str):
        raise InputError(result)
    return result


def _convert_to_checkpoint(model: PretrainedModel, source: str) -> Checkpoint:
    """Return `model` as a checkpoint without settings. Classes without names are numbered from 0."""
    graph = prefer_channel_lanes(model.graph)
    has_classes = model.timm_config is None or isinstance(graph.nodes[-1].op, Dense)
    classes = (model.label_names or tuple(map(str, range(graph.output_shape.size)))) if has_classes else ()
    preprocessing = Preprocessing(
        graph.input_shape,
        resize=True,
        label_type="str" if model.label_names else "int",
        target_shape=None if has_classes else graph.output_shape,
        value_range=ValueRange(0, 255, 128),
        reader_version=READER_VERSION,
        resize_rule=ResizeRule(
            _RESIZE_MODES[model.crop_mode],
            "bilinear" if model.interpolation == "bilinear" else "bicubic",
            min(max(model.crop_fraction, 0.25), 1),
        ),
    )
    return Checkpoint(
        graph=graph,
        loss=infer_task(classes, preprocessing).build_loss("cross-entropy" if has_classes else "mse", 0.0, None),
        mean=model.mean,
        std=model.std,
        classes=classes,
        weights=model.weights,
        moments=None,
        origin=ModelOrigin(source, license=model.license, timm_config=model.timm_config),
        settings={},
        preparation=preprocessing,
        summary=DatasetSummary(source, graph.input_shape, "uint8", classes, (0,) * len(classes), 0, 0, 0, "", ()),
        fingerprint="",
        sample_hashes=np.zeros(0, np.uint64),
        progress=TrainingProgress(steps_per_epoch=1, state="finished"),
    )
