import pytest

from tests.training import tiny


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.save_dataset(tmp_path_factory.mktemp("cluster") / "bands.npz")


@pytest.fixture(scope="session")
def single_process_run(data):
    """The reference run, trained without MPI."""
    return tiny.train_model(data, run=data.with_name("alone"), epochs=2)


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"
