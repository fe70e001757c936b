"""The algorithms that only channel lanes have, on shapes that select each of them."""

from functools import partial

import pytest

from partrain.kernels.strassen import Strassen
from partrain.models.weights import compute_digest
from tests.kernels.cases import REGRESSION, WINOGRAD_TOLERANCE, Case
from tests.kernels.checks import WIDE_TARGET, check_training, start_engine

create_case = partial(
    Case, batch_size=3, sample_count=5, epoch_count=1, tolerance=WINOGRAD_TOLERANCE, prefers_channel_lanes=True
)

CASES = {
    "one level of Strassen on an odd number of positions": create_case(
        "conv(352,1) tanh conv(288,1) batchnorm relu conv(16,1) avgpool(all)", (3, 7, 7)
    ),
    "two levels of Strassen with a short last band": create_case(
        "conv(256,1) residual(conv(320,1) gelu conv(256,1)) tanh residual(conv(256,1) scale) avgpool(all) dense(3)",
        (2, 19, 13),
    ),
    "several leaves of a deep pointwise convolution": create_case(
        "conv(300,1) tanh conv(200,1) tanh maxpool(2) conv(40,1) tanh avgpool(all)",
        (5, 4, 6), batch_size=27, sample_count=40,
    ),
    "unfolded windows": create_case(
        "conv(32,1) tanh conv(48,2,stride=2) tanh conv(20,1,stride=2) tanh conv(64,1) "
        "conv(80,(3,2),stride=(3,2),pad=1) tanh dense(5)",
        (3, 13, 14), loss=REGRESSION,
    ),
    "Winograd's weight gradient for the batch": create_case(
        "conv(40,1) tanh conv(56,3,pad=1) tanh conv(32,3,stride=2,pad=1) avgpool(all)",
        (1, 14, 15), batch_size=11, sample_count=13,
    ),
    "Winograd's weight gradient for each sample": create_case(
        "conv(24,1) tanh conv(56,3,pad=1) avgpool(all)", (1, 50, 47)
    ),
    "depthwise convolution of recomputed rows": create_case(
        "conv(20,1,bias=none) batchnorm hard_swish conv(20,5,stride=2,pad=2,groups=all,bias=none) batchnorm relu "
        "conv(20,3,pad=3,dilation=2,groups=all,bias=none) batchnorm swish "
        "conv(20,(2,3),stride=(3,1),groups=all,bias=none) batchnorm conv(4,1) avgpool(all)",
        (3, 45, 38),
    ),
    "groups narrower and wider than a plane": create_case(
        "conv(72,1) tanh conv(48,3,pad=1,groups=3) tanh conv(120,3,stride=2,pad=1,groups=12) tanh "
        "conv(80,1,groups=2) tanh conv(160,2,groups=all) avgpool(all)",
        (3, 9, 10), loss=REGRESSION,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_training_matches_the_reference(name):
    check_training(CASES[name], guarded=True)


def test_the_cases_select_each_level_of_strassen():
    assert Strassen.select(49, 352, 288).level_count == 1
    assert Strassen.select(130, 256, 320).level_count == 2


@pytest.mark.parametrize("name", CASES)
def test_weights_are_independent_of_worker_count_and_register_count(name):
    digests = set()
    for options in ({}, {"worker_count": 2, "core_count": 7}, {"target": WIDE_TARGET}):
        with start_engine(CASES[name], **options) as engine:
            engine.train(0, seconds=0)
            digests.add(compute_digest(engine.read_weights()))
    assert len(digests) == 1
