"""Runs partrain through its command line."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from partrain.training.options import format_flag


@dataclass(frozen=True)
class TrainingRunner:
    """Trains on `data_directory` (None: the bundled digits), and writes runs under `temporary_directory`."""

    data_directory: Path | None
    temporary_directory: Path

    def run_training(self, **options):
        """Train with `options` in a new process. Return its --json output, with its wall time as "process_seconds"."""
        options = {
            "data": self.data_directory or "digits",
            "run": tempfile.mkdtemp(dir=self.temporary_directory),
        } | options
        command = [
            sys.executable,
            "-m",
            "partrain",
            "--json",
            *(f"{format_flag(name)}={value}" for name, value in options.items()),
        ]
        start_time = time.perf_counter()
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"Status {process.returncode} from {command}\n{process.stderr}")
        return json.loads(process.stdout) | {"process_seconds": time.perf_counter() - start_time}
