import numpy as np
import pytest

from partrain.models.notation import parse_model
from partrain.models.weights import compute_digest, create_initial_weights
from partrain.shapes import Shape


def create_weights(text, seed=0):
    return create_initial_weights(parse_model(text, Shape(40, 5, 5)), seed)


@pytest.mark.parametrize(("layer", "fan_in", "fan_out"), [("conv(200,3", 360, 1800), ("dense(200", 1000, 200)])
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize("rule", ["he", "xavier"])
def test_kernels_have_their_rules_variance_and_their_distributions_tails(rule, distribution, layer, fan_in, fan_out):
    kernel = create_weights(f"{layer},init={rule}_{distribution})")["0/kernel"]
    standard = kernel / (2 / (fan_in if rule == "he" else fan_in + fan_out)) ** 0.5
    assert standard.mean() == pytest.approx(0, abs=0.02)
    assert standard.var() == pytest.approx(1, abs=0.02)
    assert np.mean(standard**4) == pytest.approx(3 if distribution == "normal" else 1.8, rel=0.05)


def test_uniform_fills_its_bounds():
    kernel = create_weights("dense(50,init=uniform(-0.005,0.095))")["0/kernel"]
    assert (kernel.min(), kernel.mean(), kernel.max()) == pytest.approx((-0.005, 0.045, 0.095), abs=5e-4)


def test_biases_start_at_zero_and_batch_norm_as_the_identity():
    start = {
        name: set(values.flat) for name, values in create_weights("conv(2,3) batchnorm").items() if "kernel" not in name
    }
    assert start == {"0/bias": {0}, "1/scale": {1}, "1/bias": {0}, "1/mean": {0}, "1/variance": {1}}


def test_kernels_differ_by_seed_and_by_layer_alone():
    first, again, other = (create_weights("conv(40,1) conv(40,1)", seed) for seed in (0, 0, 1))
    assert compute_digest(first) == compute_digest(again) != compute_digest(other)
    assert not np.array_equal(first["0/kernel"], first["1/kernel"])
    assert np.array_equal(first["0/kernel"], create_weights("conv(40,1) dense(3)")["0/kernel"])
