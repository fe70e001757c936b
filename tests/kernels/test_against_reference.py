from dataclasses import replace

import numpy as np
import pytest

from partrain.engine.recipe import SCHEDULES
from partrain.kernels.layouts import CHANNEL_LANES
from partrain.models.notation import get_layers
from partrain.ops.loss import ClassificationLoss
from partrain.ops.optimizers import OPTIMIZERS
from tests.kernels.cases import CASES, REGRESSION, Case
from tests.kernels.checks import (
    check_step,
    check_trace,
    check_training,
    get_batch_indices,
    run_reference,
    start_engine,
    trace_case,
)
from tests.kernels.random_cases import create_random_case
from tests.reference.layers import ACTIVATIONS


def test_the_table_has_every_layer_loss_optimizer_and_schedule():
    cases = CASES.values()
    assert {node.op.keyword for case in cases for node in case.graph.layers} == set(get_layers())
    assert {type(case.optimizer) for case in cases} == set(OPTIMIZERS.values())
    assert {case.schedule for case in cases} == set(SCHEDULES)
    assert len({(case.loss.function, case.loss.reads_target_values) for case in cases}) == 4


@pytest.mark.parametrize("name", CASES)
def test_trace_matches_the_reference(name):
    check_trace(CASES[name], guarded=True)


@pytest.mark.parametrize("name", CASES)
def test_training_and_evaluation_match_the_reference(name):
    check_training(CASES[name], guarded=True)


CHANNEL_LANE_CASES = {
    name: case
    for name in CASES
    if (case := replace(CASES[name], prefers_channel_lanes=True, epoch_count=1)).graph.layout == CHANNEL_LANES
}


def test_the_table_has_every_layer_with_channel_lanes():
    assert {node.op.keyword for case in CHANNEL_LANE_CASES.values() for node in case.graph.layers} == set(get_layers())


@pytest.mark.parametrize("name", CHANNEL_LANE_CASES)
def test_channel_lanes_match_the_reference(name):
    check_training(CHANNEL_LANE_CASES[name], guarded=True)


@pytest.mark.parametrize("name", ["inverted residual", "convnext block"])
def test_trace_matches_the_reference_with_channel_lanes(name):
    check_trace(CHANNEL_LANE_CASES[name], guarded=True)


@pytest.mark.parametrize("batch", [1, 5, 16, 17, 100])
def test_any_batch_size_matches_the_reference(batch):
    case = replace(
        CASES["batch norm with a last batch of one"], batch_size=batch, sample_count=2 * batch + 1, epoch_count=1
    )
    check_trace(case, guarded=True)
    check_training(case, guarded=True)


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_match_the_reference_within_their_tensors(seed):
    check_trace(create_random_case(seed), guarded=True)
    check_training(create_random_case(seed), guarded=True)


def test_gradients_match_finite_differences_of_the_engines_own_loss():
    case = replace(CASES["strides and padding"], loss=ClassificationLoss())
    layer_traces = trace_case(case, guarded=True)
    with start_engine(case, guarded=True) as engine:

        def loss(name, change):
            engine.write_weights(case.weights | {name: case.weights[name] + change})
            return engine.evaluate(case.images, np.arange(case.batch_size), case.targets)[1].mean(dtype=np.float64)

        for name in case.graph.trainable_shapes:
            index, tensor = name.split("/")
            gradient = getattr(layer_traces[int(index)], f"delta_{tensor}")
            derivative = np.linalg.norm(gradient)
            change = 0.01 * gradient / derivative
            assert (loss(name, change) - loss(name, -change)) / 0.02 == pytest.approx(derivative, rel=2e-3), name


@pytest.mark.parametrize("pool", ["maxpool(2)", "minpool(3,stride=1)"])
def test_a_tie_in_a_pool_goes_to_the_first_position(pool):
    case = Case(f"conv(2,1,bias=position) {pool}", (1, 4, 5), loss=REGRESSION)
    case.images[...] //= 128
    case.weights["0/bias"][...] = 0
    errors = run_reference(case, case.weights, slice(case.batch_size)).activation_gradients[0]
    np.testing.assert_allclose(trace_case(case)[0].errors, errors, atol=1e-5)
    with start_engine(case) as engine:
        engine.train(0, seconds=0)
        batch = run_reference(case, case.weights, get_batch_indices(case, 0))
        np.testing.assert_allclose(
            engine.read_moments()["velocity"]["0/bias"], batch.weight_gradients["0/bias"], atol=1e-5
        )


def test_activations_are_right_from_tiny_to_huge_inputs():
    sizes = np.float32([0, 1e-20, 1e-6, 1e-3, 0.1, 0.5, 1, 2, 3, 5, 10, 20, 44, 45, 87, 89, 104, 200, 1e4, 1e9])
    images = np.concatenate([sizes, -sizes]).reshape(-1, 1, 1, 1)
    for node in ACTIVATIONS:
        case = Case(f"conv(1,1) {node}", (1, 1, 1), len(images), len(images), REGRESSION)
        vars(case).update(images=images, normalization=(np.float32([0]), np.float32([1])))
        weights = {"0/kernel": np.ones((1, 1, 1, 1), np.float32), "0/bias": np.float32([0])}
        before, after = trace_case(case, weights)
        value, derivative = ACTIVATIONS[node](np.float64(images), case.graph.layers[1].op)
        np.testing.assert_allclose(after.outmaps, value, rtol=2e-6, atol=2e-7, err_msg=node)
        np.testing.assert_allclose(before.errors / after.errors, derivative, atol=2e-6, err_msg=node)


def test_cross_entropy_is_right_for_outputs_far_apart():
    case = Case("dense(5,init=uniform(-300,300))", (1, 2, 2))
    check_training(case)


def test_batch_norm_is_right_for_channels_whose_mean_dwarfs_their_deviation():
    case = Case("batchnorm", (2, 5, 5), loss=REGRESSION)
    vars(case)["normalization"] = np.float32([-20_000, 20_000]), np.float32([64, 64])
    with start_engine(case) as engine:
        engine.train(0, seconds=0)
        indices = get_batch_indices(case, 0)
        batch = run_reference(case, case.weights, indices, training=True)
        np.testing.assert_allclose(engine.read_weights()["0/variance"], batch.statistics["0/variance"], rtol=1e-4)
        np.testing.assert_allclose(
            engine.read_moments()["velocity"]["0/scale"], batch.weight_gradients["0/scale"], rtol=1e-3
        )


def test_a_late_step_uses_its_own_rate_and_corrections():
    case = replace(CASES["activations"], schedule="one-cycle", epoch_count=1000)
    with start_engine(case, guarded=True) as engine:
        for step in 0, 899, 1001, 2000:
            check_step(case, engine, step)
