import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics

import partrain
from partrain.cli.main import main
from partrain.engine.engine import Engine
from partrain.training import activations
from tests.finetuning.samples import create_images, write_photos
from tests.training.tiny import create_samples

LINEAR = {"model": "dense(classes)", "epochs": 8, "batch_size": 32, "workers": 1, "quiet": True}


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_corrupted_labels_rank_first_and_metrics_match_scikit_learn():
    x, y = create_samples(300)
    corrupted = np.arange(7, 300, 25)
    y[corrupted] = (y[corrupted] + 1) % 3
    result = partrain.cross_validate((x, y), **LINEAR)
    samples, predictions = result.samples, result.outputs.argmax(axis=1)
    records = samples["record"].astype(int)
    assert sorted(records) == list(range(300))
    assert set(corrupted) <= set(records[: 2 * len(corrupted)])
    assert (np.diff(samples["label_probability"]) >= 0).all()
    np.testing.assert_array_equal(samples["label"], y[records])
    np.testing.assert_array_equal(samples["prediction"], predictions[records])
    np.testing.assert_array_equal(samples["label_probability"], result.outputs[records, y[records]])
    expected = [metrics.accuracy_score(*np.c_[y, predictions][result.fold_indices == fold].T) for fold in range(5)]
    assert result.results["fold_accuracies"] == pytest.approx(expected)
    assert result.results["accuracy"] == pytest.approx(np.mean(expected))
    assert result.scores.loss == pytest.approx(metrics.log_loss(y, result.outputs), rel=1e-4)
    assert not any(Path().iterdir())


def test_random_labels_score_at_chance_although_the_model_memorizes_copies():
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.integers(0, 256, (100, 12, 12), np.uint8), (2, 1, 1)), np.tile(rng.integers(0, 2, 100), 2)
    options = LINEAR | {"epochs": 40, "lr": 0.03}
    assert partrain.train((x, y), test=0, **options).results["train_accuracy"] > 0.99
    result = partrain.cross_validate((x, y), **options)
    assert result.interval[0] < 0.5 < result.interval[1]
    np.testing.assert_array_equal(result.fold_indices[:100], result.fold_indices[100:])


def test_fold_is_predicted_as_by_a_run_on_the_other_folds():
    x, y = create_samples(90)
    options = LINEAR | {"normalize": "none", "lr": 1e-4}
    result = partrain.cross_validate((x, y), folds=3, **options)
    is_held_out = result.fold_indices == 1
    run = partrain.train((x[~is_held_out], y[~is_held_out]), test=0, **options)
    np.testing.assert_array_equal(result.outputs[is_held_out], run.model.outputs(x[is_held_out]))


@pytest.mark.parametrize("freeze", ["backbone", 0.7])
def test_frozen_layers_run_once_per_sample_and_give_the_result_of_a_run(model_directory, freeze):
    x, y = create_images(60)
    options = {"model": model_directory, "freeze": freeze, "probe": "init", "calibrate": False, "quiet": True}
    image_counts, evaluate = [], Engine.evaluate

    def count_images(engine, images, indices=None, *arguments, **keywords):
        image_counts.append(len(indices) if engine.graph.input_shape == (3, 32, 32) else 0)
        return evaluate(engine, images, indices, *arguments, **keywords)

    with mock.patch.object(Engine, "evaluate", count_images):
        result = partrain.cross_validate((x, y), folds=3, workers=1, **options)
    assert sum(image_counts) == 60
    is_held_out = result.fold_indices == 2
    run = partrain.train((x[~is_held_out], y[~is_held_out]), test=0, workers=1, **options)
    np.testing.assert_allclose(result.outputs[is_held_out], run.model.outputs(x[is_held_out]), atol=1e-5)


