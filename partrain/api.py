"""The entry points for training, from Python and from the command line."""

import contextlib
import json
import os
import reprlib
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from partrain.errors import InputError
from partrain.training.distributed import join_ranks
from partrain.training.error_handling import get_exit_status, print_error
from partrain.training.observer import Observer
from partrain.training.options import Options, format_flag, validate_options
from partrain.training.signals import SignalHandler, SignalInterrupt

if TYPE_CHECKING:
    from partrain.training.out_of_fold import CrossValidation
    from partrain.training.run import Run

DEFAULT_FOLD_COUNT = 5
SINGLE_RUN_OPTIONS = ("run", "resume", "auto_resume", "checkpoint_every", "mpi", "profile")
"""The training options that do not apply to cross-validation."""


def _copy_signature[**P](source: Callable[P, Options]) -> Callable[[Callable[..., Run]], Callable[P, Run]]:
    """Give the decorated function the parameters of `source`, for editors and type checkers."""
    return lambda function: function


@_copy_signature(Options)
def train(data: Any = None, **options: Any) -> Run:
    """Train on `data`: a path, a dataset name, `(x, y)`, `(paths, labels)` or a data frame (default: digits).

    `options` are the command-line options, with underscores. Bad input raises InputError, and a failure RunError.
    SIGINT saves the run and raises KeyboardInterrupt; SIGTERM, SIGHUP and SIGUSR1 save it and raise SystemExit.
    """
    with _translate_signals():
        return launch_training({"data": data, **options})


def resume(run: str | os.PathLike[str], **options: Any) -> Run:
    """Continue `run`, a run directory or checkpoint, exactly where it stopped.

    Among `options`, `epochs` is the new total, and `data` is the new path of moved data or the original arrays.
    """
    return train(resume=run, **options)


def cross_validate(data: Any = None, *, folds: int = DEFAULT_FOLD_COUNT, **options: Any) -> CrossValidation:
    """Train `folds` times on `data`, each time without one fold, and score every sample out of fold.

    `data` and `options` are those of `train`. No run directory is written. Bad input raises InputError.
    """
    with _translate_signals():
        return launch_cross_validation({"data": data, **options}, folds)


def launch_cross_validation(raw_options: Mapping[str, Any], fold_count: Any) -> CrossValidation:
    """Validate `raw_options` and `fold_count`, set up signal handlers and a view, and cross-validate."""
    with SignalHandler() as signals:
        explicit = validate_options(raw_options)
        if not (str(fold_count).isdecimal() and len(str(fold_count)) < 10 and int(fold_count) >= 2):
            raise InputError(f"--folds must be an integer of at least 2, not {reprlib.repr(fold_count)}.")
        if name := next((name for name in SINGLE_RUN_OPTIONS if explicit.get(name)), None):
            raise InputError(f"{format_flag(name)} applies to a single run, not to cross-validation. Remove it.")
        from partrain.training.cross_validation import run_cross_validation
        from partrain.views import create_observer

        with create_observer(explicit.get("quiet", False)) as observer:
            result = run_cross_validation(explicit, int(fold_count), signals, observer)
    if explicit.get("json"):
        print(json.dumps(result.results))
    return result


@contextlib.contextmanager
def _translate_signals() -> Iterator[None]:
    """Turn SIGINT into KeyboardInterrupt, and any other stop signal into SystemExit."""
    try:
        yield
    except SignalInterrupt as interrupt:
        if interrupt.signal_number == signal.SIGINT:
            raise KeyboardInterrupt(str(interrupt)) from None
        print_error(interrupt)
        raise SystemExit(get_exit_status(interrupt)) from None


def launch_training(raw_options: Mapping[str, Any], program: str | None = None) -> Run:
    """Validate `raw_options`, set up MPI, signal handlers and a view, and run the training pipeline.

    `program` is the command that started this process, or None for a call from Python.
    """
    with SignalHandler():
        # With --mpi, validation waits for MPI: a config file missing on one host would leave the other ranks waiting.
        explicit = None if raw_options.get("mpi") is True else validate_options(raw_options)
    with (
        join_ranks(explicit is None or explicit.get("mpi", False)) as ranks,
        SignalHandler(ignore_after_stop=bool(program)) as signals,
    ):
        if explicit is None:
            explicit = validate_options(raw_options)
        # These imports are slow enough for a signal to arrive, so they follow the installation of its handler.
        from partrain.training.pipeline import run_training
        from partrain.views import create_observer

        with (
            contextlib.nullcontext(Observer())
            if ranks.rank
            else create_observer(explicit.get("quiet", False)) as observer
        ):
            run = run_training(explicit, ranks, signals, observer, program)
    if explicit.get("profile") and ranks.rank == 0:
        from partrain.views.profile import show_profile

        show_profile(run.checkpoint)
    if explicit.get("json") and ranks.rank == 0:
        print(json.dumps(run.results))
    return run
