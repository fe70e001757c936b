from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import partrain
from partrain.models.weights import create_initial_weights
from partrain.store.run_directory import RunDirectory
from partrain.training.loop import TrainingLoop
from tests.training import tiny


def test_history_matches_metrics_file(uninterrupted_run):
    with h5py.File(uninterrupted_run.path / "metrics.h5") as file:
        assert {name: series[...].tolist() for name, series in file["epochs"].items()} == uninterrupted_run.history
    assert uninterrupted_run.history["train_loss"][-1] < uninterrupted_run.history["train_loss"][0]


def test_every_sample_is_used_once_per_epoch(uninterrupted_run):
    assert uninterrupted_run.results["steps"] == 3 * tiny.STEPS_PER_EPOCH
    assert sum(uninterrupted_run.results["worker_records"]) == 3 * uninterrupted_run.results["train_records"] == 3 * 408


def test_result_is_independent_of_steps_per_engine_call(tiny_data, uninterrupted_run, tmp_path):
    tiny.train_model(tiny_data, run=tmp_path, checkpoint_every=0)
    assert tiny.read_outcome(tmp_path) == tiny.read_outcome(uninterrupted_run.path)


def test_zero_epochs_write_the_initial_weights(tiny_data, tmp_path):
    run = tiny.train_model(tiny_data, run=tmp_path, epochs=0, seed=5)
    saved = partrain.load(tmp_path).checkpoint
    np.testing.assert_equal(saved.weights, create_initial_weights(saved.graph, 5))
    assert (run.results["steps"], run.results["train_loss"]) == (0, None)


def test_early_stopping_returns_the_best_epoch(tmp_path):
    (x, y), test = tiny.create_samples(), tiny.create_samples(90, seed=2)
    noise = tiny.create_samples(90, seed=1)[0], np.random.default_rng(0).integers(0, 3, 90)
    run = tiny.train_model(
        (x, y), run=tmp_path, validation=noise, test=test, epochs=200, patience=3, schedule="constant"
    )
    history, best = run.history, run.results["best_epoch"]
    selection_keys = list(zip(history["validation_accuracy"], np.negative(history["validation_loss"]), strict=True))
    assert best == selection_keys.index(max(selection_keys)) + 1
    assert (run.results["epochs"], run.results["state"]) == (best + 3, "stopped early")
    with partrain.load(tmp_path, workers=1) as model:
        assert model.checkpoint.weights_sha256 == run.results["weights_sha256"]
        assert np.mean(model.predict(test[0]) == test[1]) == run.results["test_accuracy"]
        assert np.mean(model.predict(noise[0]) == noise[1]) == run.results["validation_accuracy"]


def test_test_split_does_not_affect_training(tmp_path):
    x, y = tiny.create_samples(90, seed=1)
    correct, wrong = (
        tiny.train_model(
            tiny.create_samples(),
            run=tmp_path / str(label_offset),
            test=(x, (y + label_offset) % 3),
            epochs=6,
            patience=2,
            lr=0.02,
        ).results
        for label_offset in (0, 1)
    )
    assert correct["test_accuracy"] > wrong["test_accuracy"]
    assert all(correct[name] == wrong[name] for name in ("weights_sha256", "best_epoch", "epochs"))


def test_regression_fits_the_target_image_of_a_single_sample(tmp_path):
    x = np.tile(np.arange(1, 8, dtype=float), (1, 7, 1))
    y = np.arange(1, 10, dtype=float).reshape(1, 3, 3).transpose(0, 2, 1)
    options = {"loss": "mse", "test": 0, "lr": 0.2, "epochs": 500, "workers": 1}
    run = partrain.train((x, y), model="conv(1,3,stride=2,bias=position)", run=tmp_path, **options)
    np.testing.assert_allclose(run.model.outputs(x).reshape(y.shape), y, atol=0.02)
    assert list(run.history) == ["train_loss", "seconds"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "dense(7)"}, r"3 classes.*End it with dense\(classes\)"),
        ({"model": "conv(4,13) dense(classes)"}, "13x13"),
        ({"patience": 2, "validation": 0}, "--patience requires a validation split"),
        ({"test": "missing.npz"}, "missing.npz does not exist"),
        ({"auto_resume": True}, "--auto-resume requires --run"),
        ({"resume": "nowhere"}, "no run to resume in nowhere"),
    ],
)
def test_invalid_options_are_rejected_before_a_directory_is_created(tiny_data, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(partrain.InputError, match=message):
        tiny.train_model(tiny_data, **options)
    assert not list(tmp_path.iterdir())


def test_default_checkpoint_interval_grows_with_the_save_duration(tiny_data, tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    saved_steps, save = [], RunDirectory.save

    def save_slowly(run_directory, checkpoint):
        save(run_directory, checkpoint)
        saved_steps.append(checkpoint.progress.step)
        clock.seconds += 2

    def train_one_step(loop, seconds, train_steps=TrainingLoop.train_steps):
        train_steps(loop, 0)
        clock.seconds += 10

    fake_time = SimpleNamespace(monotonic=lambda: clock.seconds, time=lambda: clock.seconds)
    monkeypatch.setattr("partrain.training.checkpoint_writer.time", fake_time)
    monkeypatch.setattr(RunDirectory, "save", save_slowly)
    monkeypatch.setattr(TrainingLoop, "train_steps", train_one_step)
    tiny.train_model(tiny_data, run=tmp_path)
    assert saved_steps[:3] == [0, 7, 14]
