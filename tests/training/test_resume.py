import dataclasses
import shutil

import pytest

import partrain
from partrain.store.run_directory import RunDirectory, read_checkpoint
from partrain.training.options import format_config
from tests.training import tiny


@pytest.fixture
def interrupted_run(tiny_data, tmp_path):
    """Return a run that was interrupted in the middle of its second epoch."""
    tiny.interrupt_at_step(lambda: tiny.train_model(tiny_data, run=tmp_path / "run"), step=10)
    return tmp_path / "run"


def test_run_interrupted_after_every_step_matches_uninterrupted_run(tiny_data, uninterrupted_run, tmp_path):
    for step in range(1, 3 * tiny.STEPS_PER_EPOCH + 1):
        tiny.interrupt_at_step(lambda: tiny.train_model(tiny_data, run=tmp_path, auto_resume=True), step)
        assert partrain.load(tmp_path / "checkpoint.h5").checkpoint.progress.step == step
    assert partrain.resume(tmp_path, workers=1).results["worker_records"] == [0]
    assert tiny.read_outcome(tmp_path) == tiny.read_outcome(uninterrupted_run.path)


def test_more_epochs_at_a_constant_rate_match_a_longer_run(tiny_data, tmp_path):
    tiny.train_model(tiny_data, run=tmp_path / "long", schedule="constant", epochs=4)
    tiny.train_model(tiny_data, run=tmp_path / "extended", schedule="constant", epochs=0)
    for total in (2, 4):
        partrain.resume(tmp_path / "extended", epochs=total, workers=1)
    assert tiny.read_outcome(tmp_path / "extended") == tiny.read_outcome(tmp_path / "long")


def test_resume_preserves_early_stopping_state(tiny_data, tmp_path):
    options = {"epochs": 500, "patience": 3, "schedule": "constant"}
    reference = tiny.train_model(tiny_data, run=tmp_path / "reference", **options)
    tiny.interrupt_at_step(
        lambda: tiny.train_model(tiny_data, run=tmp_path / "resumed", **options), reference.results["steps"] - 10
    )
    for epochs in (None, 600):
        assert partrain.resume(tmp_path / "resumed", epochs=epochs, workers=1).results["state"] == "stopped early"
        assert tiny.read_outcome(tmp_path / "resumed") == tiny.read_outcome(tmp_path / "reference")


def test_previous_checkpoint_resumes_to_the_same_result(interrupted_run, uninterrupted_run):
    (interrupted_run / "checkpoint.h5").write_bytes(b"damaged")
    with pytest.raises(partrain.InputError, match=r"previous\.h5"):
        partrain.resume(interrupted_run)
    partrain.resume(interrupted_run / "previous.h5", workers=1)
    assert tiny.read_outcome(interrupted_run) == tiny.read_outcome(uninterrupted_run.path)


