"""A checkpoint of a fine-tuned timm model as the files of timm's format."""

import numpy as np

from partrain.errors import InputError
from partrain.models.timm_format.export import build_timm_files
from partrain.store.checkpoint import Checkpoint

_CROP_MODES = {"center_crop": "center", "squash": "squash", "pad": "border"}


def export_timm_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the contents by file name. The head includes the temperature and the scaling of regression targets.

    Raise InputError if the run did not start from a timm model.
    """
    origin, graph, weights = checkpoint.origin, checkpoint.graph, dict(checkpoint.weights)
    if origin is None or not {"architecture", "model_args"} <= (origin.timm_config or {}).keys():
        raise InputError("--format timm requires a run that started from a timm model. Use --format onnx.")
    if checkpoint.task.is_dense:
        raise InputError("--format timm has no decoder, so it cannot hold a segmentation model. Use --format onnx.")
    kernel, bias = map(graph.nodes[-1].get_tensor_name, ("kernel", "bias"))
    if scaling := checkpoint.target_scaling:
        weights[kernel] = weights[kernel] * scaling.std[:, None]
        weights[bias] = weights[bias] * scaling.std + scaling.mean
    if checkpoint.temperature:
        weights |= {name: weights[name] / np.float32(checkpoint.temperature) for name in (kernel, bias)}
    rule = checkpoint.preparation.resize_rule
    return build_timm_files(
        graph,
        weights,
        origin.timm_config,
        checkpoint.classes,
        checkpoint.mean,
        checkpoint.std,
        interpolation=rule.interpolation,
        crop_fraction=rule.crop_fraction,
        crop_mode=_CROP_MODES[rule.mode],
        license=origin.license,
    )
