"""The training options. Command-line flags, config keys, Python keywords and stored settings derive from `Options`."""

import dataclasses
import enum
import json
import reprlib
import shlex
import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from partrain.errors import InputError, format_suggestion
from partrain.shapes import MAX_SIDE, Shape
from partrain.training.option_parsers import (
    InvalidValueError,
    OptionParser,
    make_choice_parser,
    make_float_parser,
    make_int_parser,
    parse_bool,
    parse_column,
    parse_freeze,
    parse_model,
    parse_path,
    parse_shape,
    parse_source,
    parse_source_or_fraction,
    parse_text,
)

MAX_WORKERS = 1024
MAX_BATCH_SIZE = 1_000_000
MAX_EPOCHS = 100_000
MAX_SEED = 2**32 - 1
MAX_CONFIG_BYTES = 1_000_000
DEFAULT_PRECISION = "float32"
"""The precision of a model without pretrained weights, and of a run that stores none."""

type Source = str | PathLike[str] | tuple[Any, Any] | Any
"""A path, the name of a built-in dataset, (images, targets), or a data frame."""
type OptionValues = Mapping[str, Any]
"""Parsed values by field name, for only the options that were set."""


class OptionGroup(enum.StrEnum):
    """A section of --help. All groups but RUN affect the result, and are stored in checkpoints."""

    DATA = "data"
    MODEL = "model"
    TRAINING = "training"
    RUN = "running"


def _define_option(group: OptionGroup, metavar: str, parser: OptionParser, default: Any, help: str) -> Any:
    """An empty `metavar` defines a boolean flag. If `default` is None, `help` describes the default behavior."""
    metadata = {"group": group, "metavar": metavar, "parser": parser, "help": help}
    return dataclasses.field(default=default, metadata=metadata)


def _define_choice(group: OptionGroup, choices: str, default: str | None, help: str) -> Any:
    return _define_option(group, choices, make_choice_parser(*choices.split("|")), default, help)


DATA, MODEL, TRAINING, RUN = OptionGroup


