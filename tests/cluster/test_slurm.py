"""Behavior under Slurm, with its environment variables and stand-ins for srun and scontrol."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from partrain_workers.launcher import get_launcher_size
from tests.cluster.jobs import build_rank_command, needs_mpi
from tests.survival.processes import ENDLESS_OPTIONS, TrainerProcess, build_command, read_progress, wait_until

STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}
INTERACTIVE_STEP = STEP | {"SLURM_PTY_PORT": "40405"}
DOCUMENTED_SCRIPTS = re.findall(
    r"```text\n(#!/bin/bash\n.*?)```", (Path(__file__).parents[2] / "docs" / "cluster.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        pytest.param({"SLURM_NTASKS": "4"}, 1, id="batch script"),
        pytest.param(STEP, 4, id="srun"),
        pytest.param(INTERACTIVE_STEP, 1, id="shell"),
        pytest.param(INTERACTIVE_STEP | {"PMI_SIZE": "4"}, 1, id="shell with pmi2"),
        pytest.param(INTERACTIVE_STEP | {"SLURM_TASK_PID": "{pid}"}, 4, id="task 0 of srun --pty"),
        pytest.param(INTERACTIVE_STEP | {"SLURM_PROCID": "2"}, 4, id="wrapped task 2 of srun --pty"),
        pytest.param(INTERACTIVE_STEP | {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, 2, id="MPICH in the shell"),
        pytest.param(INTERACTIVE_STEP | {"OMPI_COMM_WORLD_SIZE": "3"}, 3, id="Open MPI in the shell"),
    ],
)
def test_launcher_size_counts_the_copies_of_this_process(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", {name: value.format(pid=os.getpid()) for name, value in environment.items()})
    assert get_launcher_size() == expected


@pytest.mark.parametrize("mpi", [None, True])
def test_interactive_shell_trains_as_one_process(data, run_directory, single_process_run, mpi):
    command = build_rank_command(data, run_directory, mpi=mpi, json=True)
    with TrainerProcess(command, env=os.environ | INTERACTIVE_STEP | {"PMI_SIZE": "4"}) as trainer:
        assert trainer.read_results()["weights_sha256"] == single_process_run.results["weights_sha256"]


@pytest.mark.parametrize(
    ("script_index", "run_name", "expected_job"),
    [pytest.param(0, "resnet-104", "104", marks=needs_mpi, id="mpi"), pytest.param(1, "seed-3", "100_3", id="array")],
)
def test_documented_script_saves_and_requeues_at_the_time_limit(data, tmp_path, script_index, run_name, expected_job):
    script = DOCUMENTED_SCRIPTS[script_index]
    assert "--signal=USR1@" in script, "Slurm signals job steps only if the signal has no B: prefix."
    # Later options override the script's model and data with small ones.
    _, _, _, *overrides = build_command(**ENDLESS_OPTIONS, data=data, workers=1)
    commands = {
        "srun": f'shift 2; exec {shlex.quote(sys.executable)} "$@" {shlex.join(overrides)}',
        "scontrol": 'echo "$@"',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "104",
        "SLURM_ARRAY_JOB_ID": "100",
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_CPUS_PER_TASK": "1",
    }
    run_directory = tmp_path / "runs" / run_name
    with TrainerProcess(["bash", "-c", script], cwd=tmp_path, env=environment) as job:
        wait_until(lambda: job.process.poll() is not None or (run_directory / "status.json").exists())
        (task,) = job.get_descendants()
        task.send_signal(signal.SIGUSR1)
        assert job.wait() == 128 + signal.SIGUSR1
        assert job.process.stdout.read() == f"requeue {expected_job}\n"
    assert read_progress(run_directory).state == "unfinished"
