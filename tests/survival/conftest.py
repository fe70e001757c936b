import contextlib

import pytest

from tests.survival.processes import ENDLESS_OPTIONS, TrainerProcess, build_command
from tests.training import tiny


@pytest.fixture
def data(tmp_path):
    return tiny.save_dataset(tmp_path / "bands.npz")


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start_trainer(data, run_directory, tmp_path):
    """Starts the endless run in `run_directory`. Keywords override its options, and None omits one."""
    with contextlib.ExitStack() as trainers:

        def start_trainer(prefix=(), streams=None, **options):
            arguments = build_command(**ENDLESS_OPTIONS | {"data": data, "run": run_directory, "workers": 1} | options)
            return trainers.enter_context(
                TrainerProcess([*prefix, *arguments], run_directory, cwd=tmp_path, **streams or {})
            )

        yield start_trainer
