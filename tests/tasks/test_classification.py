import tracemalloc

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from partrain.tasks.classification import Classification, ClassificationMetrics
from tests.tasks.scoring import score_classification


def create_outputs(actual, class_count):
    """Return outputs that are better than chance, rounded so that some are tied."""
    outputs = np.random.default_rng(0).random((len(actual), class_count), "f4")
    outputs[np.arange(len(actual)), actual] += 0.3
    return outputs.round(1)


def compute_expected_auc(outputs, actual):
    return np.mean([metrics.roc_auc_score(actual == label, outputs[:, label]) for label in set(actual)])


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize(("sample_count", "class_count"), [(50, 2), (300, 10), (30, 40)])
def test_metrics_match_scikit_learn(sample_count, class_count, chunk_size):
    actual = np.random.default_rng(1).binomial(class_count - 1, 0.3, sample_count).astype("i4")
    outputs = create_outputs(actual, class_count)
    scores = score_classification(outputs, actual, losses=np.arange(sample_count, dtype="f4"), chunk_size=chunk_size)
    predicted, labels = outputs.argmax(axis=1), range(class_count)

    assert (scores.records, scores.loss) == (sample_count, (sample_count - 1) / 2)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(actual, predicted))
    interval = binomtest(int((actual == predicted).sum()), sample_count).proportion_ci(method="wilson")
    assert scores.accuracy_interval == pytest.approx(tuple(interval))
    assert scores.largest_class_share == max(np.mean(actual == label) for label in labels)
    assert scores.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(actual, predicted))
    assert scores.macro_auc == pytest.approx(compute_expected_auc(outputs, actual), abs=1e-12)
    np.testing.assert_array_equal(scores.confusion_matrix, metrics.confusion_matrix(actual, predicted, labels=labels))
    np.testing.assert_allclose(
        np.array([(row.precision, row.recall, row.f1, row.records) for row in scores.per_class], float).T,
        metrics.precision_recall_fscore_support(actual, predicted, labels=labels, average=None, zero_division=np.nan),
    )


@pytest.mark.parametrize("actual", [np.arange(8000) % 16, np.arange(8000) // 500], ids=["periodic", "sorted"])
def test_subsampled_auc_is_close_to_scikit_learn_and_independent_of_chunk_size(monkeypatch, actual):
    monkeypatch.setattr("partrain.tasks.classification.MAX_RETAINED_OUTPUTS", 16 * 2000)
    outputs = create_outputs(actual, 16)
    scores = score_classification(outputs, actual, chunk_size=300)
    assert scores.macro_auc == pytest.approx(compute_expected_auc(outputs, actual), abs=0.005)
    assert scores.accuracy == metrics.accuracy_score(actual, outputs.argmax(axis=1))
    assert scores == score_classification(outputs, actual)


def test_memory_does_not_grow_with_samples_times_classes(monkeypatch):
    monkeypatch.setattr("partrain.tasks.classification.MAX_RETAINED_OUTPUTS", 100_000)
    actual, accumulator = np.arange(200), ClassificationMetrics(["class"] * 1000)
    tracemalloc.start()
    try:
        for _ in range(50):
            accumulator.update(create_outputs(actual, 1000), np.ones(200, "f4"), actual)
        accumulator.compute()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    all_outputs_bytes = 50 * 200 * 1000 * 4
    assert peak_bytes < all_outputs_bytes / 5


def test_majority_class_predictor_has_chance_level_balanced_metrics():
    scores = score_classification(np.tile([0.9, 0.1], (100, 1)), np.repeat([0, 1], [95, 5]))
    assert scores.accuracy == scores.largest_class_share == 0.95
    assert scores.balanced_accuracy == scores.macro_auc == 0.5


def test_single_sample_has_no_auc_and_a_wide_interval():
    scores = score_classification(np.array([[0.2, 0.8]]), np.array([1]))
    assert scores.macro_auc is None
    assert scores.accuracy_interval == pytest.approx((0.2065, 1), abs=1e-4)


def test_100000_classes_need_no_dense_confusion_matrix():
    outputs = np.zeros((4, 100_000), "f4")
    outputs[range(4), [5, 99_998, 99_998, 7]] = 1
    scores = score_classification(outputs, np.array([6, 99_999, 99_999, 7], "i4"))
    assert scores.mistakes == [(99_999, 99_998, 2), (6, 5, 1)]
    assert scores.to_json()["confusion_matrix"] is None


def test_best_epoch_has_the_highest_accuracy_then_the_lowest_loss():
    task = Classification(("a", "b"), ("a", "b"))
    epochs = [(0.1, 0.8), (0.5, 0.9), (0.4, 0.9)]
    assert max(epochs, key=lambda epoch: task.get_selection_key(*epoch)) == (0.4, 0.9)
