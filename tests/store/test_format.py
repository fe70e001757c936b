"""The content of the files, as partrain and plain h5py read it."""

import dataclasses
import json
import math
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import xxhash

from partrain.store.history import EpochMetrics
from partrain.store.run_directory import RunDirectory, read_checkpoint
from tests.store.samples import assert_same, create_checkpoint, save_run


@pytest.mark.parametrize(
    "checkpoint",
    [
        create_checkpoint(),
        create_checkpoint(best=True),
        create_checkpoint(epochs=0),
        create_checkpoint("conv(2,3,stride=2)", classes=()),
        create_checkpoint("maxpool(all)", shape=(3, 4, 4)),
        dataclasses.replace(create_checkpoint(), moments={}),
        create_checkpoint(classes=("[red]\x1b[2J", "=1+1", "nul\0", "undecodable\udcff", "猫", "")),
    ],
    ids=["plain", "best", "initial", "regression", "no weights", "no moments", "unusual names"],
)
def test_checkpoint_round_trip(tmp_path, checkpoint):
    assert_same(read_checkpoint(save_run(tmp_path, checkpoint), prefer_best=False), checkpoint)


def test_h5py_finds_the_documented_layout(tmp_path):
    checkpoint = create_checkpoint(
        "conv(8,3) residual(conv(8,1,bias=position) batchnorm) dense(classes)", classes=("é", "猫")
    )
    with h5py.File(save_run(tmp_path, checkpoint) / "checkpoint.h5") as file:
        assert file.attrs["format_version"] == 2
        assert file.attrs["model"] == "conv(8,3) residual(conv(8,1,bias=position) batchnorm) dense(2)"
        assert {i: {name: data.shape for name, data in layer.items()} for i, layer in file["layers"].items()} == {
            "0": {"kernel": (8, 1, 3, 3), "bias": (8,)},
            "2": {"kernel": (8, 8, 1, 1), "bias": (8, 6, 6)},
            "3": dict.fromkeys(("scale", "bias", "mean", "variance"), (8,)),
            "4": {"kernel": (2, 288), "bias": (2,)},
        }
        for name, values in checkpoint.weights.items():
            np.testing.assert_array_equal(file["layers"][name], values)
        np.testing.assert_array_equal(file["optimizer/second/4/bias"], checkpoint.moments["second"]["4/bias"])
        assert (file["input/mean"][:].tolist(), file["input/std"][:].tolist()) == ([120], [70])
        assert file["classes"].asstr()[:].tolist() == ["é", "猫"]
        assert json.loads(file["index"][()])["progress"]["step"] == 4


def test_metrics_have_epoch_and_step_series(tmp_path):
    with h5py.File(save_run(tmp_path, create_checkpoint()) / "metrics.h5") as file:
        np.testing.assert_equal(
            {name: data[:].tolist() for name, data in file["epochs"].items()},
            {
                "train_loss": [1.75, 1.75],
                "train_accuracy": [0.5, 0.5],
                "test_loss": [1, 0.5],
                "test_accuracy": [0.75, 0.75],
                "validation_loss": [math.nan] * 2,
                "validation_accuracy": [math.nan] * 2,
                "seconds": [0.25, 0.25],
            },
        )
        assert file["steps/step"][:].tolist() == [1, 2, 3, 4]
        assert file["steps/train_loss"][:].tolist() == [2, 1.5, 2, 1.5]
        assert file["steps/rate"][:].tolist() == [0.1, 0.2, 0.1, 0.2]


def test_reading_a_directory_returns_best_weights_and_complete_history(tmp_path):
    checkpoint = create_checkpoint(epochs=3, best=True)
    best = read_checkpoint(save_run(tmp_path, checkpoint))
    np.testing.assert_equal(best.weights, checkpoint.best_weights)
    assert (len(best.history.epochs), best.moments) == (3, None)
    np.testing.assert_equal(read_checkpoint(tmp_path / "checkpoint.h5").weights, checkpoint.weights)


def test_class_names_can_exceed_the_hdf5_attribute_limit(tmp_path):
    classes = tuple(f"a rather long class name {index}" for index in range(5000))
    assert (
        read_checkpoint(save_run(tmp_path, create_checkpoint("dense(classes)", (1, 1, 1), classes))).classes == classes
    )


