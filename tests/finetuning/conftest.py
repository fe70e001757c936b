import pytest

import partrain
from tests.finetuning.samples import write_model, write_photos


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def tuned_run(model_directory, photos, tmp_path_factory):
    """A run with a probe, held-out training samples, cached frozen layers and a trained last stage."""
    options = {"model": model_directory, "epochs": 2, "workers": 1, "precision": "float32"}
    return partrain.train(photos, **options, run=tmp_path_factory.mktemp("tuned"))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
