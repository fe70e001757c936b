"""The training pipeline. All validation precedes the creation of a run directory."""

import contextlib
import functools
import os
from pathlib import Path

from partrain.engine.engine import Engine
from partrain.errors import InputError
from partrain.store.checkpoint import Checkpoint
from partrain.store.lock import LOCK_FILE, is_locked
from partrain.store.run_directory import METRICS, STATUS, RunDirectory, is_in_own_run_directory, read_checkpoint
from partrain.training.activations import ModelInputs, allocate_cache, compute_activations
from partrain.training.checkpoint_writer import CheckpointWriter
from partrain.training.loop import TrainingLoop
from partrain.training.observer import Observer
from partrain.training.options import Options, OptionValues
from partrain.training.plan import build_plan
from partrain.training.probe import start_from_probe
from partrain.training.reporter import Reporter
from partrain.training.resolution import resolve_run
from partrain.training.resume import format_resume_hint, inherit_options
from partrain.training.run import Run, build_results
from partrain.training.signals import SignalHandler, SignalInterrupt
from partrain.training.spec import RunSpec
from partrain.training.state import create_state, restore_state
from partrain_workers import system
from partrain_workers.process import PrestartedWorkers
from partrain_workers.ranks import Ranks

_MAX_PRESTARTED_WORKERS = 8
"""The default batch of 128 samples has one group of 16 for each of this many workers."""


def run_training(
    explicit: OptionValues, ranks: Ranks, signals: SignalHandler, observer: Observer, program: str | None
) -> Run:
    """Train or resume one run. Every rank calls this.

    `explicit` is the result of `validate_options`, which the caller needs first to decide whether to start MPI.
    `program` is the command that started this process, or None for a call from Python.
    """
    reporter, is_root = Reporter(observer), ranks.rank == 0
    with contextlib.ExitStack() as stack:
        run_directory, checkpoint = _open_run(explicit, stack) if is_root else (None, None)
        is_saved = bool(run_directory and checkpoint)
        format_hint = functools.partial(format_resume_hint, explicit=explicit, program=program, rank_count=ranks.size)
        if run_directory and checkpoint:
            signals.hint = format_hint(run_directory.path)
        # Starting workers takes longer than loading most datasets, so the two overlap.
        worker_count = explicit.get("workers") or min(_MAX_PRESTARTED_WORKERS, system.count_cores())
        prestarted_workers = stack.enter_context(PrestartedWorkers(worker_count - 1))
        checkpoint = ranks.broadcast(checkpoint)
        values = inherit_options(explicit, checkpoint) if checkpoint else explicit

        spec, start = resolve_run(values, checkpoint, ranks, reporter)
        options = spec.options
        reporter.on_summary(spec.dataset.summary)

        has_steps = options.epochs > (len(checkpoint.history.epochs) if checkpoint else 0)
        cache = allocate_cache(spec.inputs, ranks) if has_steps and spec.has_constant_inputs else None
        inputs, fits_probe = cache or spec.inputs, not checkpoint and options.probe != "none"
        engine = stack.enter_context(compile_engine(spec, inputs, ranks, prestarted_workers, reporter))
        if checkpoint:
            state = restore_state(spec, engine, inputs, checkpoint)
        else:
            state = create_state(spec, engine, inputs, start)
        del start

        # The frozen layers and the probe can take minutes, so a --run that cannot be written must fail before them.
        signals.is_deferred = not (cache or fits_probe)
        if is_root:
            run_directory = reporter.run_directory = run_directory or _create_directory(options, stack)
        if spec.origin and (has_steps or fits_probe):
            reporter.on_plan(build_plan(spec, inputs, state.step, fits_probe, engine.slot_count * ranks.size))
        if checkpoint and has_steps and spec.origin and not options.lr:
            reporter.on_note(
                "This run has --lr 0, so no epoch changes it. To fine-tune, start a new run with --epochs."
            )
        if cache:
            weights, description = state.read_weights(), "Computing the frozen layers"
            compute_activations(spec.inputs, cache, weights, options.workers, ranks, reporter.on_progress, description)
            del weights
        if fits_probe:
            start_from_probe(state, reporter.on_progress)

        # From here on there is state to lose, so a signal requests a checkpoint instead of raising.
        signals.is_deferred = True
        saved_step = state.step if is_saved else None
        writer = CheckpointWriter(run_directory, saved_step, options.checkpoint_every, format_hint, ranks, signals)
        if is_root and checkpoint and not is_saved:
            reporter.on_note(f"{options.resume} is not in its own run directory, so it continues in {writer.path}.")
        if checkpoint and state.completion != "unfinished":
            reporter.on_note(f"The run in {writer.path} has already {state.completion}.")

        loop = TrainingLoop(state, writer, ranks, signals, reporter)
        with loop.report_final_status():
            loop.run_epochs()
            checkpoint = writer.write_checkpoint(state)
            if state.completion == "unfinished":
                raise SignalInterrupt(signals.received)
            if state.completion == "stopped early":
                reporter.on_note(f"Stopped early: validation did not improve after epoch {state.best_epoch}.")
            signals.hint = f"The run had finished, and is saved in {writer.path}."
        return Run(writer.path, build_results(writer.path, checkpoint, state, loop.sample_counts), checkpoint)