def test_run_resumes_after_directory_and_data_move(uninterrupted_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.interrupt_at_step(lambda: tiny.train_model(tiny.save_dataset("old.npz"), run="run"), step=3)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    shutil.move("../run", "moved")
    tiny.interrupt_at_step(lambda: partrain.resume("moved", workers=1), step=6)
    shutil.move("../old.npz", "new.npz")
    with pytest.raises(partrain.InputError, match=r"old\.npz, which no longer exists.*--data"):
        partrain.resume("moved")
    tiny.interrupt_at_step(lambda: partrain.resume("moved", data="new.npz", workers=1), step=9)
    assert tiny.read_outcome(partrain.resume("moved", workers=1).path) == tiny.read_outcome(uninterrupted_run.path)


def test_resuming_a_run_on_arrays_requires_the_arrays(uninterrupted_run, tmp_path):
    interrupt = tiny.interrupt_at_step(lambda: tiny.train_model(tiny.create_samples(), run=tmp_path), step=3)
    assert f"partrain.resume({str(tmp_path)!r}, data=(x, y))" in str(interrupt)
    with pytest.raises(partrain.InputError, match="as arrays"):
        partrain.resume(tmp_path)
    partrain.resume(tmp_path, data=tiny.create_samples(), workers=1)
    assert tiny.read_outcome(tmp_path) == tiny.read_outcome(uninterrupted_run.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1, "seed": 4}, "--lr was 0.003 and is now 0.1; --seed was 0 and is now 4"),
        ({"batch_size": 32}, "--batch-size was 64"),
        ({"model": "lenet"}, "--model"),
        ({"augment": "none"}, "--augment"),
        ({"patience": 9}, "--patience"),
        ({"normalize": "unit"}, "--normalize"),
        ({"split_seed": 1}, "--split-seed"),
        ({"test": 0.3}, "--test"),
        ({"data": tiny.create_samples(seed=1)}, "data has changed"),
        ({"epochs": 1}, "Pass at least 2"),
        ({"run": "other"}, "--run other differs from --resume"),
    ],
)
def test_resume_rejects_options_that_change_the_result(interrupted_run, options, message):
    before = (interrupted_run / "checkpoint.h5").read_bytes()
    with pytest.raises(partrain.InputError, match=message):
        partrain.train(resume=interrupted_run, **options)
    assert (interrupted_run / "checkpoint.h5").read_bytes() == before


def test_resume_rejects_a_modified_data_file(tmp_path):
    tiny.train_model(tiny.save_dataset(tmp_path / "data.npz"), run=tmp_path / "run", epochs=0)
    tiny.save_dataset(tmp_path / "data.npz", seed=1)
    with pytest.raises(partrain.InputError, match=r"data\.npz does not contain the samples"):
        partrain.resume(tmp_path / "run", epochs=1)


def test_resume_accepts_equivalent_option_values(interrupted_run, uninterrupted_run):
    model = tiny.MODEL.replace("classes", " 3").replace("(6,3", "(6,(3,3)")
    partrain.resume(interrupted_run, model=model, augment="SHIFT((1,1))  cutout(3)", test=0.2, lr="3e-3", workers=1)
    assert tiny.read_outcome(interrupted_run) == tiny.read_outcome(uninterrupted_run.path)


def test_auto_resume_rejects_an_omitted_option(interrupted_run, tiny_data):
    with pytest.raises(partrain.InputError, match="--batch-size was 64 and is now 128"):
        tiny.train_model(tiny_data, run=interrupted_run, auto_resume=True, batch_size=None)


def test_existing_run_is_not_overwritten(interrupted_run, tiny_data):
    with pytest.raises(partrain.InputError, match=r"already holds a run.*--resume"):
        tiny.train_model(tiny_data, run=interrupted_run)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 50}, "Cannot resume .*run: .* steps_per_epoch=7, but 408 samples with batch_size=50 require 9"),
        ({"optimizer": "sgd"}, r"moments \['first', 'second'\], but optimizer=sgd requires \['velocity'\]"),
        ({"model": "lenet"}, "--model has other layers"),
        ({"epochs": "x"}, "--epochs must be an integer"),
    ],
)
def test_inconsistent_checkpoint_error_names_the_mismatch(interrupted_run, settings, message):
    saved = read_checkpoint(interrupted_run, prefer_best=False)
    RunDirectory(interrupted_run).save(dataclasses.replace(saved, settings=saved.settings | settings))
    with pytest.raises(partrain.InputError, match=message):
        partrain.resume(interrupted_run)


def test_best_checkpoint_cannot_be_resumed(interrupted_run):
    with pytest.raises(partrain.InputError, match="Resume its run directory"):
        partrain.resume(interrupted_run / "best.h5")


def test_stored_settings_reproduce_the_run(uninterrupted_run, tmp_path):
    (tmp_path / "run.toml").write_text(format_config(uninterrupted_run.checkpoint.settings))
    reproduced = partrain.train(config=tmp_path / "run.toml", run=tmp_path / "run", workers=1)
    assert tiny.read_outcome(reproduced.path) == tiny.read_outcome(uninterrupted_run.path)
