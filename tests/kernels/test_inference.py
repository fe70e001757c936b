"""What makes inference agree with training: running statistics, the temperature and split graphs."""

from dataclasses import replace

import numpy as np
import pytest

from partrain.engine.engine import Engine
from partrain.models.freezing import find_cacheable_node, split_graph
from partrain.models.weights import compute_digest
from tests.kernels.cases import CASES, Case
from tests.kernels.checks import flatten_state, get_batch_indices, run_reference, start_engine


@pytest.mark.parametrize("prefers_channel_lanes", [False, True])
def test_estimated_statistics_are_the_mean_over_full_batches_and_nothing_else_changes(prefers_channel_lanes):
    case = Case(
        "conv(4,3) batchnorm relu dense(5) batchnorm dense(3)", (2, 6, 6), prefers_channel_lanes=prefers_channel_lanes
    )
    with start_engine(case) as engine:
        engine.train(0, seconds=0)
        before, sample_counts = flatten_state(engine.read_weights(), engine.read_moments()), engine.worker_sample_counts
        engine.estimate_running_statistics(1, 2)
        after = flatten_state(engine.read_weights(), engine.read_moments())
        assert engine.worker_sample_counts == sample_counts
    # Step 2 is the short last batch of its epoch.
    batches = [run_reference(case, before, get_batch_indices(case, step), training=True) for step in (1, 3)]
    for index in 1, 4:
        inputs = [batch.activations[index - 1] for batch in batches]
        np.testing.assert_allclose(after.pop(f"{index}/mean"), np.mean(inputs, (0, 1, 3, 4)), atol=1e-5)
        np.testing.assert_allclose(after.pop(f"{index}/variance"), np.var(inputs, (1, 3, 4), ddof=1).mean(0), rtol=1e-4)
    assert compute_digest(after) == compute_digest({name: before[name] for name in after})


def test_the_temperature_divides_the_logits():
    case = CASES["frozen statistics"]
    with start_engine(case) as engine:
        probabilities, _ = engine.evaluate(case.images)
        engine.set_temperature(2)
        expected = np.sqrt(probabilities) / np.sqrt(probabilities).sum(1, keepdims=True)
        np.testing.assert_allclose(engine.evaluate(case.images)[0], expected, rtol=1e-5)


def test_frozen_layers_have_no_moments_and_no_second_buffer():
    case = CASES["frozen layers"]
    with start_engine(case) as engine:
        single = {name for name, tensor in engine.state.weights.items() if tensor.buffer.next_buffer is tensor.buffer}
        assert {name.partition("/")[0] for name in single} == {"0", "1", "4"}
        assert not single & engine.read_moments()["first"].keys()


@pytest.mark.parametrize("prefers_channel_lanes", [False, True])
def test_training_on_cached_activations_gives_the_bits_of_the_whole_model(prefers_channel_lanes):
    case = replace(CASES["frozen layers"], prefers_channel_lanes=prefers_channel_lanes)
    # The frozen layers end inside the residual block, whose input is the last possible cut.
    assert find_cacheable_node(case.graph) == "relu_2"
    prefix, suffix = split_graph(case.graph, "relu_2")
    with Engine(prefix, None, *case.normalization, worker_count=1) as engine:
        engine.write_weights(case.weights)
        activations, _ = engine.evaluate(case.images)
    tail = replace(case)
    vars(tail).update(graph=suffix, images=activations, weights=case.weights, normalization=(np.zeros(4), np.ones(4)))
    with start_engine(case) as whole, start_engine(tail) as cached:
        for step in range(3):
            assert whole.train(step, seconds=0).loss_sums == cached.train(step, seconds=0).loss_sums
        np.testing.assert_array_equal(whole.read_weights()["4/kernel"], case.weights["4/kernel"])
        np.testing.assert_array_equal(whole.read_weights()["8/kernel"], cached.read_weights()["8/kernel"])