def test_infinite_loss_is_preserved(tmp_path):
    checkpoint = create_checkpoint()
    checkpoint.history.epochs[-1] = EpochMetrics(1.0, 0.5, 1.0, test_loss=math.inf)
    assert read_checkpoint(save_run(tmp_path, checkpoint)).history.epochs[-1].test_loss == math.inf


def test_weights_digest_covers_the_normalization():
    checkpoint = create_checkpoint()
    assert dataclasses.replace(checkpoint, std=checkpoint.std * 2).weights_sha256 != checkpoint.weights_sha256


def test_reading_never_loads_libhdf5(tmp_path):
    script = (
        "import sys; from partrain.store.run_directory import read_checkpoint;"
        "read_checkpoint(sys.argv[1]); print('h5py' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, save_run(tmp_path, create_checkpoint())], text=True)
        == "False\n"
    )


def test_header_has_the_documented_fields(tmp_path):
    content = (save_run(tmp_path, create_checkpoint()) / "checkpoint.h5").read_bytes()
    version_line, digest_line, remainder = content.split(b"\n", 2)
    assert version_line == b"partrain checkpoint, format 2"
    assert digest_line.decode() == f"xxh128 {xxhash.xxh3_128_hexdigest(remainder)}"
    assert remainder.startswith(b"size %d\nindex " % len(content))


def test_moments_exist_only_for_the_listed_tensors(tmp_path):
    checkpoint = create_checkpoint()
    moments = {name: {"0/bias": tensors["0/bias"]} for name, tensors in checkpoint.moments.items()}
    checkpoint = dataclasses.replace(checkpoint, moments=moments)
    assert_same(read_checkpoint(save_run(tmp_path, checkpoint)), checkpoint)


def test_best_tensors_with_the_latest_bits_are_stored_once(tmp_path):
    checkpoint = create_checkpoint(best=True)
    checkpoint.best_weights["0/kernel"] = checkpoint.weights["0/kernel"].copy()
    checkpoint.weights["0/bias"][:], checkpoint.best_weights["0/bias"][:] = 0.0, -0.0
    with h5py.File(save_run(tmp_path, checkpoint) / "checkpoint.h5") as file:
        assert file["best/0/kernel"].id.get_offset() == file["layers/0/kernel"].id.get_offset()
        for name, expected in checkpoint.best_weights.items():
            assert file["best"][name][:].tobytes() == expected.tobytes()
    assert_same(read_checkpoint(tmp_path, prefer_best=False), checkpoint)


def test_best_is_rewritten_only_when_it_changes_or_the_run_ends(tmp_path):
    first = create_checkpoint(epochs=1, best=True)
    second = dataclasses.replace(create_checkpoint(epochs=2, best=True), best_weights=first.best_weights)
    with RunDirectory(tmp_path).lock() as run_directory:
        run_directory.save(first)
        run_directory.save(second)
        assert len(read_checkpoint(tmp_path / "best.h5").history.epochs) == 1
        assert_same(read_checkpoint(tmp_path), second.best())
        run_directory.save(dataclasses.replace(second, progress=dataclasses.replace(second.progress, state="finished")))
        assert len(read_checkpoint(tmp_path / "best.h5").history.epochs) == 2


def test_saving_copies_no_tensor_and_reading_allocates_the_file_once(tmp_path):
    checkpoint = create_checkpoint("dense(1000) dense(1000) dense(1000) dense(classes)", (1, 32, 32))
    tracemalloc.start()
    try:
        save_run(tmp_path, checkpoint, checkpoint)
        assert tracemalloc.get_traced_memory()[1] < checkpoint.weights["0/kernel"].nbytes / 2
        read_checkpoint(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * (tmp_path / "checkpoint.h5").stat().st_size
    finally:
        tracemalloc.stop()


def test_h5py_and_partrain_agree_on_a_model_with_many_tensors(tmp_path):
    checkpoint = create_checkpoint("conv(3,1) batchnorm " * 45 + "dense(classes)", best=True)
    with h5py.File(save_run(tmp_path, checkpoint) / "checkpoint.h5") as file:
        for name, expected in checkpoint.best_weights.items():
            np.testing.assert_array_equal(file["best"][name], expected)
    assert_same(read_checkpoint(tmp_path, prefer_best=False), checkpoint)
