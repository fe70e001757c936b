"""Runs that partrain 0.1.0 stored open completely, predict the same values and resume. Never rewrite the fixtures.

format-1.h5 was saved during the second epoch of a run on the bundled digits; format_1/generate.py wrote the others.
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import partrain
from partrain.data.dataset import load_dataset
from partrain.errors import InputError
from partrain.store.run_directory import RunDirectory, is_in_own_run_directory, read_checkpoint
from partrain.store.serialization import encode_json
from tests.store.format_1.datasets import DATA_WRITERS, read_inputs
from tests.store.samples import assert_same, compute_reference, save_run

DIGITS_CHECKPOINT = Path(__file__).with_name("format-1.h5")
FIXTURES = Path(__file__).with_name("format_1")
FILES = [*(f"{name}/checkpoint.h5" for name in DATA_WRITERS), "classification/best.h5"]


def assert_contains(actual, expected):
    """Compare JSON values, allowing `actual` to have keys that were added after format 1."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", FILES)
def test_every_stored_value_survives_conversion_to_the_current_format(tmp_path, name):
    checkpoint = read_checkpoint(FIXTURES / name)
    assert_same(read_checkpoint(save_run(tmp_path, checkpoint), prefer_best=False), checkpoint)
    with h5py.File(FIXTURES / name) as stored, h5py.File(tmp_path / "checkpoint.h5") as converted:
        assert stored.attrs["format_version"] == 1
        expected = json.loads(stored["index"][()])
        for path in expected.pop("offsets"):
            np.testing.assert_array_equal(converted[path], stored[path])
        labels = {"errors": "input gradient", "deltas": "weight gradient"}
        for timing in expected["progress"]["timings"]:
            timing["name"] = labels.get(timing["name"], timing["name"])
        assert_contains(json.loads(converted["index"][()]), expected)


def test_profile_labels_are_converted():
    labels = {timing.name for timing in read_checkpoint(FIXTURES / "classification").progress.timings}
    assert labels & {"errors", "deltas", "input gradient", "weight gradient"} == {"input gradient", "weight gradient"}


@pytest.mark.parametrize("name", DATA_WRITERS)
def test_status_is_read_completely(name):
    expected = json.loads((FIXTURES / name / "status.json").read_text())
    assert_contains(json.loads(encode_json(RunDirectory(FIXTURES / name).read_status())), expected)


@pytest.mark.parametrize("name", DATA_WRITERS)
def test_predictions_equal_those_of_the_release(tmp_path, name):
    inputs, expected = read_inputs(DATA_WRITERS[name](tmp_path)), np.load(FIXTURES / name / "expected.npz")
    with partrain.load(FIXTURES / name, workers=1) as model:
        np.testing.assert_array_equal(model.outputs(inputs), expected["outputs"])
        assert model.predict(inputs).tolist() == expected["predictions"].tolist()


@pytest.mark.parametrize("name", DATA_WRITERS)
def test_resume_reaches_the_weights_of_the_release(tmp_path, name):
    run_path, expected = shutil.copytree(FIXTURES / name, tmp_path / "run"), np.load(FIXTURES / name / "expected.npz")
    run = partrain.resume(run_path, data=DATA_WRITERS[name](tmp_path), workers=1)
    for tensor_name, values in run.checkpoint.weights.items():
        np.testing.assert_array_equal(values, expected[f"resumed/{tensor_name}"], err_msg=tensor_name)
    assert run.results["weights_sha256"] == expected["weights_sha256"]
    shutil.copy(FIXTURES / name / "checkpoint.h5", run_path / "previous.h5")
    assert is_in_own_run_directory(run_path / "previous.h5")


def test_sha256_digest_is_verified(tmp_path):
    content = bytearray(DIGITS_CHECKPOINT.read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "damaged.h5").write_bytes(content)
    with pytest.raises(InputError, match="do not match its digest"):
        read_checkpoint(tmp_path / "damaged.h5")


def test_digits_checkpoint_opens_and_predicts():
    test = load_dataset("digits").test
    x, y = test.images[test.index], test.targets[test.index]
    with partrain.load(DIGITS_CHECKPOINT) as model, h5py.File(DIGITS_CHECKPOINT) as file:
        assert file.attrs["format_version"] == 1
        np.testing.assert_array_equal(model.checkpoint.weights["4/kernel"], file["layers/4/kernel"])
        np.testing.assert_allclose(
            model.outputs(x), compute_reference(model.checkpoint, x).outputs[..., 0, 0], atol=1e-5
        )
        assert np.mean(model.predict(x) == y) > 0.6


def test_digits_checkpoint_resumes(tmp_path):
    shutil.copy(DIGITS_CHECKPOINT, tmp_path / "checkpoint.h5")
    before = partrain.load(DIGITS_CHECKPOINT).checkpoint
    after = partrain.resume(tmp_path, workers=1).checkpoint
    assert (before.progress.step, after.progress.step, after.progress.state) == (40, 58, "finished")
    assert after.history.epochs[0] == before.history.epochs[0]
    assert after.history.epochs[1].test_accuracy > before.history.epochs[0].test_accuracy
