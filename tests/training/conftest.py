import pytest

from tests.training import tiny


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return tiny.save_dataset(tmp_path_factory.mktemp("data") / "bands.npz")


@pytest.fixture(scope="session")
def uninterrupted_run(tiny_data, tmp_path_factory):
    return tiny.train_model(tiny_data, run=tmp_path_factory.mktemp("uninterrupted"))
