import itertools

import numpy as np
import pytest

from partrain.store.history import MAX_POINTS, EpochMetrics, History
from partrain.store.serialization import decode_json, encode_json

STEP_COUNT = 5000
LOSSES = np.random.default_rng(0).random(STEP_COUNT)


def add_steps(history, start, stop):
    count = stop - start
    history.add_steps(LOSSES[start:stop].tolist(), [1] * count, [4] * count, [0.5] * count)
    return history


def test_step_series_is_bounded_and_each_point_is_the_mean_of_its_steps():
    history = add_steps(History(), 0, STEP_COUNT)
    assert MAX_POINTS // 2 <= len(history.points) <= MAX_POINTS
    assert history.point_steps == list(range(8, STEP_COUNT + 1, 8))
    np.testing.assert_allclose([point.loss for point in history.points], LOSSES.reshape(-1, 8).mean(axis=1) / 4)
    assert {(point.accuracy, point.rate) for point in history.points} == {(0.25, 0.5)}


def test_history_does_not_depend_on_where_the_run_was_interrupted():
    history = History()
    for start, stop in itertools.pairwise([0, 1, 1024, 1025, 3333, STEP_COUNT]):
        history = decode_json(encode_json(add_steps(history, start, stop)), History)
    assert history == add_steps(History(), 0, STEP_COUNT)


def test_closing_an_epoch_resets_the_step_totals():
    history = add_steps(History(), 0, 10)
    history.close_epoch(EpochMetrics(1.0, None, 1.0))
    assert add_steps(history, 10, 15).open.loss == pytest.approx(LOSSES[10:15].sum() / 20)
