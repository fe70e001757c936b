import numpy as np
import pytest

import partrain
from tests.training import tiny
from tests.views.runs import create_masked_images, save_dataset_with_unsafe_labels


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A finished run with a validation split, and markup in its class names. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("views")
    return tiny.train_model(save_dataset_with_unsafe_labels(directory / "bands.npz"), run=directory / "run", epochs=2)


@pytest.fixture(scope="session")
def segmentation_run(tmp_path_factory):
    """A finished run whose test samples are `create_masked_images(8, seed=1)`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("segmentation")
    for name, (x, y) in ("train", create_masked_images(16)), ("test", create_masked_images(8, seed=1)):
        np.savez(directory / f"{name}.npz", x=x, y=y)
    options = {"model": "conv(4,3,pad=1) relu conv(classes,1)", "resolution": 16, "augment": "flip", "lr": 0.05}
    return partrain.train(
        directory / "train.npz",
        test=directory / "test.npz",
        task="segment",
        ignore_index=255,
        epochs=4,
        batch_size=8,
        workers=1,
        run=directory / "run",
        **options,
    )