# fmt: off
@dataclasses.dataclass(frozen=True)
class Options:
    """The value of every option. Each field's help text describes it."""

    data: Source = _define_option(DATA, "PATH", parse_source, "digits",
        "a table, an array file, a directory of images or IDX files, or digits, mnist or fashion-mnist")
    _: dataclasses.KW_ONLY
    test: Source | float | None = _define_option(DATA, "PATH|FRACTION", parse_source_or_fraction, None,
        "samples used only for evaluation; 0 for none (default: the data's test split, else 0.2)")
    validation: Source | float | None = _define_option(DATA, "PATH|FRACTION", parse_source_or_fraction, None,
        "samples that select best.h5 and control early stopping (default: the data's validation split, else none)")
    split_seed: int = _define_option(DATA, "N", make_int_parser(0, MAX_SEED), 0,
        "the random seed that selects the held-out fractions")
    shape: Shape | tuple[int, int, int] | str | None = _define_option(DATA, "CHANNELSxHEIGHTxWIDTH", parse_shape, None,
        "the shape to reshape table rows or resize images to")
    resolution: int | None = _define_option(DATA, "N", make_int_parser(1, MAX_SIDE), None,
        "resize images to NxN, keeping their channels; for segmentation, the size of a crop "
        "(default: --shape, else by --model)")
    resize: Literal["crop", "squash", "pad"] | None = _define_choice(DATA, "crop|squash|pad", None,
        "take the center, scale each side separately, or fit the whole image on black (default: pad for random "
        "weights; for a pretrained model crop, or squash for regression, multi-label and images of one aspect ratio)")
    label_column: str | int | None = _define_option(DATA, "NAME|NUMBER|first|last", parse_column, None,
        "the table column that contains the labels, or for multi-label data several with commas; NUMBER counts from 1")
    image_column: str | None = _define_option(DATA, "NAME", parse_text, None,
        "the table column that contains file names or encoded images")
    mask_column: str | None = _define_option(DATA, "NAME", parse_text, None,
        "the table column that contains the file names of segmentation masks")
    ignore_index: int | None = _define_option(DATA, "N", make_int_parser(-2**31, 2**31 - 1), None,
        "a mask value that counts in neither the loss nor the scores")
    image_directory: str | PathLike[str] | None = _define_option(DATA, "PATH", parse_path, None,
        "the directory that a table's file names are relative to (default: inferred from the table's location)")
    group_column: str | None = _define_option(DATA, "NAME", parse_text, None,
        "samples with the same value in this table column stay in one split")
    skip_invalid_images: bool = _define_option(DATA, "", parse_bool, False,
        "leave out and list the files that cannot be decoded")
    allow_out_of_range: bool = _define_option(DATA, "", parse_bool, False,
        "accept values far outside the range of the training data")
    header: bool | str | None = _define_option(DATA, "yes|no", parse_bool, None,
        "whether a table's first row contains column names")
    maps_axis: Literal["first", "last"] | None = _define_choice(DATA, "first|last", None,
        "the position of the channel axis in an array")
    task: Literal["classify", "regress", "multilabel", "segment"] | None = _define_choice(
        DATA, "classify|regress|multilabel|segment", None,
        "whether a sample has one class, real values, any number of labels, or a mask (default: inferred)")

    model: str = _define_option(MODEL, "MODEL", parse_model, "auto",
        "a preset; a Hugging Face id such as timm/resnet18.a1_in1k, a timm directory, an ONNX file or a run; "
        'or layers such as "conv(16,3) relu maxpool(2) dense(classes)"')
    freeze: str | float = _define_option(MODEL, "none|backbone|FRACTION", parse_freeze, "none",
        "train every layer, only the head or decoder, or all but this leading fraction of the layers with parameters")
    freeze_batchnorm: bool | str = _define_option(MODEL, "yes|no", parse_bool, False,
        "whether batch norm in trainable layers keeps its running statistics; frozen layers always do")
    probe: Literal["none", "init", "fallback"] = _define_choice(MODEL, "none|init|fallback", "none",
        "init starts a new head from a linear probe; fallback also makes the probe the result if training does worse")
    calibrate: bool | str = _define_option(MODEL, "yes|no", parse_bool, True,
        "whether to fit the temperature and batch norm's running statistics to the final weights")
    precision: str = _define_choice(MODEL, "auto|float32|bfloat16", "auto",
        "the number format of 1x1 products; auto is bfloat16 for a pretrained model on a CPU where that is faster")
    loss: Literal["cross-entropy", "dice", "mse"] = _define_choice(MODEL, "cross-entropy|dice|mse", "cross-entropy",
        "the loss function; regression requires mse; dice, for masks, adds the Dice loss to the cross-entropy")
    normalize: Literal["standard", "unit", "pretrained", "none"] = _define_choice(
        MODEL, "standard|unit|pretrained|none", "standard",
        "scale inputs to mean 0 and standard deviation 1, to 0..1, or as the starting model expects; "
        "all but none standardize regression targets")

    epochs: int = _define_option(TRAINING, "N", make_int_parser(0, MAX_EPOCHS), 10,
        "passes over the training split; with --resume, the new total")
    batch_size: int = _define_option(TRAINING, "N", make_int_parser(1, MAX_BATCH_SIZE), 128,
        "samples per step; workers split them in groups of 16, or singly for a pretrained model")
    optimizer: str = _define_choice(TRAINING, "sgd|adam|nadam", "adam",
        "the weight update rule")
    lr: float | None = _define_option(TRAINING, "X", make_float_parser(0, 1e38), None,
        "the peak learning rate")
    schedule: str = _define_choice(TRAINING, "constant|cosine|one-cycle", "one-cycle",
        "the learning rate schedule")
    momentum: float = _define_option(TRAINING, "X", make_float_parser(0, 1), 0.9,
        "SGD's momentum, or Adam's beta1")
    beta2: float = _define_option(TRAINING, "X", make_float_parser(0, 1), 0.999,
        "Adam's beta2")
    weight_decay: float = _define_option(TRAINING, "X", make_float_parser(0, 1e6), 0.0,
        "scale convolution and dense weights by 1 - learning rate * X before each update")
    label_smoothing: float = _define_option(TRAINING, "X", make_float_parser(0, 1), 0.0,
        "the fraction of each target that is distributed uniformly over all classes")
    class_weights: Literal["none", "sqrt", "balanced"] = _define_choice(TRAINING, "none|sqrt|balanced", "none",
        "balanced weights each class's loss inversely to its frequency, and sqrt inversely to the square root of that")
    augment: str = _define_option(TRAINING, "TRANSFORMS", parse_text, "none",
        'random transforms of the training samples, such as "shift(2) cutout(8)" or '
        '"crop(0.7) flip vflip rotate(15) color(0.2)"')
    patience: int | None = _define_option(TRAINING, "N", make_int_parser(1, MAX_EPOCHS), None,
        "stop after N epochs without a better validation score")
    seed: int = _define_option(TRAINING, "N", make_int_parser(0, MAX_SEED), 0,
        "the random seed for initial weights, sample order, dropout and augmentation")

    workers: int | None = _define_option(RUN, "N", make_int_parser(1, MAX_WORKERS), None,
        "processes that split each batch; never changes the result (default: as many cores as the batch can use)")
    run: str | PathLike[str] | None = _define_option(RUN, "DIR", parse_path, None,
        "the directory for checkpoints and metrics (default: a new one under runs/)")
    resume: str | PathLike[str] | None = _define_option(RUN, "RUN", parse_path, None,
        "continue this run exactly where it stopped")
    auto_resume: bool = _define_option(RUN, "", parse_bool, False,
        "with --run: start the run, resume it, or report that it has finished")
    checkpoint_every: float | None = _define_option(RUN, "SECONDS", make_float_parser(0, 1e9), None,
        "the checkpoint interval; one is also written at the start, at the end and on a signal "
        "(default: 30, or 35 times the duration of a save if that is longer)")
    config: str | PathLike[str] | None = _define_option(RUN, "FILE.toml", parse_path, None,
        "read options from this file; command-line options override it")
    mpi: bool = _define_option(RUN, "", parse_bool, False,
        "split each batch among the ranks that mpiexec or srun started")
    profile: bool = _define_option(RUN, "", parse_bool, False,
        "print the time per phase and layer at the end")
    quiet: bool = _define_option(RUN, "", parse_bool, False,
        "print no progress; errors and the notice of a download remain")
    json: bool = _define_option(RUN, "", parse_bool, False,
        "print the results as one JSON object on stdout")
    # fmt: on

    def to_settings(self) -> dict[str, Any]:
        """Return the options that a checkpoint stores, as JSON values. Data passed as arrays becomes None."""
        settings = {name: getattr(self, name) for name in STORED_OPTIONS} | {"shape": self.shape and str(self.shape)}
        return {name: value if isinstance(value, str | int | float) else None for name, value in settings.items()}


