import numpy as np
import pytest

from partrain.engine.recipe import SCHEDULES, Recipe
from partrain.ops.optimizers import Sgd
from tests.reference.updates import compute_learning_rate


def compute_rates(schedule, total):
    return Recipe(Sgd(), 0.3, schedule, batch_size=8, epoch_count=total).compute_learning_rates(np.arange(total), 5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("total", [1, 2, 3, 4, 10, 1001])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rates_follow_their_formulas(schedule, total):
    assert compute_rates(schedule, total) == pytest.approx(
        [compute_learning_rate(schedule, 0.3, step, total) for step in range(total)]
    )


@pytest.mark.parametrize("total", [1, 2, 3, 4, 10, 1001])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rates_are_pytorchs(schedule, total):
    torch = pytest.importorskip("torch")
    peer = pytest.importorskip("tests.benchmarks.peers.torch_network")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
    scheduler = peer.create_scheduler({"schedule": schedule}, optimizer, total)
    for rate in compute_rates(schedule, total):
        assert rate == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_each_epoch_takes_every_sample_once_in_an_order_and_with_a_key_of_its_own():
    draws = [(Recipe(Sgd(), 1, "constant", 8, 3, seed), epoch) for seed in range(3) for epoch in range(3)]
    orders = {tuple(recipe.shuffle_samples(epoch, 50)) for recipe, epoch in draws * 2}
    assert len(orders) == len({recipe.compute_epoch_key(epoch) for recipe, epoch in draws * 2}) == 9
    assert all(sorted(order) == list(range(50)) for order in orders)
