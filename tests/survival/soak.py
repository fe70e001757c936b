"""Kills the master or a worker at seeded random moments, and compares each run's end with the uninterrupted run's.

python -m tests.survival.soak [--moments 300] [--seed 0]
"""

import argparse
import contextlib
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from partrain.store.run_directory import RunDirectory
from tests.survival.processes import TrainerProcess, build_command, has_exited, read_progress, wait_until
from tests.training import tiny

EPOCHS = 1000
WORKER, MASTER, GROUP = "a worker", "the master", "the whole group"


def has_started(trainer):
    status = RunDirectory(trainer.run_directory).read_status()
    return trainer.process.poll() is not None or (status and status.pid == trainer.pid)


def kill_random_target(trainer, rng):
    """After a random delay, kill a random target and return its name. Return None if the trainer has exited."""
    time.sleep(rng.uniform(0, 0.6))
    target = rng.choices([WORKER, MASTER, GROUP], [6, 2, 1])[0]
    workers = trainer.get_workers()
    if trainer.process.poll() is not None:
        return None
    if target == WORKER and workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            rng.choice(workers).kill()
        return WORKER
    trainer.send_signal(signal.SIGKILL, group=target == GROUP)
    wait_until(lambda: all(map(has_exited, workers)), timeout_seconds=2)
    trainer.wait()
    return GROUP if target == GROUP else MASTER


def train_with_kills(options, max_kill_count, rng):
    """Rerun one command, as a scheduler would, until the run finishes. Return the kill count for each target."""
    run_directory, kill_counts = options["run"], Counter()
    while True:
        # Saving this often puts many of the kills inside a save.
        checkpoint_seconds = rng.choice([0.01, 0.1]) if kill_counts.total() < max_kill_count else 30
        arguments = build_command(
            **options, auto_resume=True, workers=rng.choice([2, 3]), checkpoint_every=checkpoint_seconds
        )
        with TrainerProcess(arguments, run_directory) as trainer:
            # The rest of the time, the first kill comes while the run is still starting.
            if rng.random() < 0.8:
                wait_until(lambda: has_started(trainer))
            while kill_counts.total() < max_kill_count and (target := kill_random_target(trainer, rng)):
                kill_counts[target] += 1
            status = trainer.wait(600)
        if status == 0:
            return kill_counts
        # After too many consecutive worker failures, the run saves and exits with status 1.
        assert status == -signal.SIGKILL or (status == 1 and "--resume" in trainer.stderr_text), trainer.stderr_text
        if (run_directory / "checkpoint.h5").exists():
            assert read_progress(run_directory).step <= EPOCHS * tiny.STEPS_PER_EPOCH
            assert tiny.read_metrics(run_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--moments", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kill_counts, run_count, start_time = random.Random(arguments.seed), Counter(), 0, time.monotonic()
    temporary_directory = Path(tempfile.mkdtemp(prefix="partrain-soak-"))
    options = tiny.OPTIONS | {"data": tiny.save_dataset(temporary_directory / "bands.npz"), "epochs": EPOCHS}
    with TrainerProcess(
        build_command(**options, run=temporary_directory / "uninterrupted", workers=1, json=True)
    ) as trainer:
        trainer.read_results()
    expected = tiny.read_outcome(temporary_directory / "uninterrupted")
    while kill_counts.total() < arguments.moments:
        run_count += 1
        run_directory = temporary_directory / f"run-{run_count}"
        kill_counts += train_with_kills(options | {"run": run_directory}, arguments.moments - kill_counts.total(), rng)
        if tiny.read_outcome(run_directory) != expected or list(run_directory.glob("*.tmp")):
            sys.exit(f"{run_directory} differs from {temporary_directory / 'uninterrupted'}.")
        print(
            f"run {run_count} matches the uninterrupted run; {kill_counts.total()} kills so far",
            flush=True,
        )
    shutil.rmtree(temporary_directory)
    summary = ", ".join(f"{target} {count}" for target, count in kill_counts.most_common())
    seconds = time.monotonic() - start_time
    print(f"{kill_counts.total()} kills ({summary}) in {run_count} runs and {seconds:.0f} s: none differs")


if __name__ == "__main__":
    main()
