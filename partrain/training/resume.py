"""Which options a resumed run inherits, and which it may change."""

import os
import shlex
from pathlib import Path

from partrain.data.sources import DATASET_NAMES
from partrain.errors import InputError
from partrain.store.checkpoint import Checkpoint
from partrain.training.config import is_auto_model
from partrain.training.options import (
    DEFAULT_PRECISION,
    FIELDS,
    PATH_OPTIONS,
    STORED_OPTIONS,
    OptionGroup,
    Options,
    OptionValues,
    format_flag,
    parse_stored_options,
)
from partrain.training.spec import RunSpec, build_graph, parse_layers_for_task

_INPUT_OPTIONS = ("shape", "resolution", "resize")


def inherit_options(explicit: OptionValues, checkpoint: Checkpoint) -> OptionValues:
    """Return the options stored in `checkpoint`, overridden by `explicit`. Raise InputError if its data is missing."""
    stored = parse_stored_options(checkpoint.settings)
    if checkpoint.origin and (
        is_auto_model(explicit) or str(Path(explicit["model"]).absolute()) == stored.get("model")
    ):
        explicit = {**explicit, "model": checkpoint.origin.source}
    if explicit.get("auto_resume") and checkpoint.origin:
        # The defaults were selected with the source model, which a resume does not read.
        names = [
            name for name in stored if FIELDS[name].metadata["group"] != OptionGroup.DATA or name in _INPUT_OPTIONS
        ]
        return {**{name: stored[name] for name in names}, **explicit}
    if explicit.get("auto_resume"):
        # The command describes the whole run, so an omitted option means its default and is compared too.
        return {"epochs": stored.get("epochs", 0), **explicit}
    if "data" not in stored and "data" not in explicit:
        raise InputError("This run received its data as arrays. Pass them again, as data=(x, y) or with --data.")
    for name in PATH_OPTIONS:
        path = stored.get(name)
        if name not in explicit and isinstance(path, str) and path not in DATASET_NAMES and not os.path.lexists(path):
            raise InputError(f"This run read {path}, which no longer exists. Pass its new path as {format_flag(name)}.")
    return {**stored, **explicit}


def validate_resume(spec: RunSpec, checkpoint: Checkpoint) -> None:
    """Raise InputError unless `spec` continues the run that wrote `checkpoint`."""
    options, dataset, recipe = spec.options, spec.dataset, spec.recipe
    _validate_unchanged_settings(options, dataset.fingerprint, checkpoint)
    progress = checkpoint.progress
    started_epochs = -(-progress.step // progress.steps_per_epoch)
    if options.epochs < started_epochs:
        raise InputError(
            f"--epochs {options.epochs} is the new total, but the run has reached epoch {started_epochs}. "
            f"Pass at least {started_epochs}."
        )

    # Only a checkpoint that was edited or written by another program fails the remaining checks.
    moments = checkpoint.moments or {}
    steps_per_epoch = spec.steps_per_epoch
    if progress.steps_per_epoch != steps_per_epoch:
        mismatch = (
            f"steps_per_epoch={progress.steps_per_epoch}, but {len(spec.inputs.train):,} samples with "
            f"batch_size={options.batch_size} require {steps_per_epoch}"
        )
    elif set(moments) != set(recipe.optimizer.moment_names):
        mismatch = (
            f"the optimizer moments {sorted(moments)}, but optimizer={options.optimizer} "
            f"requires {sorted(recipe.optimizer.moment_names)}"
        )
    elif any(tensors.keys() != checkpoint.graph.trainable_shapes.keys() for tensors in moments.values()):
        mismatch = "no optimizer moments for some trainable tensors"
    elif checkpoint.classes != dataset.classes:
        differing = sorted(set(checkpoint.classes) ^ set(dataset.classes))
        mismatch = f"other classes than the data, such as {differing[0]!r}" if differing else "another class order"
    elif checkpoint.graph.input_shape != dataset.shape:
        mismatch = f"the input shape {checkpoint.graph.input_shape}, but the samples have shape {dataset.shape}"
    else:
        return
    raise InputError(f"Cannot resume {options.resume or options.run}: the checkpoint has {mismatch}. Start a new run.")


def format_resume_hint(path: Path, explicit: OptionValues, program: str | None, rank_count: int) -> str:
    """Return the command that resumes the run in `path`, or the Python call if `program` is None."""
    if not program:
        data_argument = ", data=(x, y)" if not isinstance(explicit.get("data", ""), str) else ""
        return f"To continue: partrain.resume({str(path)!r}{data_argument})"
    command = f"mpiexec -n {rank_count} {program} --mpi" if rank_count > 1 else program
    return f"To continue:\n{command} --resume {shlex.quote(str(path))}"


def _validate_unchanged_settings(options: Options, fingerprint: str, checkpoint: Checkpoint) -> None:
    current, stored = options.to_settings(), Options(**parse_stored_options(checkpoint.settings)).to_settings()
    stored["precision"] = checkpoint.settings.get("precision") or DEFAULT_PRECISION
    is_same_data = fingerprint == checkpoint.fingerprint
    differences = []
    for name in STORED_OPTIONS:
        # Identical samples may come from another path or format.
        is_exempt = name in ("epochs", "model") or (is_same_data and FIELDS[name].metadata["group"] == OptionGroup.DATA)
        # The stored resize rule reads the samples, so they do not show a change of these.
        is_exempt &= not ((stored["resize"] or checkpoint.task.is_dense) and name in _INPUT_OPTIONS)
        if not is_exempt and current[name] != stored[name]:
            old, new = ("not set" if value is None else value for value in (stored[name], current[name]))
            differences.append(f"{format_flag(name)} was {old} and is now {new}")
    if options.model != stored["model"] and not _has_same_layers(options, checkpoint):
        differences.append("--model has other layers")

    if not is_same_data:
        source = current["data"] or "data"
        cause = "; ".join(differences) or f"{source} does not contain the samples that the run started with"
        raise InputError(f"The data has changed: {cause}. Pass the original samples with --data, or start a new run.")
    if differences:
        raise InputError(
            f"A resumed run can change --epochs, but nothing else that affects its result: {'; '.join(differences)}. "
            "Keep the stored values, or start a new run."
        )


def _has_same_layers(options: Options, checkpoint: Checkpoint) -> bool:
    try:
        graph = parse_layers_for_task(options.model, checkpoint.graph.input_shape, checkpoint.task)
        # A run keeps its stored layout, whichever a new one would get.
        return not checkpoint.origin and build_graph(options, graph).nodes == checkpoint.graph.nodes
    except InputError:
        return False
