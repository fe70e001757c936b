"""The fields of timm's config.json that define a model's graph and its preprocessing."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from partrain.errors import InputError
from partrain.models.pretrained import IMAGENET_MEAN, IMAGENET_STD
from partrain.shapes import MAX_CHANNELS, MAX_SIDE

type _Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
type _ClassCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_CHANNELS)]
type _Mean = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
type _Std = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]


class PretrainedConfig(msgspec.Struct):
    """The object `pretrained_cfg`. `mean` and `std` are for values in 0..1."""

    input_size: tuple[_Side, _Side, _Side] = (3, 224, 224)
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bicubic"
    crop_pct: Annotated[float, msgspec.Meta(ge=0.1, le=2)] = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"
    mean: Annotated[tuple[_Mean, ...], msgspec.Meta(min_length=1)] = IMAGENET_MEAN
    std: Annotated[tuple[_Std, ...], msgspec.Meta(min_length=1)] = IMAGENET_STD
    num_classes: _ClassCount = 1000
    label_names: list[str | int] | dict[int, str] | None = None
    license: str | None = None


class TimmConfig(msgspec.Struct):
    """The whole file. Its `num_classes` and `label_names` take precedence over those of `pretrained_cfg`."""

    architecture: str
    pretrained_cfg: PretrainedConfig
    num_classes: _ClassCount | None = None
    label_names: list[str | int] | dict[int, str] | None = None
    model_args: dict[str, Any] = {}


def read_config(path: Path) -> TimmConfig:
    """Parse the config.json at `path`, moving `in_chans` and `num_classes` out of `model_args`. Raises InputError."""
    try:
        values = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if "architecture" not in values:
            raise InputError(
                f'{path} has no "architecture", so it is not in timm\'s format. Choose a timm model, or export this '
                "one to ONNX and pass that file."
            )
        # Early versions of timm wrote one flat object.
        pretrained_values = values.get("pretrained_cfg", values | {"label_names": values.get("labels")})
        if isinstance(pretrained_values, dict):
            pretrained_values = {key: value for key, value in pretrained_values.items() if value is not None}
        values |= {"pretrained_cfg": pretrained_values, "model_args": values.get("model_args") or {}}
        config = msgspec.convert(values, TimmConfig, str_keys=True)

        channel_count, height, width = config.pretrained_cfg.input_size
        channel_count = msgspec.convert(config.model_args.pop("in_chans", None) or channel_count, _Side)
        config.pretrained_cfg.input_size = channel_count, height, width
        config.num_classes = msgspec.convert(
            config.model_args.pop("num_classes", config.num_classes), _ClassCount | None
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a valid timm configuration: {error}.") from None
    return config
