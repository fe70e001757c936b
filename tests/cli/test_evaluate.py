import json
import shutil

import h5py
import numpy as np
import pytest

from partrain.cli.main import main
from tests.store.samples import create_checkpoint, save_run

RNG = np.random.default_rng(0)
Y = np.arange(300) % 3
X = (RNG.integers(0, 200, (300, 8, 8)) + 10 * Y[:, None, None]).astype(np.uint8)
TRAIN = "--model dense(classes) --batch-size 16 --epochs 3 --workers 1"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("all.npz", x=X, y=Y)
    assert main(f"--data all.npz --run run --test 0.2 --validation 0.1 {TRAIN}".split()) == 0
    capsys.readouterr()
    return tmp_path


@pytest.fixture
def evaluate(capsys):
    def run_evaluate(arguments):
        assert main(["evaluate", *arguments.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run_evaluate


def get_error_message(capsys, arguments):
    assert main(["evaluate", *arguments.split()]) == 2
    return capsys.readouterr().err


def test_held_out_scores_match_the_best_epoch(evaluate):
    with h5py.File("run/metrics.h5") as file:
        epochs = {name: values[:] for name, values in file["epochs"].items()}
    best = np.lexsort((epochs["validation_loss"], -epochs["validation_accuracy"]))[0]
    scores = evaluate("run")
    assert (scores["part"], scores["records"], np.sum(scores["confusion_matrix"])) == ("test", 60, 60)
    assert (scores["loss"], scores["accuracy"]) == (epochs["test_loss"][best], epochs["test_accuracy"][best])
    assert evaluate("run/checkpoint.h5 --part validation")["loss"] == epochs["validation_loss"][-1]


def test_run_dataset_is_recognized_under_another_path_or_format(evaluate, working_directory, monkeypatch):
    expected = evaluate("run")
    shutil.copy("all.npz", "copy.npz")
    with h5py.File("converted.h5", "w") as file:
        file.update(x=X, y=Y)
    for arguments in ("all.npz", "copy.npz", "converted.h5", "copy.npz --part test"):
        assert evaluate(f"run --data {arguments}") == expected
    monkeypatch.chdir(working_directory / "run")
    assert evaluate(".")["loss"] == expected["loss"]


def test_split_confusion_matrices_sum_to_that_of_all_samples(evaluate):
    matrices = [evaluate(f"run --part {split}")["confusion_matrix"] for split in ("train", "validation", "test")]
    assert np.sum(matrices, axis=0).tolist() == evaluate("run --part all")["confusion_matrix"]
    assert np.sum(matrices, axis=0).tolist() == evaluate("run --data all.npz --part all")["confusion_matrix"]


def test_other_data_is_scored_completely(evaluate):
    np.savez("other.npz", x=X[:, ::-1], y=Y)
    assert evaluate("run --data other.npz")["records"] == 300


def test_changed_or_missing_data_is_rejected(capsys, working_directory):
    np.savez("all.npz", x=X[::-1], y=Y)
    assert "differ from the run's dataset" in get_error_message(capsys, "run")
    assert "differ from the run's dataset" in get_error_message(capsys, "run --data all.npz")
    (working_directory / "all.npz").unlink()
    assert "--data" in get_error_message(capsys, "run")


def test_training_samples_are_scored_only_on_request(capsys):
    assert main(f"--data all.npz --run no_holdout --test 0 {TRAIN}".split()) == 0
    shutil.copy("all.npz", "copy.npz")
    assert "--part train" in get_error_message(capsys, "no_holdout")
    assert "--part train" in get_error_message(capsys, "no_holdout --data copy.npz")
    assert main(["evaluate", "no_holdout", "--part", "train"]) == 0
    assert "was trained on these" in capsys.readouterr().err


def test_run_trained_on_arrays_requires_data(capsys):
    assert "--data" in get_error_message(capsys, str(save_run("arrays", create_checkpoint())))


def test_training_samples_are_detected_after_data_and_test_files_move(capsys, evaluate):
    np.savez("held.npz", x=X[:50, ::-1], y=Y[:50])
    assert main(f"--data all.npz --test held.npz --run two {TRAIN}".split()) == 0
    shutil.move("all.npz", "moved.npz")
    shutil.move("held.npz", "moved-held.npz")
    assert "was trained on" in get_error_message(capsys, "two --data moved.npz")
    assert evaluate("two --data moved-held.npz")["records"] == 50
    assert evaluate("two --data moved.npz --part all")["records"] == 300


def test_training_samples_are_left_out_when_reordered_or_mixed_with_others(evaluate):
    np.savez("more.npz", x=np.r_[X[::-1], X[:, ::-1]], y=np.r_[Y[::-1], Y])
    scores = evaluate("run --data more.npz")
    assert (scores["records"], scores["copy_count"]) == (384, 216)
