"""Starts timed processes, each in its own process group, and measures their time and memory."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def start_process(command, environment, **streams):
    """Start `command` in a new process group, with `environment` added to this process's and Popen's `streams`."""
    # Without cached bytecode PyTorch takes several times as long to import, which is not its normal case.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    return subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, process_group=0, text=True, **streams)


def send_signal(process, signal_number):
    """Send `signal_number` to the process group of `process`, unless it has exited."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal_number)


def _drain_descriptor(descriptor):
    with contextlib.suppress(OSError):
        while os.read(descriptor, 1 << 16):
            pass


@contextlib.contextmanager
def open_terminal():
    """Yield the file descriptor of an 80x24 pseudo-terminal whose output is continuously discarded."""
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (24, 80))
    reader = threading.Thread(target=_drain_descriptor, args=(master_fd,), daemon=True)
    reader.start()
    try:
        yield slave_fd
    finally:
        os.close(slave_fd)
        reader.join()
        os.close(master_fd)


def run_process(command, environment, *, in_terminal=False):
    """Run `command` with `environment` added, and return its stdout and wall time in seconds.

    `in_terminal` attaches stderr to a pseudo-terminal. Raises RuntimeError on a nonzero exit status.
    """
    with open_terminal() if in_terminal else contextlib.nullcontext(subprocess.PIPE) as stderr:
        start_time = time.perf_counter()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        with start_process(command, environment | {"TERM": "xterm-256color"}, **streams) as process:
            try:
                output, error_output = process.communicate()
            except BaseException:
                send_signal(process, signal.SIGKILL)
                raise
        seconds = time.perf_counter() - start_time
    if process.returncode:
        raise RuntimeError(f"Status {process.returncode} from {process.args}\n{error_output or ''}")
    return output, seconds


def measure_peak_memory(function):
    """Call `function`, and return the peak total PSS of this process's descendants in bytes, sampled every 50 ms."""
    pss_samples, stop_event = [0], threading.Event()

    def sample_memory():
        while not stop_event.wait(0.05):
            with contextlib.suppress(psutil.Error):
                pss_samples.append(
                    sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
                )

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        function()
    finally:
        stop_event.set()
        sampler.join()
    return max(pss_samples)


class FrameworkServer:
    """Serves `module` of `peers` in `rank_count` processes of the interpreter `python`, with `environment` added.

    The processes are suspended between requests, so that their idle threads cannot spin.
    """

    def __init__(self, python, module, environment, rank_count=1):
        command = [python, "-m", "tests.benchmarks.peers.serve", f"tests.benchmarks.peers.{module}"]
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115  Closed in close().
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.processes = [
            start_process(command, environment | {"RANK": str(rank)}, **streams) for rank in range(rank_count)
        ]

    def send_request(self, *request):
        """Resume every rank and send it `request` as a JSON array."""
        for process in self.processes:
            send_signal(process, signal.SIGCONT)
            print(json.dumps(request), file=process.stdin, flush=True)

    def receive_reply(self):
        """Wait for every rank's reply, suspend the ranks, and return the reply of rank 0."""
        replies = [process.stdout.readline() for process in self.processes]
        if not all(replies):
            self.log.seek(0)
            sys.exit(f"{self.processes[0].args[-1]} exited:\n{self.log.read()[-3000:]}")
        for process in self.processes:
            send_signal(process, signal.SIGSTOP)
        return json.loads(replies[0])

    def call(self, *request):
        """Send `request` and return the reply."""
        self.send_request(*request)
        return self.receive_reply()

    def close(self):
        """Kill the processes."""
        for process in self.processes:
            with process:
                send_signal(process, signal.SIGKILL)
        self.log.close()
