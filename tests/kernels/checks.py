"""Compares the engine with the float64 reference on one case."""

import itertools
from dataclasses import astuple, replace
from unittest import mock

import numpy as np

from partrain.engine.engine import Engine
from partrain.engine.sample_runner import SampleRunner, select_sample_graph
from partrain.engine.trace import trace_layers
from partrain.engine.trainer import TrainingJob
from partrain_workers.target import Target
from tests.kernels.cases import DIRECT_TOLERANCE
from tests.reference import updates
from tests.reference.model import normalize, run_batch


class WideTarget(Target):
    """The host's instructions with the register tiles of AVX-512, so that those are tested on any processor."""

    register_lanes, register_count = 16, 32


WIDE_TARGET = WideTarget(*astuple(Target.get_default()))


def start_engine(case, *, images=None, worker_count=1, core_count=None, **options):
    """Return an engine that is ready for the case's first step.

    How a step is partitioned depends on the core count, so that is mocked as one per worker on any machine.
    """
    job = TrainingJob(case.images if images is None else images, case.targets, case.indices, case.recipe)
    with mock.patch("partrain_workers.system.count_cores", return_value=core_count or worker_count):
        engine = Engine(case.graph, case.loss, *case.normalization, job, worker_count=worker_count, **options)
    engine.write_weights(case.weights)
    return engine


def trace_case(case, weights=None, **options):
    """Return the trace of the case's first `batch_size` samples."""
    images, targets = case.images[: case.batch_size], case.targets[: case.batch_size]
    return trace_layers(case.graph, case.loss, *case.normalization, weights or case.weights, images, targets, **options)