FIELDS = {field.name: field for field in dataclasses.fields(Options)}
STORED_OPTIONS = tuple(name for name, field in FIELDS.items() if field.metadata["group"] != RUN)
SOURCE_OPTIONS = ("data", "test", "validation")
PATH_OPTIONS = (*SOURCE_OPTIONS, "image_directory")
READER_OPTIONS = (
    "label_column",
    "header",
    "maps_axis",
    "image_column",
    "mask_column",
    "image_directory",
    "skip_invalid_images",
    "allow_out_of_range",
)
"""The options that also apply to the data of a trained model."""


def format_flag(name: str) -> str:
    """Return the command-line flag of the field `name`."""
    return "--" + name.replace("_", "-")


def format_recipe(options: Options) -> str:
    """Return the flags of the optimizer, the schedule, and each other training option that is not at its default."""
    names = [
        name
        for name, field in FIELDS.items()
        if field.metadata["group"] in (MODEL, TRAINING) and name not in ("model", "epochs", "batch_size")
        if name in ("optimizer", "schedule") or getattr(options, name) not in (field.default, DEFAULT_PRECISION)
    ]
    return " ".join(f"{format_flag(name)} {shlex.quote(format_value(getattr(options, name)))}" for name in names)


def format_value(value: object) -> str:
    """Return an option's `value` as it is written on the command line."""
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def validate_options(raw_values: Mapping[str, Any]) -> dict[str, Any]:
    """Parse `raw_values`, and add the options of the config file that they name, which they override.

    A value of None is omitted. Raise InputError for an unknown option or an invalid value.
    """
    values = _parse_values(raw_values)
    return (_read_config(Path(values["config"])) if "config" in values else {}) | values


def parse_stored_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a checkpoint's `settings`. Other keys are dropped, so that a file cannot set --config or --run."""
    return _parse_values({name: settings.get(name) for name in STORED_OPTIONS})


def format_config(settings: Mapping[str, Any]) -> str:
    """Return a checkpoint's `settings` as TOML for --config."""
    # JSON strings, numbers and booleans are valid TOML, except that TOML requires DEL to be escaped.
    lines = (
        f"{format_flag(name)[2:]} = {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in settings.items()
        if value is not None
    )
    return "".join(lines).replace("\x7f", r"\u007f")


def _parse_values(raw_values: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in raw_values.items():
        name = key.replace("-", "_")
        if name not in FIELDS:
            raise InputError(f"There is no option {reprlib.repr(key)}. {format_suggestion(name, FIELDS)}")
        try:
            if value is not None:
                values[name] = FIELDS[name].metadata["parser"](value)
        except InvalidValueError as error:
            message = f"{format_flag(name)} must be {error}, not {reprlib.repr(value)}. {error.hint}"
            raise InputError(message.strip()) from None
    return values


def _read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"A config file may have at most {MAX_CONFIG_BYTES:,} bytes.")
        values = _parse_values(tomllib.loads(content.decode("utf-8-sig")))
        if "config" in values:
            raise InputError("A config file cannot set the option config. Put all options in one file.")
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path} is not TOML in UTF-8: {error}. Write lines such as: model = "lenet"') from None
    return values
