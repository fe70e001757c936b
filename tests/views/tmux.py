"""A real terminal: a private tmux server with one window."""

import contextlib
import shlex
import subprocess
import sys
import tempfile
import time

PARTRAIN = f"{shlex.quote(sys.executable)} -m partrain"


class Window:
    def __init__(self, socket):
        self.socket = socket

    def run_tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    def wait_until(self, predicate, *flags, timeout_seconds=60):
        """Return the first screen, captured with capture-pane's `flags`, for which `predicate` is true."""
        deadline = time.monotonic() + timeout_seconds
        while not predicate(screen := self.run_tmux("capture-pane", "-p", *flags)):
            assert time.monotonic() < deadline, screen
            time.sleep(0.05)
        return screen


@contextlib.contextmanager
def open_window(command, directory, columns=80, rows=24):
    """Run the shell `command` in `directory`. Its output stays on the screen until the context exits."""
    with tempfile.TemporaryDirectory() as socket_directory:
        window = Window(f"{socket_directory}/tmux")
        shell_command = f"unset COLUMNS LINES NO_COLOR; {command}; exec cat"
        window.run_tmux("new-session", "-d", "-x", columns, "-y", rows, "-c", directory, "sh", "-c", shell_command)
        try:
            yield window
        finally:
            window.run_tmux("kill-server")
