"""One image runs with channel lanes, and gets the bits that it has in a batch with sample lanes."""

import pytest

from partrain.engine.sample_runner import select_sample_graph
from partrain.kernels.layouts import CHANNEL_LANES
from tests.kernels.cases import CASES
from tests.kernels.checks import check_one_image


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.loss.is_dense])
def test_one_image_has_the_bits_of_its_batch(name):
    check_one_image(CASES[name], guarded=True)


def test_one_image_runs_with_channel_lanes():
    assert select_sample_graph(CASES["lenet"].graph).layout == CHANNEL_LANES
