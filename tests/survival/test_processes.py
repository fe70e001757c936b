import contextlib
import json
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import partrain
from tests.survival.processes import (
    TrainerProcess,
    assert_matches_uninterrupted_run,
    build_command,
    has_exited,
    read_progress,
    wait_until,
)
from tests.training import tiny


def test_weights_do_not_depend_on_the_worker_count(start_trainer, tmp_path):
    options = {"epochs": 3, "schedule": "one-cycle", "batch_size": 128, "json": True}
    results = [
        start_trainer(run=tmp_path / str(workers), workers=workers, **options).read_results()
        for workers in (1, 2, 3, 8)
    ]
    assert [result["workers"] for result in results] == [1, 2, 3, 8]
    assert len({result["weights_sha256"] for result in results}) == 1
    assert {sum(result["worker_records"]) for result in results} == {3 * 408}


def test_sigkill_leaves_no_process_and_run_resumes_with_another_worker_count(start_trainer, run_directory, data):
    trainer = start_trainer(workers=3, checkpoint_every=0.02).wait_for_all_workers()
    descendants, workers = trainer.get_descendants(), trainer.get_workers()
    workers[0].suspend()
    trainer.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, workers)), timeout_seconds=2)
    wait_until(lambda: all(map(has_exited, descendants)))

    saved_step = read_progress(run_directory).step
    with TrainerProcess(build_command(resume=run_directory, workers=2), run_directory) as resumed:
        resumed.wait_for_all_workers().stop()
    assert read_progress(run_directory).step > saved_step > 0
    assert_matches_uninterrupted_run(run_directory, data)


@pytest.mark.skipif(not Path("/dev/shm").exists(), reason="There is no /dev/shm to look in.")
def test_killed_process_group_leaves_no_shared_memory_file(start_trainer):
    trainer = start_trainer(workers=2).wait_for_all_workers()
    mapped = {Path(region.path) for region in psutil.Process(trainer.pid).memory_maps()}
    trainer.send_signal(signal.SIGKILL, group=True)
    trainer.wait()
    assert not [path for path in mapped if path.is_relative_to("/dev/shm") and path.exists()]
    assert not list(Path("/dev/shm").glob(f"*-{trainer.pid}-*"))


def test_repeatedly_killed_worker_is_replaced(start_trainer, run_directory, data):
    trainer = start_trainer(workers=2)
    for kill_count in (1, 2, 3):
        trainer.wait_for_all_workers().get_workers()[0].kill()
        wait_until(lambda kill_count=kill_count: trainer.stderr_text.count("was restarted") == kill_count)
    trainer.wait_for_all_workers().stop()
    assert_matches_uninterrupted_run(run_directory, data)


def test_stopped_worker_is_replaced(start_trainer, run_directory, data):
    trainer = start_trainer(workers=2).wait_for_all_workers()
    (worker,) = trainer.get_workers()
    worker.suspend()
    wait_until(lambda: has_exited(worker))
    trainer.wait_for_all_workers().stop()
    assert_matches_uninterrupted_run(run_directory, data)


def test_worker_is_replaced_when_its_work_item_times_out(start_trainer, run_directory, tmp_path):
    """A stop that the master cannot detect simulates CPU starvation. It matters only during a work item."""
    script = (
        "import os, runpy, sys, partrain_workers.executor as executor\n"
        "os.WSTOPPED, executor.WORK_ITEM_TIMEOUT_SECONDS, sys.argv[1:] = 0, 0.3, sys.argv[4:]\n"
        "runpy.run_module('partrain', run_name='__main__')"
    )
    # Work items are longer than a time slice, so the worker is usually inside one, even on a single core.
    x, y = tiny.create_samples(90)
    np.savez(data := tmp_path / "large.npz", x=np.tile(x, (1, 6, 6)), y=y)
    model = "conv(8,21) avgpool(all) dense(classes)"
    trainer = start_trainer(
        prefix=[sys.executable, "-c", script], workers=2, data=data, model=model
    ).wait_for_all_workers()

    def suspend_worker():
        with contextlib.suppress(psutil.NoSuchProcess, ValueError):
            (worker,) = trainer.get_workers()
            worker.suspend()
            stderr_line_count = trainer.stderr_line_count
            wait_until(lambda: trainer.stderr_line_count > stderr_line_count + 2 or "timed out" in trainer.stderr_text)
            worker.resume()
        return "timed out. It was restarted" in trainer.stderr_text

    wait_until(lambda: trainer.wait_for_all_workers() and suspend_worker())
    trainer.wait_for_all_workers().stop()
    assert_matches_uninterrupted_run(run_directory, data, model=model)


def test_suspending_the_process_group_replaces_no_worker(start_trainer, run_directory, data):
    trainer = start_trainer(workers=2).wait_for_all_workers()
    workers = trainer.get_workers()
    trainer.send_signal(signal.SIGSTOP, group=True)
    time.sleep(4)
    trainer.send_signal(signal.SIGCONT, group=True)
    assert trainer.wait_for_all_workers().get_workers() == workers
    trainer.stop()
    assert_matches_uninterrupted_run(run_directory, data)


def test_consecutive_worker_failures_end_the_run_with_a_checkpoint(start_trainer, run_directory, data):
    trainer = start_trainer(workers=2).wait_for_all_workers()

    def kill_workers():
        for worker in trainer.get_workers():
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        return trainer.process.poll() is not None

    wait_until(kill_workers)
    assert trainer.wait() == 1
    assert "--resume" in trainer.stderr_text
    assert read_progress(run_directory).step > 0
    assert_matches_uninterrupted_run(run_directory, data)


def test_the_same_command_starts_resumes_and_reports_a_finished_run(start_trainer, run_directory, data):
    options = {"auto_resume": True, "checkpoint_every": 0, "epochs": 10, "schedule": "one-cycle", "json": True}
    killed = start_trainer(**options)
    wait_until((run_directory / "previous.h5").exists)
    killed.send_signal(signal.SIGKILL)
    killed.wait()
    resumed, repeated = start_trainer(**options | {"checkpoint_every": 30}).read_results(), start_trainer(**options)
    assert repeated.read_results()["weights_sha256"] == resumed["weights_sha256"]
    assert "already finished" in repeated.stderr_text
    assert tiny.read_outcome(run_directory) == tiny.read_outcome(
        tiny.train_model(data, run=run_directory.with_name("uninterrupted"), epochs=10).path
    )


def test_concurrent_runs_get_distinct_directories(start_trainer):
    trainers = [start_trainer(run=None, epochs=0, json=True) for _ in range(3)]
    assert {trainer.read_results()["run"] for trainer in trainers} == {f"runs/bands-{index}" for index in (1, 2, 3)}


def test_second_trainer_is_refused_naming_the_first(start_trainer, run_directory, data):
    first = start_trainer().wait_for_progress()
    for options in ({"resume": run_directory}, {"run": run_directory}, {"run": run_directory, "auto_resume": True}):
        with pytest.raises(partrain.InputError, match=f"process {first.pid}"):
            tiny.train_model(data, **options)
    assert json.loads((run_directory / "status.json").read_text())["pid"] == first.pid
    first.wait_for_progress().stop()
