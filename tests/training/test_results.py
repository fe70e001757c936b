"""Default settings give correct models and scores, or an error."""

import json

import h5py
import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import log_loss, r2_score

import partrain
from partrain.cli.main import main
from partrain.data.dataset import load_dataset
from partrain.data.samples import DatasetSplit, ignore_progress
from partrain.tasks.calibration import compute_calibration_error, fit_temperature
from partrain.training.evaluation import load_run_dataset
from partrain.training.symmetry import allows_flip
from partrain.views.inspection import Inspection
from partrain.views.report.analysis import analyze_model
from tests.training import tiny


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_onnx(run, x):
    assert main(["export", str(run.path), "--output", "model.onnx"]) == 0
    return onnxruntime.InferenceSession("model.onnx").run(None, {"images": x[:, None].astype(np.float32)})[0]


@pytest.mark.parametrize(("mean", "std"), [(2033, 11), (3e5, 5e4), (0, 1e-3), ((3e5, 0), (5e4, 1e-3))])
def test_regression_learns_targets_on_any_scale(mean, std):
    x = np.random.default_rng(0).normal(size=(1200, 4, 4))
    y = mean + std * np.stack([x[:, 0].sum(axis=1), x[:, 1].sum(axis=1)], axis=1) / 2
    options = {"model": "dense(2)", "task": "regress", "lr": 0.05, "batch_size": 32, "workers": 1}
    run = partrain.train((x[:1000], y[:1000]), test=(x[1000:], y[1000:]), **options)
    outputs = partrain.load(run.path).predict(x[1000:])
    assert r2_score(y[1000:], outputs) > 0.99
    assert run.results["test_loss"] == pytest.approx(np.square(outputs - np.float32(y[1000:])).sum(1).mean() / 2, 1e-3)
    assert 0.01 < run.history["train_loss"][0] / np.square(std).mean() < 10
    assert np.abs((run_onnx(run, x[1000:]) - outputs) / std).max() < 1e-3


@pytest.mark.parametrize("options", [{"model": "dense(1) sigmoid"}, {"model": "dense(1)", "normalize": "none"}])
def test_targets_stay_raw_under_a_final_activation_or_normalize_none(options):
    x = np.random.default_rng(0).random((100, 4, 4))
    run = partrain.train((x, x.mean(axis=(1, 2))), task="regress", epochs=0, workers=1, **options)
    assert run.checkpoint.target_scaling is None


@pytest.mark.parametrize("augment", ["shift(2)", "flip"])
def test_image_targets_are_augmented_with_their_inputs(augment):
    x = np.random.default_rng(0).integers(0, 256, (400, 1, 8, 8)).astype(np.float32)
    options = {"model": "conv(1,3,pad=same)", "task": "regress", "lr": 0.05, "batch_size": 16, "workers": 1}
    assert partrain.train((x, x), augment=augment, **options).model.evaluate(x, x).r2 > 0.999


def test_other_value_range_is_refused_by_every_method(uninterrupted_run):
    model, (x, y) = uninterrupted_run.model, tiny.create_samples(seed=1)
    for method, arguments in ((model.predict, ()), (model.outputs, ()), (model.evaluate, (y,)), (model.trace, (y,))):
        with pytest.raises(partrain.InputError, match=r"0\.\.254"):
            method(x / 255, *arguments)
    assert len(model.predict(x / 255, allow_out_of_range=True)) == len(x)
    np.savez("unit.npz", x=x / 255, y=y)
    for command in ("predict", "evaluate"):
        arguments = [command, str(uninterrupted_run.path), "--data", "unit.npz"]
        assert (main(arguments), main([*arguments, "--allow-out-of-range"])) == (2, 0)


def test_evaluate_leaves_out_every_training_sample(uninterrupted_run):
    model, (x, y) = partrain.load(uninterrupted_run.path), tiny.create_samples()
    scores = model.evaluate(x[::-1], y[::-1])
    assert (scores.records, scores.copy_count) == (192, 408)
    assert model.evaluate(x, y, part="all").records == 600


