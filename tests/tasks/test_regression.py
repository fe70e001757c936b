import numpy as np
import pytest
from sklearn import metrics

from partrain.errors import InputError
from partrain.shapes import Shape
from partrain.tasks.regression import Regression
from tests.tasks.scoring import score_regression


@pytest.mark.parametrize("chunk_size", [None, 7])
@pytest.mark.parametrize("target_mean", [0, 1e8])
def test_metrics_match_scikit_learn(target_mean, chunk_size):
    rng = np.random.default_rng(0)
    targets = target_mean + rng.normal(size=(40, 2, 3, 1)) * [[1], [2], [5]]
    outputs = targets + rng.normal(size=targets.shape)
    scores = score_regression(outputs, targets, chunk_size)
    pair = targets.reshape(40, -1), outputs.reshape(40, -1)
    assert scores.root_mean_squared_error == pytest.approx(metrics.root_mean_squared_error(*map(np.ravel, pair)))
    assert scores.mean_absolute_error == pytest.approx(metrics.mean_absolute_error(*pair))
    assert scores.largest_error == pytest.approx(metrics.max_error(targets.ravel(), outputs.ravel()))
    assert scores.r2 == pytest.approx(metrics.r2_score(*pair, multioutput="variance_weighted"))


def test_constant_targets_have_no_r2():
    assert score_regression(np.zeros((30, 1), "f4"), np.full((30, 1), 0.1, "f4"), chunk_size=7).r2 is None


def test_vector_targets_are_reshaped_to_the_output():
    task, output_shape = Regression(Shape(6, 1, 1)), Shape(1, 2, 3)
    task.validate_output_shape(output_shape)
    assert task.encode_targets(np.arange(6).reshape(1, 6, 1, 1), output_shape).tolist() == [[[[0, 1, 2], [3, 4, 5]]]]


def test_transposed_output_shape_is_rejected():
    with pytest.raises(InputError, match="output shape is 1x3x2, but the targets have shape 1x2x3"):
        Regression(Shape(1, 2, 3)).validate_output_shape(Shape(1, 3, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cross-entropy", 0, None), "Pass --loss mse"),
        (("mse", 0.1, None), "--label-smoothing"),
        (("mse", 0, ()), "--class-weights"),
    ],
)
def test_classification_options_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        Regression(Shape(1, 1, 1)).build_loss(*arguments)


def test_best_epoch_has_the_lowest_loss():
    task = Regression(Shape(1, 1, 1))
    assert max([0.3, 0.1, 0.2], key=lambda loss: task.get_selection_key(loss, None)) == 0.1
