"""Real MPI jobs. The launcher is the one that `MPIEXEC` names, else MPICH's, else the default."""

import contextlib
import os
import shutil
import subprocess
from importlib.util import find_spec

import psutil
import pytest

from partrain.store.run_directory import RunDirectory
from tests.survival.processes import TrainerProcess, build_command, has_exited, wait_until
from tests.training import tiny

MPIEXEC = shutil.which(os.environ.get("MPIEXEC", "mpiexec.mpich")) or shutil.which(os.environ.get("MPIEXEC", "mpiexec"))
HYDRA = bool(MPIEXEC) and "HYDRA" in subprocess.run([MPIEXEC, "--version"], capture_output=True, text=True).stdout
needs_mpi = [
    pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpiexec and mpi4py"),
    pytest.mark.skipif(os.geteuid() == 0 and not HYDRA, reason="Open MPI does not run as root"),
]

# Some tests have more ranks than the machine has cores.
_ENVIRONMENT = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def build_rank_command(data, run_directory, **options):
    """Return one rank's command for the tiny dataset, with four groups in a batch. None omits an option."""
    return build_command(
        **tiny.OPTIONS | {"data": data, "run": run_directory, "mpi": True, "workers": 1, "epochs": 2} | options
    )


class Job(TrainerProcess):
    """A launcher with a command for each rank."""

    def __init__(self, commands, run_directory=None, launcher=(MPIEXEC,), **environment):
        arguments = [argument for rank in commands for argument in (":", "-n", "1", *rank)][1:]
        super().__init__([*launcher, *arguments], run_directory, env=os.environ | _ENVIRONMENT | environment)

    def __exit__(self, *exception_info):
        # Launchers give each rank a process group of its own.
        for process in self.get_descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        super().__exit__(*exception_info)

    def read_status(self):
        assert self.process.poll() is None, self.stderr_text
        return RunDirectory(self.run_directory).read_status()

    def get_rank_process(self, rank_index):
        def has_rank_index(process):
            variables = process.environ()
            return "--mpi" in process.cmdline() and str(rank_index) == variables.get(
                "PMI_RANK", variables.get("PMIX_RANK")
            )

        return next(filter(has_rank_index, self.get_descendants()))

    def wait_for_exit_after(self, action):
        """Call `action`, and return the exit status once every process of the job has exited."""
        processes = self.get_descendants()
        action()
        status = self.wait()
        wait_until(lambda: all(map(has_exited, processes)), 10)
        return status
