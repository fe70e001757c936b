"""Adapts a rank to the launcher that started it: the rank count, the matching MPI library and the CPU affinity."""

import contextlib
import importlib
import os
from collections.abc import Sequence

from partrain_workers import system
from partrain_workers.library_alias import load_library_alias

# Slurm also sets SLURM_NTASKS in a batch script, which is one process. Only srun sets SLURM_STEP_NUM_TASKS.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_ABI_BY_MPIEXEC_VARIABLE = {"OMPI_COMM_WORLD_SIZE": "openmpi", "MPI_LOCALNRANKS": "mpich"}
_BINDING_PARAMETERS = (
    "hwloc_base_binding_policy",
    "hwloc_base_cpu_set",
    "hwloc_base_cpu_list",
    "rmaps_base_mapping_policy",
)
"""Open MPI 4 exports these if the user has specified a binding or mapping."""


def is_in_interactive_step() -> bool:
    """Return whether the shell of `srun --pty` started this process, without another launcher in between.

    Such a process inherits the step's task count, although the other tasks do not run it.
    """
    return (
        "SLURM_PTY_PORT" in os.environ
        and os.environ.get("SLURM_PROCID", "0") == "0"
        and os.environ.get("SLURM_TASK_PID") != str(os.getpid())
        and not any(name in os.environ for name in (*_ABI_BY_MPIEXEC_VARIABLE, "MV2_COMM_WORLD_SIZE"))
    )


def get_launcher_size() -> int:
    """Return how many copies of this process the launcher started, without initializing MPI."""
    if is_in_interactive_step():
        return 1
    return next((int(size) for name in _SIZE_VARIABLES if (size := os.environ.get(name, "")).isdecimal()), 1)


def load_mpi() -> None:
    """Initialize the MPI library that matches the launcher. By default, mpi4py loads the first that it finds."""
    if "MPI4PY_LIBMPI" not in os.environ:
        for variable, abi in _ABI_BY_MPIEXEC_VARIABLE.items():
            if variable in os.environ:
                os.environ.setdefault("MPI4PY_MPIABI", abi)
    try:
        importlib.import_module("mpi4py.MPI")
    except ImportError, RuntimeError:
        with contextlib.suppress(OSError):
            load_library_alias("libmpi.so.12", "libmpich.so.12")
        importlib.import_module("mpi4py.MPI")


def get_allowed_cores() -> list[int]:
    """Return the cores that this rank may use.

    By default, Open MPI binds a rank, and so all its workers, to one core or socket. The launcher's cores apply then.
    """
    has_explicit_binding = any(f"OMPI_MCA_{name}" in os.environ for name in _BINDING_PARAMETERS)
    has_default_binding = "OMPI_COMM_WORLD_SIZE" in os.environ and not has_explicit_binding
    return sorted(os.sched_getaffinity(os.getppid() if has_default_binding else 0))


def bind_rank_to_cores(allowed_cores: Sequence[list[int]], local_rank: int) -> None:
    """Set the CPU affinity of rank `local_rank` of this host. Ranks with equal `allowed_cores` divide them."""
    cores = allowed_cores[local_rank]
    os.sched_setaffinity(0, cores)
    if (rank_count := allowed_cores.count(cores)) > 1:
        index, usable_count = allowed_cores[:local_rank].count(cores), system.count_cores()
        first = index * len(cores) // rank_count
        core_count = (index + 1) * usable_count // rank_count - index * usable_count // rank_count
        os.sched_setaffinity(0, cores[first : first + max(1, core_count)])
