"""No command overwrites its inputs or another run's files."""

import shutil
from unittest import mock

import pytest

import partrain
from partrain.cli.main import main
from partrain.training.loop import TrainingLoop
from tests.training import tiny


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", ["symbols.h5", "previous.h5"])
def test_checkpoint_among_another_runs_files_continues_in_a_new_directory(
    tiny_data, uninterrupted_run, tmp_path, monkeypatch, name
):
    monkeypatch.chdir(tmp_path)
    models = tiny.train_model(tiny_data, run=tmp_path / "models", seed=1, epochs=1).path
    (models / name).unlink(missing_ok=True)
    shutil.copy(uninterrupted_run.path / "checkpoint.h5", models / name)
    expected = read_files(models)
    run = partrain.resume(models / name, epochs=4, workers=1)
    assert read_files(models) == expected
    assert partrain.load(run.path).checkpoint.progress.step == 4 * tiny.STEPS_PER_EPOCH
    with pytest.raises(partrain.InputError, match="already holds a run"):
        partrain.train(resume=models / name, epochs=4, run=models)


def test_new_run_does_not_overwrite_unrelated_metrics(tiny_data, tmp_path):
    (tmp_path / "metrics.h5").write_text("unrelated")
    with pytest.raises(partrain.InputError, match="would overwrite"):
        tiny.train_model(tiny_data, run=tmp_path)
    assert read_files(tmp_path) == {"metrics.h5": b"unrelated"}


@pytest.mark.parametrize("expected_name", ["b", "a-continued-1"])
def test_run_path_and_messages_follow_a_moved_or_deleted_directory(
    tiny_data, uninterrupted_run, tmp_path, capsys, expected_name
):
    train_steps = TrainingLoop.train_steps

    def train_and_move(loop, seconds):
        train_steps(loop, 0)
        if loop.state.step == 2:
            (tmp_path / "a").rename(tmp_path / "b") if expected_name == "b" else shutil.rmtree(tmp_path / "a")

    with mock.patch.object(TrainingLoop, "train_steps", train_and_move):
        run = tiny.train_model(tiny_data, run=tmp_path / "a", checkpoint_every=0)
    assert run.path == tmp_path / expected_name
    assert f"Saving continues in {run.path}" in capsys.readouterr().err
    assert tiny.read_outcome(run.path) == tiny.read_outcome(uninterrupted_run.path)


@pytest.mark.parametrize("command", ["predict --data other.npz", "export", "report"])
def test_output_cannot_be_the_runs_data(tiny_data, uninterrupted_run, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    tiny.save_dataset("other.npz", seed=1)
    expected = tiny_data.read_bytes()
    (tmp_path / "link.html").symlink_to(tiny_data)
    assert main([*command.split(), str(uninterrupted_run.path), "--output", "link.html"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert tiny_data.read_bytes() == expected


def test_non_finite_test_loss_keeps_the_trained_weights(tmp_path):
    x, y = tiny.create_samples()
    x_test = tiny.create_samples(seed=1)[0] / 255
    x_test[7, 3, 3] = -3.4e38
    options = {"data": (x / 255, y), "test": (x_test, y), "validation": 0, "run": tmp_path / "run"}
    with pytest.raises(partrain.InputError, match="sample 7"):
        tiny.train_model(**options)
    run = tiny.train_model(**options, allow_out_of_range=True, lr=0.03)
    assert (run.results["state"], run.results["test_loss"]) == ("finished", None)
    assert partrain.load(run.path).evaluate(tiny.create_samples(seed=2)[0] / 255, y).accuracy > 0.9


@pytest.mark.parametrize("name", ["0411.jpg", "train-labels-idx1-ubyte.gz"])
def test_output_cannot_be_an_image_or_an_idx_file(uninterrupted_run, tmp_path, name):
    (tmp_path / name).write_text("data")
    assert main(["export", str(uninterrupted_run.path), "--output", str(tmp_path / name)]) == 2
    assert (tmp_path / name).read_text() == "data"