def test_result_is_independent_of_workers_and_of_the_cache(model_directory, photos, monkeypatch):
    options = {"model": model_directory, "folds": 2, "epochs": 1, "quiet": True}
    expected = partrain.cross_validate(photos, workers=1, **options)
    monkeypatch.setattr(activations, "MAX_CACHE_BYTES", 0)
    np.testing.assert_array_equal(partrain.cross_validate(photos, workers=2, **options).outputs, expected.outputs)


def test_perfect_folds_get_the_wilson_interval():
    y = np.arange(40) % 2
    x = np.random.default_rng(0).integers(0, 50, (40, 12, 12)) + 200 * y[:, None, None]
    result = partrain.cross_validate((x, y), **LINEAR)
    assert result.results["fold_accuracies"] == [1] * 5
    assert result.interval == pytest.approx(stats.binomtest(40, 40).proportion_ci(method="wilson"))


def test_groups_share_a_fold():
    x, y = create_samples(60)
    rows = [[f"p{index // 5}", label, *image.flat] for index, (image, label) in enumerate(zip(x, y, strict=True))]
    with Path("table.csv").open("w") as file:
        csv.writer(file).writerows([["patient", "label", *(f"pixel{index}" for index in range(144))], *rows])
    result = partrain.cross_validate("table.csv", group_column="patient", folds=4, **LINEAR)
    assert (np.ptp(result.fold_indices.reshape(12, 5), axis=1) == 0).all()
    assert result.results["fold_records"] == [15] * 4


def test_validation_fraction_leaves_every_sample_scored_and_test_fraction_does_not():
    x, y = create_samples(150)
    assert partrain.cross_validate((x, y), validation=0.2, patience=1, **LINEAR).scores.records == 150
    assert partrain.cross_validate((x, y), test=0.2, **LINEAR).scores.records == 120
    assert partrain.cross_validate((x, y), validation=create_samples(30, seed=1), **LINEAR).scores.records == 150


def test_class_with_one_sample_is_scored_as_a_mistake():
    x, y = create_samples(60)
    y[17] = 3
    result = partrain.cross_validate((x, y), class_weights="balanced", **LINEAR)
    assert result.scores.per_class[3].recall == 0


def test_regression_ranks_by_error():
    x, _ = create_samples(200)
    y = x[:, :4].mean(axis=(1, 2))
    y[[20, 50]] += 40
    options = LINEAR | {"model": "avgpool(4) dense(1)", "epochs": 40, "lr": 0.02}
    result = partrain.cross_validate((x, y), task="regress", **options)
    assert list(result.samples) == ["record", "label", "prediction", "loss"]
    assert set(result.samples["record"][:2]) == {20, 50}
    expected = metrics.root_mean_squared_error(y, result.outputs)
    assert result.results["root_mean_squared_error"] == pytest.approx(expected, rel=1e-4)
    assert result.interval[0] < expected < result.interval[1]


def test_multilabel_ranks_by_the_most_doubtful_label():
    rng = np.random.default_rng(0)
    y = (rng.random((200, 3)) < 0.4).astype(np.uint8)
    x = rng.integers(0, 120, (200, 12, 12)) + 100 * y.repeat(4, axis=1)[:, :, None]
    y[33, 2] ^= 1
    result = partrain.cross_validate((x, y), task="multilabel", **LINEAR | {"epochs": 20})
    assert (result.samples["record"][0], result.samples["doubtful_label"][0]) == (33, "2")
    assert result.results["mean_average_precision"] == pytest.approx(metrics.average_precision_score(y, result.outputs))
    labels, predictions = (
        [[name in cell.split(";") for name in "012"] for cell in result.samples[column]]
        for column in ("label", "prediction")
    )
    assert result.results["macro_f1"] == pytest.approx(metrics.f1_score(labels, predictions, average="macro"))