def _open_run(explicit: OptionValues, stack: contextlib.ExitStack) -> tuple[RunDirectory | None, Checkpoint | None]:
    """Return the directory that --resume or --run names, locked until `stack` exits, and the checkpoint to resume.

    The directory is None if it is created later: for a new run, or for a checkpoint outside its own run directory.
    """
    run, resume = explicit.get("run"), explicit.get("resume")
    if explicit.get("auto_resume") and (resume or not run):
        raise InputError("--auto-resume requires --run DIR, the run to start or continue, and excludes --resume.")
    if not resume:
        if not (run and os.path.lexists(run)):
            return None, None
        if not (explicit.get("auto_resume") and RunDirectory(run).contains_run):
            # Locking would write to a directory that is then refused. If a trainer has it, `lock` names that trainer.
            if not is_locked(Path(run)):
                _require_no_run(RunDirectory(run))
        elif not is_in_own_run_directory(run):
            raise InputError(f"{run} has checkpoint files of several runs. Pass one of them to --resume.")
        run_directory = stack.enter_context(RunDirectory(run).lock())
        if explicit.get("auto_resume") and run_directory.contains_run:
            return run_directory, _read_resume_checkpoint(run)
        _require_no_run(run_directory)
        return run_directory, None
    run_directory = RunDirectory.from_run_path(resume)
    if not (Path(resume).is_file() or run_directory.contains_run):
        raise InputError(f"There is no run to resume in {resume}. Pass a run directory, or a checkpoint file in one.")
    if not is_in_own_run_directory(resume):
        if run:
            _require_no_run(RunDirectory(run))
        return None, _read_resume_checkpoint(resume)
    if run and Path(run).resolve() != run_directory.path.resolve():
        raise InputError(f"--run {run} differs from --resume {resume}. To resume elsewhere, copy the directory first.")
    return stack.enter_context(run_directory.lock()), _read_resume_checkpoint(resume)


def _read_resume_checkpoint(path: str) -> Checkpoint:
    checkpoint = read_checkpoint(path, prefer_best=False)
    if checkpoint.moments is None:
        raise InputError(f"{path} has the best epoch's weights but no optimizer state. Resume its run directory.")
    return checkpoint


def _create_directory(options: Options, stack: contextlib.ExitStack) -> RunDirectory:
    name = Path(options.data).name.partition(".")[0] if isinstance(options.data, str) else "arrays"
    run_directory = stack.enter_context(
        (RunDirectory(options.run) if options.run else RunDirectory.create_unique(name)).lock()
    )
    _require_no_run(run_directory)
    return run_directory


def _require_no_run(run_directory: RunDirectory) -> None:
    if run_directory.contains_run:
        raise InputError(f"{run_directory.path} already holds a run. Continue it with --resume, or pass another --run.")
    for path in (run_directory.path / METRICS, run_directory.path / STATUS):
        # With a lock file, it was left by a trainer that died before its first checkpoint.
        if os.path.lexists(path) and not os.path.lexists(path.with_name(LOCK_FILE)):
            raise InputError(f"A run in {run_directory.path} would overwrite {path}. Pass another --run.")


def compile_engine(
    spec: RunSpec, inputs: ModelInputs, ranks: Ranks, prestarted_workers: PrestartedWorkers, observer: Observer
) -> Engine:
    """Return the engine that trains `inputs`, which are `spec.inputs` or their cached activations."""
    return Engine(
        inputs.graph,
        spec.loss,
        inputs.mean,
        inputs.std,
        spec.create_job(inputs.train),
        worker_count=spec.options.workers,
        notify=observer.on_note,
        ranks=ranks,
        prestarted_workers=prestarted_workers,
    )
