"""Workers start under closed descriptors, low limits and signals, or the run fails with one line."""

import re
import signal
import sys
import time

import numpy as np
import pytest

from tests.survival.processes import assert_matches_uninterrupted_run, has_exited, read_progress, wait_until
from tests.training import tiny


def build_shell_prefix(script):
    """Return a command prefix that runs the shell `script`, in which "$@" is the command."""
    return ["sh", "-c", script, "sh"]


@pytest.mark.parametrize("redirections", ["2>&-", ">&-", "<&-", "<&- >&- 2>&-"])
def test_two_workers_train_with_closed_standard_descriptors(start_trainer, run_directory, data, redirections):
    trainer = start_trainer(prefix=build_shell_prefix(f'exec "$@" {redirections}'), workers=2)
    trainer.wait_for_all_workers().send_signal(signal.SIGTERM)
    assert trainer.wait() == 143
    assert read_progress(run_directory).step > 0
    assert "Worker" not in trainer.stderr_text
    assert_matches_uninterrupted_run(run_directory, data)


def test_json_is_the_only_output_when_stderr_is_closed(start_trainer):
    trainer = start_trainer(prefix=build_shell_prefix('exec "$@" 2>&-'), workers=2, epochs=1, json=True)
    assert trainer.read_results()["workers"] == 2


@pytest.mark.parametrize("descriptor_limit", [6, 8, 10, 12, 16])
def test_descriptor_limit_is_reported_in_one_line(start_trainer, descriptor_limit):
    prefix = build_shell_prefix(f'ulimit -n {descriptor_limit} && exec "$@"')
    trainer = start_trainer(prefix=prefix, workers=8, batch_size=128, epochs=1, json=True)
    # The status is 2 if the data file is the first that cannot be opened.
    assert trainer.wait() in (1, 2)
    assert trainer.stderr_text.count("Too many open files") == 1, trainer.stderr_text
    assert trainer.process.stdout.read() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_model_beyond_ulimit_v_is_refused_with_its_required_size(start_trainer, run_directory, tmp_path):
    x, y = tiny.create_samples(90)
    np.savez(tmp_path / "small.npz", x=x, y=y)
    prefix = build_shell_prefix('ulimit -v 3000000 && exec "$@"')
    trainer = start_trainer(prefix=prefix, data="small.npz", model="dense(12000) dense(12000) dense(classes)")
    assert trainer.wait() == 2
    assert re.search(r"[\d.]+ GiB of memory", trainer.stderr_text), trainer.stderr_text
    assert not run_directory.exists()


@pytest.mark.parametrize("delay_seconds", [0, 0.01, 0.05])
def test_sigint_while_workers_start_gives_one_line_and_leaves_no_process(start_trainer, delay_seconds):
    trainer = start_trainer(workers=8, batch_size=128, json=True)
    wait_until(trainer.get_descendants)
    time.sleep(delay_seconds)
    descendants = trainer.get_descendants()
    trainer.send_signal(signal.SIGINT, group=True)
    assert trainer.wait() == 130
    assert trainer.stderr_text.count("Stopped by SIGINT") == 1
    assert trainer.process.stdout.read() == ""
    wait_until(lambda: all(map(has_exited, descendants)), timeout_seconds=10)
