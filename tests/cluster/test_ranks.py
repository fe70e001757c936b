"""An MPI job with any number of ranks gives the results of a single process."""

import os
import signal
import sys

import pytest

from partrain_workers import system
from tests.cluster.jobs import Job, build_rank_command, needs_mpi
from tests.survival.processes import (
    ENDLESS_OPTIONS,
    assert_matches_uninterrupted_run,
    build_command,
    read_progress,
    wait_until,
)
from tests.training import tiny

pytestmark = needs_mpi


@pytest.mark.parametrize(
    ("ranks", "sample_counts"),
    # Of six batches of four groups, and one of 24 records.
    [(1, [408]), (2, [216, 192]), (3, [216, 96, 96]), (5, [112, 104, 96, 96, 0])],
)
def test_weights_and_metrics_do_not_depend_on_the_ranks(ranks, sample_counts, data, run_directory, single_process_run):
    with Job([build_rank_command(data, run_directory, json=True, workers=None)] * ranks) as job:
        results = job.read_results()
    assert results["weights_sha256"] == single_process_run.results["weights_sha256"]
    assert tiny.read_outcome(run_directory) == tiny.read_outcome(single_process_run.path)
    assert results["rank_records"] == [2 * sample_count for sample_count in sample_counts]
    assert results["workers"] <= max(ranks, system.count_cores())


def test_rank_sends_at_most_twice_the_model_a_step(data, run_directory):
    """This model is large enough to be exchanged in slices."""
    options = {"model": "dense(256) relu dense(classes)", "augment": None, "epochs": 1}
    with Job([build_rank_command(data, run_directory, json=True, **options)] * 4) as job:
        results = job.read_results()
    model_bytes = 4 * (12 * 12 * 256 + 256 + 256 * 3 + 3)
    assert 1.5 * model_bytes <= results["exchange_bytes"] / results["steps"] <= 2 * model_bytes
    single = tiny.train_model(data, run=run_directory.with_name("single"), **options)
    assert results["weights_sha256"] == single.results["weights_sha256"]


def test_killed_rank_ends_the_job_and_run_resumes_with_another_rank_count(data, run_directory):
    with Job(
        [build_rank_command(data, run_directory, **ENDLESS_OPTIONS, checkpoint_every=0.01)] * 2, run_directory
    ) as job:
        wait_until(lambda: (status := job.read_status()) and status.saved_step)
        assert job.wait_for_exit_after(job.get_rank_process(1).kill) != 0
    saved = read_progress(run_directory)
    epochs = saved.step // saved.steps_per_epoch + 1
    with Job([build_command(resume=run_directory, mpi=True, workers=1, epochs=epochs, json=True)] * 3) as job:
        assert job.read_results()["steps"] == epochs * tiny.STEPS_PER_EPOCH
    assert_matches_uninterrupted_run(run_directory, data)


@pytest.mark.parametrize("receivers", [[0, 1], [1]], ids=["every rank", "one rank"])
def test_sigterm_saves_a_checkpoint_that_resumes_without_mpi(receivers, data, run_directory):
    with Job([build_rank_command(data, run_directory, **ENDLESS_OPTIONS)] * 2, run_directory) as job:
        observed_status = job.wait_for_progress().read_status()
        assert len(observed_status.rank_records) == 2 and observed_status.exchange_seconds > 0
        ranks = [job.get_rank_process(rank_index) for rank_index in receivers]
        assert job.wait_for_exit_after(lambda: [rank.send_signal(signal.SIGTERM) for rank in ranks]) == 143
    assert job.stderr_text.count("Stopped by SIGTERM") == 1
    assert "mpiexec -n 2 python -m partrain --mpi --resume" in job.stderr_text
    assert read_progress(run_directory).step >= observed_status.step
    assert_matches_uninterrupted_run(run_directory, data)


def test_rank_with_another_option_is_named(data, run_directory):
    with Job([build_rank_command(data, run_directory, seed=seed) for seed in (0, 7, 0)]) as job:
        assert job.wait() == 2
    assert job.stderr_text.count("The ranks disagree on --seed: rank 1 on") == 1
    assert not run_directory.exists()


def test_rank_with_other_data_is_named(data, run_directory, tmp_path):
    with Job(
        [build_rank_command(path, run_directory) for path in (data, tiny.save_dataset(tmp_path / "other.npz", seed=1))]
    ) as job:
        assert job.wait() == 2
    assert job.stderr_text.count("The ranks disagree on the data: rank 1 on") == 1


def test_error_on_one_rank_ends_the_job_with_one_message(data, run_directory, tmp_path):
    with Job([build_rank_command(path, run_directory) for path in (data, tmp_path / "absent.npz")]) as job:
        assert job.wait() != 0
    (message,) = (line for line in job.stderr_text.splitlines() if "absent.npz" in line)
    assert "Rank 1 on " in message
    assert not run_directory.exists()


def test_several_ranks_without_the_option_are_refused(data, run_directory):
    with Job([build_rank_command(data, run_directory, mpi=None)] * 2) as job:
        assert job.wait() == 2
    assert "This is one of 2 ranks" in job.stderr_text and "Add --mpi" in job.stderr_text
    assert not run_directory.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds processes to cores")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_ranks_of_a_host_divide_all_its_cores(ranks):
    """By default, Open MPI binds each rank to a single core."""
    script = (
        "import os; from partrain_workers.ranks import Ranks; ranks = Ranks.world();"
        "cores = ranks.gather(sorted(os.sched_getaffinity(0))); ranks.rank or print(cores)"
    )
    with Job([[sys.executable, "-c", script]] * ranks) as job:
        bound_cores = [core for cores in job.read_results() for core in cores]
    assert set(bound_cores) <= os.sched_getaffinity(0)
    assert len(set(bound_cores)) >= system.count_cores()
    assert len(bound_cores) <= max(ranks, os.process_cpu_count())


def test_missing_mpi_library_gives_an_installation_hint(data, run_directory):
    with Job([build_rank_command(data, run_directory)], MPI4PY_MPIABI="unknown") as job:
        assert job.wait() == 2
    assert "--mpi cannot load MPI" in job.stderr_text and "Install partrain[mpi]" in job.stderr_text
