"""`--precision` is resolved once, stored with the run, and can be overridden for prediction."""

from unittest import mock

import numpy as np
import pytest

import partrain
from partrain.errors import InputError
from partrain_workers.target import Target
from tests.finetuning.samples import create_images

OPTIONS = {"epochs": 1, "workers": 1, "schedule": "constant"}
LAYERS = "conv(32,4,stride=4) relu conv(32,1) relu avgpool(all) dense(classes)"


def mock_processor(*, is_bfloat16_faster):
    return mock.patch.object(Target, "is_bfloat16_faster", is_bfloat16_faster)


def get_precision(source, **options):
    return partrain.load(source, **options).graph.layout.precision


@pytest.mark.parametrize(("is_faster", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_is_bfloat16_only_for_a_pretrained_model_where_it_is_faster(is_faster, expected, model_directory, photos):
    with mock_processor(is_bfloat16_faster=is_faster):
        partrain.train(photos, model=model_directory, run="tuned", **OPTIONS)
        partrain.train(create_images(30), model=LAYERS, run="scratch", **OPTIONS)
        assert get_precision(model_directory) == expected
        assert get_precision("scratch", precision="auto") == "float32"
    with mock_processor(is_bfloat16_faster=not is_faster):
        assert get_precision("tuned") == expected
        partrain.resume("tuned", epochs=2, precision="auto")
        assert get_precision("tuned") == expected


def test_bfloat16_run_resumes_exactly_and_predicts_in_either_precision():
    data, options = create_images(30), OPTIONS | {"model": LAYERS, "precision": "bfloat16", "calibrate": False}
    expected = partrain.train(data, run="whole", **options | {"epochs": 2}).results["weights_sha256"]
    partrain.train(data, run="resumed", **options)
    with pytest.raises(InputError, match="--precision was bfloat16 and is now float32"):
        partrain.resume("resumed", data=data, epochs=2, precision="float32")
    assert partrain.resume("resumed", data=data, epochs=2).results["weights_sha256"] == expected
    rounded, exact = (partrain.load("whole", precision=name).outputs(data[0]) for name in (None, "float32"))
    assert 0 < np.abs(rounded - exact).max() < 0.01
