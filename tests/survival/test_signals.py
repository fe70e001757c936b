import os
import pty
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.survival.processes import (
    TrainerProcess,
    assert_matches_uninterrupted_run,
    build_command,
    read_progress,
    wait_until,
)
from tests.training import tiny

# Runs partrain with an fsync that blocks while the file `slow` exists.
SLOW_FSYNC_SCRIPT = """
import os, sys, time
from partrain.cli.main import main

def fsync(descriptor, real=os.fsync):
    while os.path.exists("slow"):
        time.sleep(0.01)
    real(descriptor)

os.fsync = fsync
sys.exit(main(sys.argv[sys.argv.index("partrain") + 1 :]))
"""


@pytest.mark.parametrize(
    ("signal_number", "group"),
    [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGHUP, False), (signal.SIGUSR1, True)],
)
def test_signal_saves_and_prints_the_command_that_resumes(start_trainer, run_directory, data, signal_number, group):
    trainer = start_trainer(workers=2).wait_for_all_workers()
    observed_step = trainer.read_status().step
    trainer.send_signal(signal_number, group)
    assert trainer.wait() == 128 + signal_number
    assert shlex.split(trainer.stderr_text.splitlines()[-1]) == [
        "python",
        "-m",
        "partrain",
        "--resume",
        str(run_directory),
    ]
    assert read_progress(run_directory).step >= observed_step > 0
    assert_matches_uninterrupted_run(run_directory, data)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGUSR1])
def test_signal_before_training_exits_immediately_and_creates_no_run_directory(
    start_trainer, run_directory, tmp_path, signal_number
):
    os.mkfifo(tmp_path / "options.toml")
    trainer = start_trainer(config="options.toml")
    with (tmp_path / "options.toml").open("w"):
        trainer.send_signal(signal_number)
        assert trainer.wait() == 128 + signal_number
    assert not run_directory.exists()


def start_blocked_save(signal_number, start_trainer, run_directory, tmp_path):
    trainer = start_trainer(prefix=[sys.executable, "-c", SLOW_FSYNC_SCRIPT]).wait_for_progress()
    (tmp_path / "slow").touch()
    trainer.send_signal(signal_number)
    wait_until(lambda: list(run_directory.glob("*.tmp")))
    time.sleep(0.1)
    return trainer


def test_second_sigint_aborts_the_save_and_leaves_valid_files(start_trainer, run_directory, data, tmp_path):
    trainer = start_blocked_save(signal.SIGINT, start_trainer, run_directory, tmp_path)
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait() == 130
    assert (read_progress(run_directory).step, list(run_directory.glob("*.tmp"))) == (0, [])
    assert_matches_uninterrupted_run(run_directory, data)


def test_repeated_sigterm_does_not_abort_the_save(start_trainer, run_directory, tmp_path):
    trainer = start_blocked_save(signal.SIGTERM, start_trainer, run_directory, tmp_path)
    trainer.send_signal(signal.SIGTERM)
    (tmp_path / "slow").unlink()
    wait_until(lambda: trainer.process.terminate() or trainer.process.poll() is not None)
    assert trainer.wait() == 143
    assert "--resume" in trainer.stderr_text
    assert read_progress(run_directory).step > 0


def test_resume_removes_temporary_files_of_a_killed_save(start_trainer, run_directory, data, tmp_path):
    trainer = start_blocked_save(signal.SIGTERM, start_trainer, run_directory, tmp_path)
    trainer.send_signal(signal.SIGKILL)
    trainer.wait()
    assert list(run_directory.glob("*.tmp"))
    assert_matches_uninterrupted_run(run_directory, data)
    assert not list(run_directory.glob("*.tmp"))


def test_under_nohup_a_hangup_is_ignored(start_trainer):
    trainer = start_trainer(prefix=["nohup"]).wait_for_progress()
    trainer.send_signal(signal.SIGHUP)
    trainer.wait_for_progress().stop()


def test_terminal_that_closes_ends_the_run_with_a_checkpoint(start_trainer, run_directory, data):
    parent_end, child_end = pty.openpty()
    trainer = start_trainer(streams={"stdout": child_end, "stderr": child_end, "env": os.environ | {"TERM": "xterm"}})
    os.close(child_end)
    wait_until(lambda: os.read(parent_end, 1 << 16) and (status := trainer.read_status()) and status.step)
    os.close(parent_end)
    trainer.wait_for_progress().send_signal(signal.SIGHUP)
    assert trainer.wait() == 129
    assert read_progress(run_directory).step > 0
    assert_matches_uninterrupted_run(run_directory, data)


def test_pipe_that_closes_does_not_stop_training(data, run_directory):
    parent_end, child_end = os.pipe()
    os.close(parent_end)
    arguments = build_command(**tiny.OPTIONS, data=data, run=run_directory, epochs=3, workers=1)
    with TrainerProcess(arguments, stdout=child_end, stderr=subprocess.STDOUT) as trainer:
        os.close(child_end)
        assert trainer.wait() == 0
    assert read_progress(run_directory).state == "finished"