def test_segmentation_ranks_an_inverted_mask_first():
    rng = np.random.default_rng(0)
    masks = (rng.random((12, 4, 4)) < 0.5).repeat(4, axis=1).repeat(4, axis=2).astype(np.uint8)
    x = rng.integers(0, 100, masks.shape) + 150 * masks
    masks[7] ^= 1
    options = LINEAR | {"model": "conv(classes,1)", "epochs": 30, "lr": 0.1}
    result = partrain.cross_validate((x, masks), task="segment", folds=3, **options)
    assert result.samples["record"][0] == 7
    assert result.scores.image_ious == pytest.approx([0 if index == 7 else 1 for index in range(12)], abs=0.01)
    assert result.results["pixel_accuracy"] == pytest.approx(11 / 12, abs=0.01)


def test_command_covers_all_splits_and_escapes_formulas(model_directory, capsys):
    write_photos(Path("photos/train"), 30)
    for index, (image, label) in enumerate(zip(*create_images(6, 64, 80, seed=1), strict=True)):
        Path("photos/val", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(f"photos/val/{label}/{index}.png")
    for split in "train", "val":
        Path("photos", split, "red").rename(Path("photos", split, "=red"))
    shutil.copy("photos/train/blue/0.png", "photos/val/green/copy.png")
    arguments = ["cross-validate", "--data", "photos", "--model", str(model_directory), "--folds", "3"]
    assert main([*arguments, "--json", "--output", "photos/labels.csv"]) == 0
    results, rows = json.loads(capsys.readouterr().out), read_rows("photos/labels.csv")
    assert list(rows[0]) == ["record", "label", "prediction", "label_probability"]
    assert sorted(row["record"] for row in rows) == sorted(map(str, Path("photos").resolve().rglob("*.png")))
    assert {row["label"] for row in rows} == {"'=red", "green", "blue"}
    assert results["accuracy"] == pytest.approx(np.mean([row["label"] == row["prediction"] for row in rows]))
    assert len(results["fold_accuracies"]) == 3


def test_command_prints_the_interval_and_the_most_doubtful_labels(capsys):
    x, y = create_samples(90)
    y[41] = (y[41] + 1) % 3
    np.savez("data.npz", x=x, y=y)
    assert main(["cross-validate", "--data", "data.npz", "--model", "dense(classes)", "--batch-size", "32"]) == 0
    output = capsys.readouterr()
    assert output.out.startswith("Cross-validated accuracy: ") and "95% interval" in output.out
    assert "41" in output.out.partition("The most doubtful labels")[2].split()
    assert "Fold 5 of 5: accuracy" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--folds", "1"], "--folds must be an integer of at least 2, not '1'"),
        (["--folds", "2.5"], "--folds must be an integer"),
        (["--folds", "31"], "Pass --folds 30 or fewer"),
        (["--run", "run"], "--run applies to a single run"),
        (["--output", "data.npz"], "would overwrite the input"),
        (["--output", "missing/labels.csv"], "does not exist"),
        (["--patience", "2"], "--patience requires a validation split"),
    ],
)
def test_invalid_options_are_refused(arguments, message, capsys):
    np.savez("data.npz", **dict(zip("xy", create_samples(30), strict=True)))
    assert main(["cross-validate", "--data", "data.npz", "--model", "dense(classes)", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["data.npz"]


def test_start_from_a_run_on_the_same_samples_is_refused():
    data = create_samples(60)
    run = partrain.train(data, **LINEAR)
    with pytest.raises(partrain.InputError, match="trained on 48 of these 60 samples"):
        partrain.cross_validate(data, model=run.path, quiet=True)


def test_signal_stops_the_command_and_keeps_the_previous_output():
    np.savez("data.npz", **dict(zip("xy", create_samples(), strict=True)))
    Path("labels.csv").write_text("previous")
    arguments = ["--data", "data.npz", "--model", "dense(classes)", "--epochs", "100000", "--output", "labels.csv"]
    command = [sys.executable, "-m", "partrain", "cross-validate", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert "Stopped by SIGTERM. Cross-validation saves no checkpoints." in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert Path("labels.csv").read_text() == "previous"
