"""Real training processes for fault injection. They train indefinitely, so no test depends on the host's speed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

import partrain
from partrain.store.run_directory import RunDirectory
from partrain.training.options import format_flag
from tests.training import tiny

ENDLESS_OPTIONS = tiny.OPTIONS | {"schedule": "constant", "epochs": 100_000}


def build_command(**options):
    arguments = [sys.executable, "-m", "partrain"]
    for name, value in options.items():
        arguments += [] if value is None else [format_flag(name)] if value is True else [format_flag(name), str(value)]
    return arguments


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition was still false at the timeout."
        time.sleep(0.005)
    return value


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    return True


class TrainerProcess:
    """A command in its own process group, which is killed on leaving the `with` block."""

    def __init__(self, arguments, run_directory=None, **streams):
        self.run_directory, self.stderr_text, self.stderr_line_count = run_directory, "", 0
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A signal that the test runner ignores, as under nohup, would stay ignored in its children.
        previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
        self.process = subprocess.Popen(arguments, text=True, process_group=0, **pipes | streams)
        signal.signal(signal.SIGHUP, previous_handler)
        self.pid = self.process.pid
        self._reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._reader.start()

    def _read_stderr(self):
        for line in self.process.stderr or ():
            # A tiny epoch takes a millisecond, and their lines would hide the other messages.
            self.stderr_text += "" if line.startswith("epoch") else line
            self.stderr_line_count += 1

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self._reader.join()
        self.process.__exit__(None, None, None)

    def read_status(self):
        assert self.process.poll() is None, self.stderr_text
        status = RunDirectory(self.run_directory).read_status()
        return status if status and status.pid == self.pid else None

    def wait_for_progress(self):
        """Wait until the step count increases."""
        step = wait_until(self.read_status).step
        wait_until(lambda: self.read_status().step > step)
        return self

    def wait_for_all_workers(self):
        """Wait until the sample count of every worker increases."""
        previous_counts = wait_until(self.read_status).worker_records
        wait_until(
            lambda: all(
                current > previous
                for current, previous in zip(self.read_status().worker_records, previous_counts, strict=True)
            )
        )
        return self

    def get_descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def get_workers(self):
        workers = []
        for child in self.get_descendants():
            with contextlib.suppress(psutil.Error):
                workers += [child] * any("partrain_workers.worker" in argument for argument in child.cmdline())
        return workers

    def send_signal(self, signal_number, group=False):
        (os.killpg if group else os.kill)(self.pid, signal_number)

    def wait(self, timeout_seconds=60):
        """Return the exit status. Workers inherit stderr, so its end of file shows that they have exited too."""
        status = self.process.wait(timeout_seconds)
        self._reader.join(10)
        assert not self._reader.is_alive(), "A child process still holds stderr after the master has exited."
        assert "Traceback" not in self.stderr_text, self.stderr_text
        return status

    def stop(self):
        self.send_signal(signal.SIGTERM)
        assert self.wait() == 143, self.stderr_text

    def read_results(self):
        assert self.wait() == 0, self.stderr_text
        return json.loads(self.process.stdout.read())


def read_progress(run_directory):
    return partrain.load(run_directory / "checkpoint.h5").checkpoint.progress


def assert_matches_uninterrupted_run(run_directory, data, **options):
    """Assert that resuming gives the weights and metrics of a run that was never interrupted."""
    saved = read_progress(run_directory)
    epochs = saved.step // saved.steps_per_epoch + 1
    partrain.resume(run_directory, epochs=epochs, workers=1)
    uninterrupted = tiny.train_model(
        data, run=run_directory.with_name("uninterrupted"), schedule="constant", epochs=epochs, **options
    )
    assert tiny.read_outcome(run_directory) == tiny.read_outcome(uninterrupted.path)
