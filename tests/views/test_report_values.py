"""The values behind the report's charts and pictures."""

import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, precision_recall_curve

from partrain.engine.previews import trace_selected_layers
from partrain.training.inference import Chunk
from partrain.views.report import probabilities
from partrain.views.report.probabilities import ProbabilityCollector
from tests.training import tiny


def collect_probabilities(outputs, targets, chunk_size=64):
    collector, indices = ProbabilityCollector(*outputs.shape), np.arange(len(outputs))
    for start in range(0, len(outputs), chunk_size):
        rows = indices[start : start + chunk_size]
        collector.update(Chunk(rows, outputs[rows], None, targets[rows]))
    return collector


@pytest.fixture
def outputs():
    """Probabilities of 4 classes with ties, none of them on the edge of a bin."""
    return (np.random.default_rng(0).dirichlet([0.5] * 4, 300).round(2) * 0.998 + 0.0005).astype(np.float32)


def test_reliability_of_top_class_matches_scikit_learn(outputs):
    labels = np.arange(300) % 4
    confidences, accuracies, counts = zip(*collect_probabilities(outputs, labels).compute_reliability(), strict=True)
    expected = calibration_curve(outputs.argmax(axis=1) == labels, outputs.max(axis=1), n_bins=15, strategy="uniform")
    np.testing.assert_allclose([accuracies, confidences], expected, rtol=1e-6)
    assert sum(counts) == 300


def test_multilabel_reliability_pools_all_labels(outputs):
    targets = np.random.default_rng(1).integers(0, 2, (300, 4, 1, 1), np.uint8)
    confidences, accuracies, _ = zip(*collect_probabilities(outputs, targets).compute_reliability(), strict=True)
    expected = calibration_curve(targets.ravel(), outputs.ravel(), n_bins=15, strategy="uniform")
    np.testing.assert_allclose([accuracies, confidences], expected, rtol=1e-6)


def test_curves_of_weakest_classes_match_scikit_learn(outputs):
    labels = np.arange(300) % 4
    curves = collect_probabilities(outputs, labels).compute_curves(2)
    expected = sorted(average_precision_score(labels == index, outputs[:, index]) for index in range(4))[:2]
    assert [curve.average_precision for curve in curves] == pytest.approx(expected)
    for _, index, recalls, precisions in curves:
        expected_points = np.stack(
            precision_recall_curve(labels == index, outputs[:, index], drop_intermediate=False)[:2], axis=1
        )
        for point in zip(precisions, recalls, strict=True):
            assert np.isclose(expected_points, point).all(axis=1).any()


def test_doubtful_labels_use_every_sample_when_curves_use_a_subset(monkeypatch):
    monkeypatch.setattr(probabilities, "MAX_RETAINED_OUTPUTS", 100)
    outputs, labels = np.tile(np.float32([0.9375, 0.0625]), (128, 1)), np.zeros(128, int)
    labels[[1, 101]] = 1
    collector = collect_probabilities(outputs, labels)
    assert collector.doubtful_labels == [(0.0625, 1, 0), (0.0625, 101, 0)]
    assert collector.compute_reliability()[0].prediction_count <= 50


def test_undecided_model_doubts_no_label():
    assert collect_probabilities(np.full((5, 100), 0.01, np.float32), np.arange(5)).doubtful_labels == []


def test_selected_layers_have_the_values_of_a_full_trace(finished_run):
    checkpoint, (x, y) = finished_run.model.checkpoint, tiny.create_samples(3)
    graph, expected = checkpoint.graph, finished_run.model.trace(x, np.take(checkpoint.classes, y))[2::3]
    normalization = checkpoint.mean, checkpoint.std
    actual = trace_selected_layers(
        graph, graph.layers[2::3], checkpoint.loss, *normalization, checkpoint.weights, x[:, None], y.astype(np.int32)
    )
    for (activation, gradient), layer in zip(actual, expected, strict=True):
        np.testing.assert_allclose(activation, layer.outmaps, atol=1e-5)
        np.testing.assert_allclose(gradient, layer.errors, atol=1e-5)
