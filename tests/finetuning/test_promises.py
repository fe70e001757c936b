"""The same bits, exact resume and the views, for runs that start from a pretrained model."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import partrain
from partrain.cli.main import main
from partrain.store.run_directory import RunDirectory, read_checkpoint
from partrain.training import activations
from partrain.training.observer import Observer
from partrain.training.options import validate_options
from partrain.training.pipeline import run_training
from partrain.training.signals import SignalHandler, SignalInterrupt
from partrain.views.frame import render_frame
from partrain_workers.ranks import Ranks
from tests.cluster import jobs
from tests.finetuning.samples import RECIPE, write_model
from tests.survival.processes import build_command, wait_until


def get_state(path):
    """Return what must be equal in two runs: the last and the best weights, their temperatures and the metrics."""
    checkpoint = read_checkpoint(path, prefer_best=False)
    losses = [(epoch.train_loss, epoch.test_loss) for epoch in checkpoint.history.epochs]
    return [(other.weights_sha256, other.temperature) for other in (checkpoint, checkpoint.best())], losses


def test_weights_are_independent_of_worker_count(tuned_run, model_directory, photos):
    assert get_state(partrain.train(photos, model=model_directory, epochs=2, workers=3).path) == get_state(
        tuned_run.path
    )


def test_weights_are_the_same_beyond_the_cache_limit(tuned_run, model_directory, photos, monkeypatch, capsys):
    monkeypatch.setattr(activations, "MAX_CACHE_BYTES", 1000)
    assert get_state(partrain.train(photos, model=model_directory, epochs=2).path) == get_state(tuned_run.path)
    assert "cache:" not in capsys.readouterr().err


@jobs.needs_mpi[0]
@jobs.needs_mpi[1]
def test_weights_are_independent_of_rank_count(tuned_run, model_directory, photos):
    command = build_command(data=photos, model=model_directory, epochs=2, workers=1, mpi=True, run="run")
    with jobs.Job([command] * 3, "run") as job:
        assert job.wait(120) == 0
    assert get_state("run") == get_state(tuned_run.path)


@pytest.mark.parametrize("options", [{}, {"augment": "crop(0.7) flip color(0.2)"}], ids=["cached", "augmented"])
def test_resume_after_sigkill_needs_no_source_and_matches_uninterrupted_run(photos, tmp_path, options):
    options = options | {"data": photos, "model": write_model(tmp_path / "model"), "epochs": 40, "workers": 1}
    expected = partrain.train(**options)
    with subprocess.Popen(build_command(**options, run="run", checkpoint_every=0, quiet=True)) as process:
        wait_until(lambda: Path("run/previous.h5").exists())
        process.kill()
    assert 0 < read_checkpoint("run", prefer_best=False).progress.step < expected.results["steps"]
    shutil.rmtree("model")
    assert get_state(partrain.resume("run", workers=2).path) == get_state(expected.path)


def test_a_signal_stops_the_frozen_layers_and_the_directory_can_be_reused(tuned_run, model_directory, photos):
    class Interrupter(Observer):
        def on_progress(self, description, completed, total):
            if description == "Computing the frozen layers" and completed:
                signal.raise_signal(signal.SIGTERM)

    options = {"data": photos, "model": model_directory, "epochs": 2, "run": "run", "auto_resume": True}
    with pytest.raises(SignalInterrupt, match="Nothing had been trained"), SignalHandler() as signals:
        run_training(validate_options(options), Ranks(), signals, Interrupter(), None)
    assert get_state(partrain.train(**options).path) == get_state(tuned_run.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"freeze": "none"}, "--freeze was"), ({"resize": "pad"}, "--resize was squash"), ({"model": "lenet"}, "--model")],
)
def test_a_resume_cannot_change_the_model_or_its_input(tuned_run, options, message):
    with pytest.raises(partrain.InputError, match=message):
        partrain.resume(tuned_run.path, **options)


@pytest.mark.parametrize("options", [{}, {"epochs": 2}, RECIPE], ids=["probe", "default", "recipe"])
def test_the_stored_settings_reproduce_the_run(model_directory, photos, options, capsys):
    expected = partrain.train(photos, model=model_directory, quiet=True, **options)
    assert main(["inspect", str(expected.path), "--settings"]) == 0
    settings, errors = capsys.readouterr()
    assert 'precision = "float32"' in settings or 'precision = "bfloat16"' in settings
    assert not errors
    Path("same.toml").write_text(settings)
    assert get_state(partrain.train(config="same.toml").path) == get_state(expected.path)


def test_the_views_show_an_imported_model(tuned_run, model_directory, capsys):
    path = str(tuned_run.path)
    lines = render_frame(RunDirectory(path).read_status(), 120, 30)
    frame = "\n".join("".join(segment.text for segment in line) for line in lines)
    assert "stage 1" in frame and "frozen" in frame
    for command in ["monitor", path], ["inspect", path], ["evaluate", path, "--precision", "float32"]:
        assert main(command) == 0
    output = capsys.readouterr().out
    assert "trainable" in output and "frozen" in output
    assert main(["inspect", path, "--json"]) == 0
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert (layers[0]["frozen"], layers[-1]["frozen"]) == (True, False)
    assert main(["report", path, "--output", "report.html"]) == 0
    assert str(model_directory) in Path("report.html").read_text()


def test_augmentation_applies_to_the_images_even_with_frozen_layers(model_directory, photos, monkeypatch):
    options = RECIPE | {"model": model_directory, "augment": "crop(0.7) flip", "epochs": 1}
    actual = get_state(partrain.train(photos, **options).path)
    monkeypatch.setattr(activations, "MAX_CACHE_BYTES", 0)
    assert actual == get_state(partrain.train(photos, **options).path)
