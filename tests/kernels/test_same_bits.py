"""Weights depend on data, options and seed alone."""

import platform
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from partrain.models.weights import compute_digest
from partrain.ops.optimizers import Adam
from partrain_workers.target import Target
from tests.kernels.cases import CASES, IDENTITY_DROPOUT, Case
from tests.kernels.checks import WIDE_TARGET, flatten_state, start_engine

RUNS = {
    "everything": Case(
        "conv(16,3,pad=1) batchnorm gelu residual(conv(16,3,pad=1) batchnorm relu) maxpool(2) dropout(0.3) "
        "dense(9) batchnorm tanh dense(4)",
        (2, 10, 9), batch_size=133, sample_count=267, optimizer=Adam(weight_decay=0.1), schedule="one-cycle",
        augment="shift(2) flip cutout(3)",
    ),
    "channel lanes": replace(
        CASES["inverted residual"],
        layers=f"{CASES['inverted residual'].layers} dropout(0.2) dense(300) relu dense(300)",
        batch_size=11, sample_count=29, augment="crop(0.7) flip rotate(20) color(0.2) cutout(2)",
        prefers_channel_lanes=True,
    ),
    "channel lanes with Winograd": Case(
        "conv(32,3,pad=1) relu conv(48,3,pad=1) batchnorm relu conv(96,3,stride=2,pad=1) maxpool(2) conv(96,3,pad=1) "
        "avgpool(all) dense(3)",
        (3, 28, 27), batch_size=3, sample_count=5, prefers_channel_lanes=True,
    ),
    "one sample": replace(
        CASES["convnext block"], shape=(3, 96, 96), batch_size=1, sample_count=3, prefers_channel_lanes=True
    ),
    "large dense": replace(
        CASES["large dense"], layers=CASES["large dense"].layers.replace(IDENTITY_DROPOUT, "dropout(0.5)")
    ),
    "one group": Case(
        "conv(48,3,pad=1) relu conv(64,3) relu maxpool(2) dense(3)", (3, 16, 16), batch_size=16, sample_count=37
    ),
}  # fmt: skip


def train_steps(engine, case, first=0, last=None, seconds=1):
    """The losses of the steps up to `last`, or to the end of the recipe."""
    last = last or case.epoch_count * case.recipe.count_steps_per_epoch(case.sample_count)
    losses = []
    while first + len(losses) < last:
        losses.extend(engine.train(first + len(losses), seconds).loss_sums)
    return losses


def compute_outcome(engine, case, images=None, **options):
    losses = train_steps(engine, case, **options)
    outputs, scores = engine.evaluate(case.images if images is None else images, targets=case.targets)
    return (
        losses,
        compute_digest(flatten_state(engine.read_weights(), engine.read_moments())),
        compute_digest({"outputs": outputs, "losses": scores}),
    )


@cache
def compute_single_worker_outcome(name):
    with start_engine(RUNS[name]) as engine:
        return compute_outcome(engine, RUNS[name])


@pytest.mark.parametrize(
    ("name", "worker_count", "core_count"),
    [
        ("everything", 2, 2),
        ("everything", 3, 3),
        ("everything", 8, 2),
        ("large dense", 3, 3),
        ("one group", 8, 8),
        ("channel lanes", 3, 3),
        ("channel lanes", 8, 2),
        ("one sample", 3, 3),
        ("channel lanes with Winograd", 8, 8),
    ],
)
def test_bits_do_not_depend_on_the_worker_count(name, worker_count, core_count):
    case, expected = RUNS[name], compute_single_worker_outcome(name)
    with start_engine(case, worker_count=worker_count, core_count=core_count) as engine:
        # The master does not wait for workers that are still starting, so the run is repeated until they take part.
        deadline, runs = time.monotonic() + 60, 0
        while runs < 3 and time.monotonic() < deadline:
            engine.write_weights(case.weights)
            assert compute_outcome(engine, case) == expected
            shared = (
                np.count_nonzero(engine.worker_seconds if name.startswith("one") else engine.worker_sample_counts) > 1
            )
            runs += shared
        assert shared
        assert len(engine.worker_sample_counts) == worker_count
        assert sum(engine.worker_sample_counts) % case.sample_count == 0


@pytest.mark.parametrize("name", RUNS)
def test_bits_do_not_depend_on_how_steps_are_cut_into_calls(name):
    with start_engine(RUNS[name]) as engine:
        assert compute_outcome(engine, RUNS[name], seconds=0) == compute_single_worker_outcome(name)


@pytest.mark.parametrize("name", RUNS)
def test_a_new_engine_continues_with_the_same_bits(name):
    case, (losses, *digests) = RUNS[name], compute_single_worker_outcome(name)
    with start_engine(case) as first, start_engine(case) as second:
        train_steps(first, case, last=1, seconds=0)
        second.write_weights(first.read_weights(), first.read_moments())
        assert compute_outcome(second, case, first=1) == (losses[1:], *digests)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 needs an x86-64 processor")
@pytest.mark.parametrize("name", RUNS)
def test_code_for_avx2_gives_the_hosts_bits(name):
    with start_engine(RUNS[name], target=Target.from_name("avx2")) as engine:
        assert compute_outcome(engine, RUNS[name]) == compute_single_worker_outcome(name)


@pytest.mark.parametrize("name", RUNS)
def test_register_tiles_for_avx512_give_the_hosts_bits(name):
    with start_engine(RUNS[name], target=WIDE_TARGET) as engine:
        assert compute_outcome(engine, RUNS[name]) == compute_single_worker_outcome(name)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_bits_do_not_depend_on_how_samples_are_stored(dtype):
    case = RUNS["everything"]
    with start_engine(case, images=case.images.astype(dtype)) as engine:
        assert compute_outcome(engine, case, case.images.astype(dtype)) == compute_single_worker_outcome("everything")


@pytest.mark.parametrize("name", ["everything", "channel lanes"])
def test_a_samples_outputs_do_not_depend_on_its_batch(name):
    case = RUNS[name]
    with start_engine(case) as engine:
        outputs, losses = engine.evaluate(case.images)
        assert losses is None
        for index in np.array([20]), np.arange(10)[::-1] * 3:
            np.testing.assert_array_equal(engine.evaluate(case.images, index)[0], outputs[index])
