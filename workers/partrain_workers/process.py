"""Starts and stops worker processes. A started worker imports its modules, then waits for its configuration."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from partrain_workers import system


class WorkerProcess:
    """A running `partrain_workers.worker` and the socket to it. Raises OSError if the process cannot be started."""

    def __init__(self) -> None:
        system.open_standard_descriptors()
        # The entry "" is the working directory, whose files must not shadow the modules that the master has loaded.
        import_path = os.pathsep.join([*map(str, filter(None, sys.path)), str(Path(__file__).parents[1])])
        # Linux ties a child to the thread that started it, and only the main thread lasts as long as the process.
        dies_with_parent = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as sockets:
            # The master keeps both ends open, so that writing to a dead worker raises no SIGPIPE.
            self.connection, worker_end = map(sockets.enter_context, socket.socketpair())
            arguments = map(str, (os.getpid(), worker_end.fileno(), int(dies_with_parent)))
            with system.block_signals():
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "partrain_workers.worker", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[worker_end.fileno()],
                    env=os.environ | {"PYTHONPATH": import_path},
                )
            self._sockets = sockets.pop_all()
        self.pid = self._process.pid

    def send_config(self, worker_index: int, descriptors: Sequence[int]) -> None:
        """Send `worker_index` and the blocks' `descriptors`: the pickled WorkerConfig, the arena, external arrays."""
        socket.send_fds(self.connection, [worker_index.to_bytes(8)], descriptors)

    def poll_status(self) -> os.waitid_result | None:
        """Return the status if the process has exited or is stopped. Raises ChildProcessError if it was reaped."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)

    @staticmethod
    def kill_all(processes: Sequence[WorkerProcess]) -> None:
        """Kill and reap `processes`. Workers own no state, so they need no orderly shutdown."""
        for process in processes:
            process._process.kill()
        for process in processes:
            process._process.wait()
            process._sockets.close()


class PrestartedWorkers(list[WorkerProcess]):
    """`count` workers that start while the master loads data. Leaving the context kills those not taken."""

    def __init__(self, count: int = 0) -> None:
        try:
            for _ in range(count):
                self.append(WorkerProcess())
        except BaseException as error:
            # Loading data needs the descriptors or processes that ran out. WorkerPool retries, and reports a failure.
            self.keep(0)
            if not isinstance(error, OSError):
                raise

    def keep(self, count: int) -> None:
        """Kill all but the first `count` workers."""
        surplus, self[count:] = self[count:], []
        WorkerProcess.kill_all(surplus)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.keep(0)
