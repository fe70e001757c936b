"""Values at the edges of float32."""

import numpy as np
import pytest

from partrain.errors import DivergenceError
from partrain.models.weights import compute_digest
from tests.kernels.cases import REGRESSION, Case
from tests.kernels.checks import check_evaluation, flatten_state, start_engine, trace_case

CASE = Case("conv(3,3) relu maxpool(2) dense(4)", (1, 6, 6), batch_size=16, sample_count=64)


def compute_state_digest(engine):
    return compute_digest(flatten_state(engine.read_weights(), engine.read_moments()))


def test_the_callers_denormals_survive_every_call():
    def denormals_work():
        # Bits are compared, as a processor that reads denormals as 0 would find any two of them equal.
        return (np.uint32([1]).view(np.float32) * 2).view(np.uint32)[0] == 2

    with start_engine(CASE) as engine:
        for call in lambda: engine.train(0), lambda: engine.evaluate(CASE.images), lambda: trace_case(CASE):
            call()
            assert denormals_work()


def test_denormal_moments_are_flushed():
    case = Case(CASE.layers, CASE.shape, CASE.batch_size, CASE.sample_count)
    case.weights["0/bias"][...] = -100
    tiny = {name: np.full(shape, 1e-40, np.float32) for name, shape in case.graph.trainable_shapes.items()}
    with start_engine(case) as engine:
        engine.write_weights(case.weights, {"velocity": tiny})
        engine.train(0, seconds=0)
        assert not engine.read_moments()["velocity"]["0/kernel"].any()


def test_sixteen_bit_samples_are_unsigned():
    case = Case(CASE.layers, CASE.shape, CASE.batch_size, CASE.sample_count)
    vars(case).update(images=case.images * np.uint16(257), normalization=(np.float32([3e4]), np.float32([2e4])))
    with start_engine(case) as engine:
        check_evaluation(case, engine)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_a_step_that_diverges_is_named_and_leaves_the_state_as_before_it(invalid_value):
    images = CASE.images.astype(np.float32)
    with start_engine(CASE, images=images) as engine:
        engine.train(0, seconds=0)
        engine.train(1, seconds=0)
        before = compute_state_digest(engine)
    images[CASE.indices[CASE.recipe.shuffle_samples(0, CASE.sample_count)[2 * CASE.batch_size + 5]]] = invalid_value
    with start_engine(CASE, images=images) as engine:
        step = 0
        with pytest.raises(DivergenceError) as raised:
            while step < 4:
                step += len(engine.train(step, seconds=10).loss_sums)
        assert raised.value.step == step == 2
        assert compute_state_digest(engine) == before


def test_a_weight_that_overflows_under_a_finite_loss_is_divergence():
    case = Case("batchnorm dense(3,init=uniform(5,9))", (1, 4, 4), loss=REGRESSION, learning_rate=1e38)
    with start_engine(case) as engine:
        before = compute_state_digest(engine)
        with pytest.raises(DivergenceError) as raised:
            engine.train(len(engine.train(0, seconds=0).loss_sums))
        assert raised.value.step == 0
        assert compute_state_digest(engine) == before


def test_sums_over_a_large_channel_lose_nothing():
    """One chain of float32 additions would be off by a part in a thousand."""
    case = Case("conv(1,1) avgpool(all)", (1, 500, 500), batch_size=1, sample_count=1, loss=REGRESSION)
    case.images[:] = 201
    convolution, pool = trace_case(case)
    np.testing.assert_allclose(pool.outmaps.item(), convolution.outmaps[0, 0, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(convolution.delta_bias.item(), pool.errors.item(), rtol=1e-5)
