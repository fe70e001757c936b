"""Starts MPI, checks that all ranks describe the same run, and makes them fail together."""

import contextlib
import socket
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping

from partrain.errors import InputError
from partrain.training.error_handling import EXPECTED_ERRORS, get_exit_status, print_error, suppress_error_message
from partrain_workers.launcher import get_launcher_size
from partrain_workers.ranks import Ranks

_BARRIER_TIMEOUT_SECONDS = 2.0


@contextlib.contextmanager
def join_ranks(use_mpi: bool) -> Iterator[Ranks]:
    """Yield the ranks of the MPI job, or a single rank without `use_mpi`.

    An exception that all ranks raise propagates, and only rank 0 prints it. Any other is printed here and aborts the
    job, because the remaining ranks would wait forever.
    """
    ranks = _initialize_ranks(use_mpi)
    try:
        yield ranks
    except BaseException as error:
        # Higher ranks wait longer, so that only the lowest of several failing ranks prints its error.
        if ranks.all_arrive(_BARRIER_TIMEOUT_SECONDS + 0.3 * min(ranks.rank, 20)):
            if ranks.rank:
                suppress_error_message(error)
            raise
        if not isinstance(error, EXPECTED_ERRORS):
            traceback.print_exc()
        print_error(error, f"Rank {ranks.rank} on {socket.gethostname()}: ")
        ranks.abort(get_exit_status(error))


def _initialize_ranks(use_mpi: bool) -> Ranks:
    process_count = get_launcher_size()
    if not use_mpi:
        if process_count > 1:
            raise InputError(
                f"This is one of {process_count} ranks, which would each train a copy of the same run. "
                "Add --mpi to train one run together, or start one process."
            )
        return Ranks()
    try:
        ranks = Ranks.world()
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"--mpi cannot load MPI: {cause}. Install partrain[mpi], and MPICH or Open MPI.") from None
    if ranks.size == 1 and process_count > 1:
        raise InputError(
            f"{process_count} ranks were started, but MPI reports a world size of 1. Use the mpiexec of the library "
            "that mpi4py loads, or set MPI4PY_MPIABI to mpich or openmpi. With srun, add --mpi=pmix or --mpi=pmi2."
        )
    return ranks


def require_equal_on_all_ranks(ranks: Ranks, properties: Mapping[str, object]) -> None:
    """Raise InputError on every rank if any differs from the majority in version or in one of `properties`."""
    from importlib.metadata import version

    properties = {"the version": version("partrain"), **properties}
    hosts, rank_properties = zip(*ranks.gather((socket.gethostname(), properties)), strict=True)
    for name in properties:
        values = [entry.get(name) for entry in rank_properties]
        majority = Counter(values).most_common(1)[0][0]
        if outliers := [rank for rank, value in enumerate(values) if value != majority]:
            details = ", ".join(f"rank {rank} on {hosts[rank]} has {values[rank]}" for rank in outliers[:8])
            raise InputError(
                f"The ranks disagree on {name}: {details}, but rank {values.index(majority)} has {majority}. "
                "All ranks require the same version, options and data."
            )
