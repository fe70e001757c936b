"""The linear probe, and the fallback to it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import partrain
from partrain.tasks.probe import fit_linear_head
from tests.finetuning.samples import RECIPE, create_images, read_tensors


def create_features():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 4
    features = 5 + 3 * rng.standard_normal((300, 40)) + rng.standard_normal((4, 40))[labels]
    return features, (features - features.mean(axis=0)) / features.std(axis=0).mean(), labels


@pytest.mark.parametrize("is_weighted", [False, True])
def test_softmax_probe_matches_scikit_learn(is_weighted):
    features, standardized, labels = create_features()
    weights = 1.0 + labels if is_weighted else None
    head = fit_linear_head(features, labels[:, None] == np.arange(4), 0.1, activation="softmax", sample_weights=weights)
    expected = LogisticRegression(alpha=10, tol=1e-9).fit(standardized, labels, weights).predict_proba(standardized)
    actual = np.exp(head.compute_outputs(features))
    np.testing.assert_allclose(actual / actual.sum(axis=1, keepdims=True), expected, atol=2e-3)


def test_ridge_probe_matches_scikit_learn():
    features, standardized, labels = create_features()
    targets = np.stack([labels, labels % 2], axis=1).astype(float)
    actual = fit_linear_head(features, targets, 0.1, activation="identity").compute_outputs(features)
    np.testing.assert_allclose(actual, Ridge(10).fit(standardized, targets).predict(standardized), atol=3e-3)


def test_probe_is_independent_of_blas_threads_and_instruction_set():
    script = (
        "import hashlib, numpy as np; from partrain.tasks.probe import fit_linear_head\n"
        "x = np.random.default_rng(0).integers(0, 2**30, (600, 300)) / 2**28\n"
        "head = fit_linear_head(x, x[:, :5].argmax(1)[:, None] == np.arange(5), 0.1, activation='softmax')\n"
        "print(hashlib.sha256(head.kernel.tobytes() + head.bias.tobytes()).hexdigest())"
    )
    variants = [{"OPENBLAS_NUM_THREADS": "1"}, {"OPENBLAS_NUM_THREADS": "2", "OPENBLAS_CORETYPE": "Nehalem"}]
    digests = {subprocess.check_output([sys.executable, "-c", script], env=os.environ | other) for other in variants}
    assert len(digests) == 1


def test_a_small_set_gets_only_the_probe_with_its_metrics(model_directory, photos):
    run = partrain.train(photos, model=model_directory)
    untrained = partrain.train(photos, model=model_directory, epochs=0)
    assert run.checkpoint.settings["freeze"] == "backbone"
    assert run.results["weights_sha256"] == untrained.results["weights_sha256"]
    assert run.results["temperature"] == untrained.results["temperature"] > 0
    assert run.history["test_accuracy"] == [untrained.results["test_accuracy"]] == [run.model.evaluate(photos).accuracy]
    assert run.results["test_accuracy"] > 0.8


def test_the_temperature_does_not_depend_on_test_samples(model_directory):
    images, labels = create_images(90)
    runs = [
        partrain.train((images[:60], labels[:60]), test=(images[60:], test_labels), model=model_directory)
        for test_labels in (labels[60:], np.roll(labels[60:], 1))
    ]
    assert runs[0].results["test_accuracy"] > runs[1].results["test_accuracy"]
    assert runs[0].results["temperature"] == runs[1].results["temperature"]


@pytest.mark.parametrize("validation", [None, 0.25])
def test_the_probe_on_all_training_samples_is_the_result_if_training_is_worse(model_directory, photos, validation):
    options = {"model": model_directory, "validation": validation}
    probe = partrain.train(photos, **options)
    run = partrain.train(photos, **options, epochs=1, lr=5)
    assert run.results["best_epoch"] == 0
    assert run.results["test_accuracy"] == probe.results["test_accuracy"] > run.history["test_accuracy"][-1]
    expected, actual = read_tensors(probe.path / "checkpoint.h5"), read_tensors(run.path / "best.h5")
    for name in expected:
        # The held-out samples come last in the probe's sums.
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3)
    assert partrain.load(run.path).evaluate(photos).loss == pytest.approx(run.results["test_loss"])


def test_the_trained_weights_are_the_result_if_they_are_better(model_directory):
    # The backbone is random, so its features are weak.
    images, labels = create_images(240)
    run = partrain.train((images, labels), model=model_directory, freeze="none", epochs=30, lr=0.01, label_smoothing=0)
    assert run.results["best_epoch"] == 30
    assert run.results["test_loss"] < run.checkpoint.history.probe.test_loss


def test_a_whole_recipe_trains_on_every_sample_and_adds_nothing(model_directory, photos):
    run = partrain.train(photos, model=model_directory, test=0, batch_size=1, epochs=1, freeze_batchnorm=True, **RECIPE)
    assert run.results["steps"] == 60
    assert (run.results["best_epoch"], run.results["temperature"], run.checkpoint.loss.label_smoothing) == (
        None,
        None,
        0,
    )
    assert not (run.path / "best.h5").exists()


@pytest.mark.parametrize("epochs", [None, 2])
def test_regression_predicts_in_the_units_of_its_targets(model_directory, epochs):
    images, _ = create_images(150, 40, 48)
    targets = 2000.5 + images[:, :2].mean(axis=(2, 3))
    run = partrain.train((images, targets), model=model_directory, task="regress", epochs=epochs)
    assert run.checkpoint.settings["resize"] == "squash"
    assert run.model.evaluate(images, targets).r2 > 0.3
