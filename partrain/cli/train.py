"""Trains a convolutional network on this machine's cores. With no options, it trains on the bundled digits."""

import argparse
import sys
import textwrap
from pathlib import Path
from typing import Any

import partrain
from partrain.api import launch_training
from partrain.cli.parser import CommandParser
from partrain.models.presets import FINETUNE_DEFAULTS, PRESET_NAMES, PRESETS, SCRATCH_DEFAULTS, SEGMENTATION_DEFAULTS
from partrain.training.options import FIELDS, OptionGroup, format_flag, format_value

_EPILOG = f"""\
presets:
  {", ".join(PRESET_NAMES)}
  A preset sets the layers and other options; explicit options override it.
  auto fine-tunes a pretrained model, which it downloads, if the median image's
  shorter side is 64 or more. Otherwise it is scratch, which selects layers from
  the data and trains them from random weights. A preset flips only color images
  whose classes look the same in a mirror. `partrain inspect RUN` shows what was used.

pretrained models:
  With --freeze, --optimizer, --lr, --schedule, --weight-decay and --augment all
  given, that is the whole recipe: no smoothing, held-out samples or calibration.

layers:
{{layers}}

other commands, each with its own --help:
  partrain evaluate RUN      accuracy, per-class metrics, confusion matrix
  partrain predict RUN       a CSV of predictions for new samples, or their masks
  partrain cross-validate    accuracy over folds, and the most doubtful labels
  partrain embed RUN         the input of the head for each sample, as .npy
  partrain explain RUN       a Grad-CAM heat map over each image
  partrain export RUN        the model as an ONNX file, or in timm's format
  partrain inspect RUN       layers, settings and progress
  partrain monitor RUN       watch a run from another terminal
  partrain report RUN...     curves and errors on one HTML page

examples:
  partrain --workers 8
  partrain --data mnist --model fast
  partrain --data train.csv --validation 0.1 --patience 3
  partrain --data photos --run runs/photos
  partrain --data photos --model timm/resnet18.a1_in1k --freeze 0.5 --augment "crop(0.7) flip"
  partrain --model "conv(16,3) relu maxpool(2) dense(classes)" --epochs 5
  partrain --data cells --ignore-index 255
  partrain --resume runs/photos --epochs 40
"""


class _VersionAction(argparse.Action):
    """Looks up the version on demand, because importing importlib.metadata slows start-up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"partrain {partrain.__version__}")
        parser.exit()


def _create_epilog() -> str:
    # Importing the layers loads NumPy, which must wait until the signal handlers are installed.
    from partrain.models.notation import get_vocabulary

    keywords = ", ".join(sorted(get_vocabulary()))
    return _EPILOG.format(layers=textwrap.fill(keywords, 78, initial_indent="  ", subsequent_indent="  "))


def _describe_default(name: str) -> str:
    """Return the help suffix for the option `name`: its value for a pretrained model, each preset and own layers."""
    field = FIELDS[name]
    fallback = "0.003, or 0.05 for sgd" if name == "lr" else format_value(field.default)
    if (field.default is None and name != "lr") or not field.metadata["metavar"]:
        return ""
    presets = {
        "pretrained": FINETUNE_DEFAULTS,
        "scratch": SCRATCH_DEFAULTS,
        **PRESETS,
        "any for masks": SEGMENTATION_DEFAULTS,
    }
    presets = {} if name == "model" else presets
    values = [f"{preset} {options[name]}" for preset, options in presets.items() if name in options]
    return f" (default by --model: {'; '.join(values)}; otherwise {fallback})" if values else f" (default: {fallback})"


def add_arguments(parser: CommandParser) -> None:
    """Add this command's arguments to `parser`."""
    parser.usage = "partrain [OPTIONS]\n       partrain COMMAND RUN [OPTIONS]"
    parser.create_epilog = _create_epilog
    parser.add_argument("--version", action=_VersionAction, nargs=0, default=argparse.SUPPRESS, help="show the version")
    groups = {group: parser.add_argument_group(group) for group in OptionGroup}
    for name, field in FIELDS.items():
        metadata = field.metadata
        default = _describe_default(name)
        keywords: dict[str, Any] = {"metavar": metadata["metavar"]} if metadata["metavar"] else {"action": "store_true"}
        groups[metadata["group"]].add_argument(
            format_flag(name), default=argparse.SUPPRESS, help=metadata["help"] + default, **keywords
        )


def run_command(arguments: argparse.Namespace) -> None:
    """Run this command with the parsed `arguments`."""
    launch_training(vars(arguments), "python -m partrain" if Path(sys.argv[0]).name == "__main__.py" else "partrain")