def test_source_with_splits_requires_part(uninterrupted_run):
    x, y = tiny.create_samples(seed=1)
    np.savez("splits.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    with pytest.raises(partrain.InputError, match="part="):
        uninterrupted_run.model.predict("splits.npz")
    assert len(uninterrupted_run.model.predict("splits.npz", part="train")) == 500


@pytest.mark.parametrize("part", ["train", "validation", "test"])
def test_predict_part_selects_the_runs_split(uninterrupted_run, tiny_data, capsys, part):
    assert main(["predict", str(uninterrupted_run.path), "--data", str(tiny_data), "--part", part]) == 0
    indices = [int(line.partition(",")[0]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert indices == getattr(load_dataset(str(tiny_data), validation=0.15), part).index.tolist()


def test_verbatim_writes_labels_without_an_apostrophe(capsys):
    x, y = tiny.create_samples()
    np.savez("signs.npz", x=x, y=np.array(["+ve", "-ve", "=0"])[y])
    arguments = ["predict", str(tiny.train_model("signs.npz", epochs=1).path), "--data", "signs.npz"]
    assert main(arguments) == 0
    output, messages = capsys.readouterr()
    assert "'+ve" in output
    assert "--verbatim" in messages
    assert main([*arguments, "--verbatim"]) == 0
    assert capsys.readouterr().out == output.replace("'", "")


def test_running_statistics_match_the_weights_of_a_short_run(tiny_data):
    run = tiny.train_model(
        tiny_data, model="dense(8) batchnorm relu dense(classes)", epochs=1, validation=0, augment="none"
    )
    checkpoint, train = run.checkpoint, load_dataset(str(tiny_data)).train
    inputs = (train.images[train.index].reshape(len(train), -1) - checkpoint.mean) / checkpoint.std
    expected = inputs @ checkpoint.weights["0/kernel"].T + checkpoint.weights["0/bias"]
    np.testing.assert_allclose(checkpoint.weights["1/variance"], expected.var(axis=0), rtol=0.1)


def test_batch_norm_over_one_value_is_refused():
    with pytest.raises(partrain.InputError, match="--batch-size of at least 2"):
        partrain.train(model="fast", batch_size=1)


@pytest.mark.parametrize("validation", [0, 0.15])
def test_calibrated_outputs_agree_in_every_interface(tiny_data, capsys, validation):
    options = {"label_smoothing": 0.3, "lr": 0.02, "epochs": 8, "validation": validation}
    x, y = tiny.create_samples(seed=1)
    run = tiny.train_model(tiny_data, test=(x, y), **options)
    outputs = partrain.load(run.path).outputs(x)
    assert outputs.max(axis=1).mean() == pytest.approx(run.results["test_accuracy"], abs=0.03)
    assert run.results["test_loss"] == pytest.approx(log_loss(y, outputs), rel=1e-3)
    np.testing.assert_allclose(run_onnx(run, x), outputs, atol=1e-5)
    with h5py.File(run.path / ("best.h5" if validation else "checkpoint.h5")) as file:
        assert file.attrs["temperature"] == run.results["temperature"] < 1
    # Other test samples with wrong labels change nothing.
    other = tiny.train_model(tiny_data, test=(x[:50], y[1:51]), **options)
    assert other.results["temperature"] == run.results["temperature"]
    np.savez("test.npz", x=x, y=y)
    assert main(["evaluate", str(run.path), "--data", "test.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["expected_calibration_error"] < 0.03


@pytest.mark.parametrize("expected", [0.4, 1.0, 3.0])
def test_temperature_of_scaled_logits_is_recovered(expected):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(expected * logits, labels) == pytest.approx(expected, rel=0.03)


def test_calibration_error_weights_bins_by_sample_count():
    confidences, is_correct = np.array([0.95, 0.97, 1.0, 0.5]), np.array([True, True, False, True])
    assert compute_calibration_error(confidences, is_correct) == pytest.approx((0.92 + 0.5) / 4)


def test_flip_is_allowed_only_if_classes_are_mirror_symmetric():
    rng, digits = np.random.default_rng(0), load_dataset("digits").train
    strokes, labels = digits.images[::4] / 255, digits.targets[::4]
    foreground, background = rng.integers(0, 256, (2, len(labels), 3, 1, 1))
    images = (strokes * foreground + (1 - strokes) * background).astype(np.uint8)
    mirrored = np.where(rng.random((len(labels), 1, 1, 1)) < 0.5, images, images[..., ::-1])
    for x, expected in ((images, False), (mirrored, True), (mirrored[:, :1], False)):
        assert allows_flip(DatasetSplit(x, labels, np.arange(len(x)), range(len(x)))) == expected


def test_preset_flips_digits_only_on_request(capsys):
    assert partrain.train(model="vgg", epochs=0, workers=1).checkpoint.settings["augment"] == "shift(2)"
    assert partrain.train(model="vgg", epochs=0, workers=1, augment="flip").checkpoint.settings["augment"] == "flip"


def test_banner_shows_the_options_in_use(tiny_data, capsys):
    tiny.train_model(tiny_data, epochs=1, label_smoothing=0.1)
    assert "--lr 0.003 --schedule one-cycle --label-smoothing 0.1" in capsys.readouterr().err


def test_report_is_independent_of_the_chunk_size(uninterrupted_run, monkeypatch):
    run = Inspection.from_run(uninterrupted_run.path)
    dataset = load_run_dataset(run.checkpoint)
    expected = analyze_model(run, dataset, ignore_progress)
    monkeypatch.setattr("partrain.training.inference.CHUNK_VALUES", 1)
    assert analyze_model(run, dataset, ignore_progress) == expected


def test_confidence_of_a_short_run_matches_its_accuracy():
    digits = load_dataset("digits").train
    x, y = digits.images[digits.index[::4]], digits.targets[digits.index[::4]]
    run = partrain.train((x, y), model="fast", batch_size=32, workers=1)
    assert run.model.evaluate(x, y).expected_calibration_error < 0.07