def get_batch_indices(case, step):
    epoch, batch_index = divmod(step, -(-case.sample_count // case.batch_size))
    order = case.indices[case.recipe.shuffle_samples(epoch, case.sample_count)]
    return order[batch_index * case.batch_size :][: case.batch_size]


def run_reference(case, weights, indices, loss=None, **options):
    inputs = normalize(case.images[indices], *case.normalization)
    return run_batch(case.graph, loss or case.loss, weights, inputs, case.targets[indices], **options)


def create_perturbation(tolerance, sign, seed):
    """Add noise of a quarter of the tolerance. A direct sum of zeros is exactly 0, but Winograd's is not."""
    rng = np.random.default_rng(seed)

    def perturb(values):
        noise = sign * tolerance / 4 * np.sqrt(np.mean(values**2)) * rng.standard_normal(values.shape)
        return values + noise * (tolerance > DIRECT_TOLERANCE or values != 0)

    return perturb


def assert_close(context, actual, compute_expected, tolerance, origins=None):
    """Compare tensors by name with `compute_expected(perturb)`, each as a change from its origin if it has one.

    Rounding can flip a ReLU or a maximum, and Adam amplifies a gradient that is 0 except for rounding. So beyond the
    tolerance, a tensor may differ by twice the effect that noise of that size has on the reference itself.
    """
    norm, origins = np.linalg.norm, origins or {}
    expected = compute_expected(lambda values: values)
    assert {name: np.shape(x) for name, x in actual.items()} == {name: np.shape(x) for name, x in expected.items()}
    errors = {name: np.nan_to_num(norm(actual[name] - x), nan=np.inf) for name, x in expected.items()}
    sizes = {name: norm(x - origins.get(name, 0)) for name, x in expected.items()}
    allowed = {name: tolerance * sizes[name] + 2e-7 * norm(x) + 1e-30 for name, x in expected.items()}
    sensitivities = dict.fromkeys(expected, 0)
    for seed, sign in itertools.product(range(3), (1, -1)):
        if all(errors[name] <= allowed[name] + sensitivities[name] for name in expected):
            return
        for name, x in compute_expected(create_perturbation(tolerance, sign, seed)).items():
            sensitivities[name] = max(sensitivities[name], 2 * norm(x - expected[name]))
    ratios = {name: error / (allowed[name] + sensitivities[name]) for name, error in errors.items()}
    worst = max(ratios, key=ratios.get)
    assert ratios[worst] <= 1, (
        f"{context}: {worst} is off by {errors[worst]:.2g} in a norm of {sizes[worst]:.2g}, {ratios[worst]:.2g} times "
        f"what rounding explains. Wrong: {', '.join(name for name in ratios if ratios[name] > 1)}"
    )


def check_trace(case, **options):
    """Check the activation and the gradients of every layer."""
    actual = {}
    for node, trace in zip(case.graph.layers, trace_case(case, **options), strict=True):
        actual |= {f"{node.layer_index}/activation": trace.outmaps, f"{node.layer_index}/gradient": trace.errors}
        for name in node.parameters.keys() & {"kernel", "scale", "bias"}:
            actual[node.get_tensor_name(name)] = trace.delta_bias if name == "bias" else trace.delta_kernel

    def compute_expected(perturb):
        batch = run_reference(case, case.weights, slice(case.batch_size), perturb=perturb)
        activations = {f"{index}/activation": values for index, values in batch.activations.items()}
        gradients = {f"{index}/gradient": values for index, values in batch.activation_gradients.items()}
        return activations | gradients | batch.weight_gradients

    assert_close("trace", actual, compute_expected, case.tolerance)


def flatten_state(weights, moments):
    return weights | {f"{name} {moment}": x for moment, tensors in moments.items() for name, x in tensors.items()}


def check_step(case, engine, step):
    """The reference starts from the engine's own state, so that rounding errors do not accumulate over steps."""
    indices, step_count = get_batch_indices(case, step), -(-case.sample_count // case.batch_size) * case.epoch_count
    learning_rate = updates.compute_learning_rate(case.schedule, case.learning_rate, step, step_count)
    weights, moments = engine.read_weights(), engine.read_moments()
    results = engine.train(step, seconds=0)
    assert list(results.sample_counts) == [len(indices)]

    def compute_expected(perturb):
        batch = run_reference(case, weights, indices, training=True, perturb=perturb)
        state = updates.apply_update(case.graph, case.optimizer, learning_rate, step, weights, moments, batch)
        return {"loss": batch.losses.sum()} | flatten_state(*state)

    actual = {"loss": results.loss_sums[0]} | flatten_state(engine.read_weights(), engine.read_moments())
    assert_close(f"step {step} of {len(indices)} samples", actual, compute_expected, case.tolerance, origins=weights)
    if not case.loss.reads_target_values:
        outputs = run_reference(case, weights, indices, training=True).outputs.reshape(len(indices), -1)
        is_near_top = outputs >= outputs.max(1, keepdims=True) - 1e-4
        may_be_correct = is_near_top[np.arange(len(indices)), case.targets[indices]]
        assert (may_be_correct & (is_near_top.sum(1) == 1)).sum() <= results.correct_counts[0] <= may_be_correct.sum()


def check_evaluation(case, engine):
    outputs, losses = engine.evaluate(case.images, case.indices, case.targets)
    weights, plain_loss = engine.read_weights(), replace(case.loss, label_smoothing=0, class_weights=None)

    def compute_expected(perturb):
        batch = run_reference(case, weights, case.indices, plain_loss, perturb=perturb)
        return {"outputs": batch.outputs, "losses": batch.losses}

    assert_close("evaluate", {"outputs": outputs, "losses": losses}, compute_expected, case.tolerance)


def check_training(case, **options):
    """Check every step of the recipe, with an evaluation after each epoch. These run the fused kernels."""
    steps_per_epoch = case.recipe.count_steps_per_epoch(case.sample_count)
    with start_engine(case, **options) as engine:
        for step in range(steps_per_epoch * case.epoch_count):
            check_step(case, engine, step)
            if (step + 1) % steps_per_epoch == 0:
                check_evaluation(case, engine)


def check_one_image(case, **options):
    """Check that single images get the bits that they have in a batch, also after the engine had other inputs."""
    batch, single = (
        Engine(graph, case.loss, *case.normalization, **options)
        for graph in (case.graph, select_sample_graph(case.graph))
    )
    with batch, single:
        batch.write_weights(case.weights)
        single.write_weights(case.weights)
        expected, runner = batch.evaluate(case.images[:4])[0], SampleRunner(single)
        actual = [runner.compute_outputs(case.images[[index]]) for index in range(3)]
        single.evaluate(case.images[:2].astype(np.float32))
        np.testing.assert_array_equal(np.concatenate([*actual, runner.compute_outputs(case.images[[3]])]), expected)
