"""Reads a model from config.json and model.safetensors."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors

from partrain.errors import InputError
from partrain.ir.parameters import Weights
from partrain.models.hub import CONFIG_FILE, WEIGHTS_FILE
from partrain.models.pretrained import PretrainedModel, adapt_statistic
from partrain.models.timm_format.architectures import build_timm_graph
from partrain.models.timm_format.config import read_config
from partrain.models.timm_format.network import StoredTensor
from partrain.shapes import Shape

_MAX_LISTED_NAME_COUNT = 5


def load_timm_model(source: str, get_path: Callable[[str], Path], sha256: str | None = None) -> PretrainedModel:
    """Return the model named `source`, whose weights file must have the digest `sha256` if that is given.

    `get_path(file_name)` returns the local path of one of its files. It is called for the weights only if the
    architecture is supported, so that no download is wasted. Raises InputError.
    """
    config = read_config(get_path(CONFIG_FILE))
    settings = config.pretrained_cfg
    input_shape = Shape(*settings.input_size)
    class_count = settings.num_classes if config.num_classes is None else config.num_classes
    graph, stored_tensors = build_timm_graph(config.architecture, config.model_args, input_shape, class_count)

    path = get_path(WEIGHTS_FILE)
    try:
        with path.open("rb") as file:
            if sha256 and (digest := hashlib.file_digest(file, "sha256").hexdigest()) != sha256.lower():
                raise InputError(
                    f"{path} has the SHA-256 {digest}, but {source} is pinned to {sha256}. Delete {path.resolve()} and "
                    "download it again."
                )
        tensors = _read_tensors(path, stored_tensors, config.architecture)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. The weights must be in this file; pickled weights are "
            "never loaded."
        ) from None
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a complete safetensors file: {error}. Download it again.") from None

    labels = config.label_names or settings.label_names or []
    if isinstance(labels, dict):
        labels = [labels.get(index, str(index)) for index in range(class_count)]
    mean, std = (
        adapt_statistic((np.array(values) * 255).astype(np.float32), input_shape.channels)
        for values in (settings.mean, settings.std)
    )
    return PretrainedModel(
        replace(graph, description=source),
        {name: tensors[name].reshape(shape) for name, shape in graph.tensor_shapes.items()},
        mean,
        std,
        source,
        settings.interpolation,
        settings.crop_pct,
        settings.crop_mode,
        tuple(map(str, labels)) if labels and len(labels) == class_count else None,
        settings.license,
        {"architecture": config.architecture, "model_args": config.model_args},
    )


def _read_tensors(path: Path, stored_tensors: Mapping[str, StoredTensor], architecture: str) -> Weights:
    """Return the float32 values of `stored_tensors`, by the same keys, after checking that `path` has exactly these."""
    with safetensors.safe_open(path, "numpy") as file:
        # Batch norm's step counter has no effect when there is a momentum.
        headers = {name: file.get_slice(name) for name in file.keys() if not name.endswith(".num_batches_tracked")}  # noqa: SIM118
        expected_shapes = dict(stored_tensors.values())
        problems = {
            "missing": [name for name in expected_shapes if name not in headers],
            "unexpected": [repr(name[:100]) for name in headers if name not in expected_shapes],
            "misshapen": [
                f"{name} is {headers[name].get_shape()} instead of {list(shape)}"
                for name, shape in expected_shapes.items()
                if name in headers and tuple(headers[name].get_shape()) != shape
            ],
            "non-float": [
                f"{name} is {headers[name].get_dtype()}"
                for name in expected_shapes
                if name in headers and headers[name].get_dtype() not in ("F64", "F32", "F16", "BF16")
            ],
        }
        if any(problems.values()):
            details = "; ".join(f"{kind} tensors: {_format_names(names)}" for kind, names in problems.items() if names)
            raise InputError(f"{path} does not match {architecture} as {CONFIG_FILE} describes it. It has {details}.")

        # NumPy has no bfloat16, which is the upper half of a float32.
        bfloat16_data = {}
        if any(header.get_dtype() == "BF16" for header in headers.values()):
            entries = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
            bfloat16_data = {name: entry["data"] for name, entry in entries if entry["dtype"] == "BF16"}
        tensors = {}
        for key, (name, _) in stored_tensors.items():
            if name in bfloat16_data:
                tensors[key] = (np.frombuffer(bfloat16_data.pop(name), "<u2").astype(np.uint32) << 16).view(np.float32)
            else:
                with np.errstate(over="ignore"):
                    tensors[key] = file.get_tensor(name).astype(np.float32, copy=False)
            if not np.isfinite(tensors[key]).all():
                raise InputError(f"The tensor {name} in {path} has NaN or infinite values. Use other weights.")
    return tensors


def _format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAME_COUNT
    return ", ".join(list(names)[:_MAX_LISTED_NAME_COUNT]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
