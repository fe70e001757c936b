import io

import numpy as np
import pytest

from partrain.tasks.multilabel import LabelScores, MultiLabelScores
from partrain.tasks.segmentation import RegionScores, SegmentationScores
from partrain.views.scores import show_scores
from tests.tasks.scoring import score_classification, score_regression


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def render_scores(scores):
    show_scores(scores, stream := io.StringIO())
    assert max(map(len, stream.getvalue().splitlines())) <= 80
    return [" ".join(line.split()) for line in stream.getvalue().splitlines()]


def render_classification(names, actual, predicted):
    return render_scores(score_classification(np.eye(len(names))[predicted], np.array(actual), names))


def test_every_metric_is_shown_and_class_names_are_escaped():
    lines = render_classification(["[red]a", "\x1b[2J"], [0, 0, 0, 1], [0, 0, 1, 1])
    assert lines[:6] == [
        "samples 4",
        "loss 1.0000",
        "accuracy 75.00% (95% interval 30.06% to 95.44%)",
        "largest class's share 75.00%",
        "balanced accuracy 83.33%",
        "macro AUC 0.8333",
    ]
    assert "[red]a 3 100.00% 66.67% 80.00%" in lines
    assert lines[-2:] == ["[red]a 2 1", r"\x1b[2J 0 1"]


def test_long_names_are_numbered_in_the_matrix():
    lines = render_classification([f"automobile{index}" for index in range(10)], list(range(10)), list(range(10)))
    assert lines[-1] == "#10 automobile9 0 0 0 0 0 0 0 0 0 1"


def test_many_classes_show_the_worst_confusions():
    lines = render_classification(
        [f"c{index}" for index in range(100)], [*range(100), 7, 7, 7, 3], [*range(100), 9, 9, 9, 4]
    )
    assert lines[-2:] == ["c7 c9 3 75.00%", "c3 c4 1 50.00%"]
    assert len(lines) < 40


def test_regression_shows_errors():
    assert "largest error 2.0000" in render_scores(score_regression(np.array([[1.0], [5.0]]), np.array([1.0, 3.0])))


def test_multilabel_table_shows_thresholds_and_average_precision():
    rows = (LabelScores("sea", 3, 0.5, 1.0, 2 / 3, 0.75, 0.25), LabelScores("\x1b[2J", 0, None, None, None, None, 0.5))
    lines = render_scores(MultiLabelScores(6, 0.1, 0.375, 1 / 3, 2 / 3, 0.5, rows))
    assert "mean average precision 37.50%" in lines
    assert lines[-4] == "class samples threshold precision recall F1 average precision"
    assert lines[-2:] == ["sea 3 25.00% 50.00% 100.00% 66.67% 75.00%", r"\x1b[2J 0 50.00% - - - -"]


def test_many_segmentation_classes_show_the_lowest_iou_first():
    rows = tuple(RegionScores(f"c{index}", 2, 100, 1 - index / 100, 0.5) for index in range(50))
    lines = render_scores(SegmentationScores(2, 0.1, 0.755, 0.5, 0.9, rows, (0.5, 0.5)))
    assert "mean IoU 75.50%" in lines
    assert (lines[-17], lines[-15]) == ("class samples Dice IoU", "c49 2 50.00% 51.00%")
