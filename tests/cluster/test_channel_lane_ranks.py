"""With channel lanes a rank has whole leaves of eight samples, and Winograd's sums are inverted after the exchange."""

import partrain
from tests.cluster.jobs import Job, needs_mpi
from tests.finetuning.samples import RECIPE, write_model, write_photos
from tests.survival.processes import build_command

pytestmark = needs_mpi


def test_weights_are_independent_of_rank_count_with_a_short_last_leaf(tmp_path):
    options = RECIPE | {"model": write_model(tmp_path / "model"), "freeze": "none", "shape": "3x160x160"}
    options |= {"data": write_photos(tmp_path / "photos"), "batch_size": 27, "epochs": 1, "workers": 1}
    expected = partrain.train(**options, run=tmp_path / "single").results
    with Job([build_command(**options, run=tmp_path / "ranks", mpi=True, json=True)] * 3) as job:
        results = job.read_results()
    assert results["weights_sha256"] == expected["weights_sha256"]
    assert results["rank_records"][2] == 3
