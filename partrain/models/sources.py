"""Loads a pretrained model from what `--model` names: a Hugging Face id, a directory or an ONNX file."""

import os
import re
from dataclasses import replace
from pathlib import Path

from partrain.errors import InputError
from partrain.models import hub
from partrain.models.pretrained import PretrainedModel
from partrain.models.timm_format.loading import load_timm_model


def is_hub_id(source: str) -> bool:
    """Return whether `source` has the form OWNER/NAME, and is neither a local path nor the name of a model file."""
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
    return has_form and not source.lower().endswith((".onnx", ".h5")) and not os.path.lexists(source)


def is_pretrained_source(source: str) -> bool:
    """Return whether `source` is for `load_pretrained_model`, and not a preset, the notation or a run."""
    has_timm_file = any(os.path.lexists(Path(source, name)) for name in (hub.CONFIG_FILE, hub.WEIGHTS_FILE))
    return source.lower().endswith(".onnx") or has_timm_file or is_hub_id(source)


def load_pretrained_model(source: str, *, sha256: str | None = None, show_progress: bool = False) -> PretrainedModel:
    """Return the model `source` at its own input shape and with its own head.

    `sha256` is the required digest of a timm model's weights file; the ids in `hub.PINS` have theirs by default.
    `show_progress` draws a progress bar during a download. Raises InputError, or its subclass ModelUnavailableError.
    """
    if is_hub_id(source):
        pin = hub.PINS.get(source)
        model = load_timm_model(
            source,
            lambda name: hub.fetch_file(source, name, show_progress and name == hub.WEIGHTS_FILE),
            sha256 or (pin.sha256 if pin else None),
        )
        return replace(model, license=pin.license) if pin else model
    path = Path(source)
    if path.is_dir():
        return load_timm_model(source, path.joinpath, sha256)
    if path.suffix.lower() != ".onnx":
        raise InputError(
            f"{source} is not a pretrained model. Pass a Hugging Face id such as timm/resnet18.a1_in1k, a directory "
            f"with {hub.CONFIG_FILE} and {hub.WEIGHTS_FILE}, or an .onnx file."
        )
    try:
        from partrain.models.onnx_format.loading import load_onnx_model
    except ModuleNotFoundError as error:
        raise InputError(f"Reading {source} requires {error.name}. Install it: pip install 'partrain[onnx]'") from None
    return load_onnx_model(path)
