"""Images in uint8 skip the readers, and must still give what those give."""

import numpy as np
import pytest

import partrain

IMAGES = np.random.default_rng(0).integers(256, size=(40, 1, 12, 12), dtype=np.uint8)
OPTIONS = {"model": "conv(4,3) relu dense(3)", "epochs": 1, "workers": 1}


@pytest.mark.parametrize(
    ("task", "targets"), [("classify", np.arange(40) % 3), ("regress", np.linspace(50, 90, 120).reshape(40, 3))]
)
def test_one_image_gives_its_row_of_a_batch(task, targets, tmp_path):
    partrain.train((IMAGES, targets), run=tmp_path / "run", task=task, **OPTIONS)
    model = partrain.load(tmp_path / "run")
    expected = model.outputs(IMAGES[:4].astype(np.float32))
    np.testing.assert_array_equal(model.outputs(IMAGES[:4]), expected, strict=True)
    actual = [model.outputs(IMAGES[[index]]) for index in range(3)]
    model.close()
    np.testing.assert_array_equal(np.concatenate([*actual, model.outputs(IMAGES[[3]])]), expected, strict=True)


def test_one_image_on_another_scale_is_refused(tmp_path):
    partrain.train((IMAGES // 128, np.arange(40) % 3), run=tmp_path / "run", **OPTIONS)
    with pytest.raises(partrain.InputError, match="Scale the values as in training"):
        partrain.load(tmp_path / "run").outputs(IMAGES[:1])
