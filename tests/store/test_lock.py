"""One trainer per run directory, with and without flock. The processes and signals are real."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from partrain.errors import InputError
from partrain.store import lock
from partrain.store.run_directory import RunDirectory
from tests.store.samples import count_epochs, create_checkpoint, list_names, save_run

# Locks the directory argv[1] until stdin closes. flock fails with errno argv[2] unless that is 0.
TRAINER_SCRIPT = """
import fcntl, os, sys
from partrain.store.run_directory import RunDirectory
from partrain.store.status import RunStatus

def fail_flock(*arguments):
    raise OSError(int(sys.argv[2]), "flock failed")

if int(sys.argv[2]):
    fcntl.flock = fail_flock
with RunDirectory(sys.argv[1]).lock() as run_directory:
    run_directory.write_status(RunStatus(run="r", model="dense(3)", shape=(1, 8, 8), steps_per_epoch=2, epochs=3))
    if "--fork" not in sys.argv or os.fork() == 0:
        print(flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def start_trainer(path, flock_errno=0, *flags):
    command = [sys.executable, "-c", TRAINER_SCRIPT, path, str(flock_errno), *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def disable_flock(monkeypatch, flock_errno=errno.ENOLCK):
    def fail_flock(*arguments):
        raise OSError(flock_errno, "flock failed")

    if flock_errno:
        monkeypatch.setattr(fcntl, "flock", fail_flock)


@pytest.mark.parametrize(
    ("first_errno", "second_errno"),
    [(0, 0), (errno.ENOLCK, errno.ENOLCK), (0, errno.EACCES), (errno.ENOSYS, 0)],
)
def test_second_trainer_is_refused_until_the_first_is_killed(tmp_path, monkeypatch, first_errno, second_errno):
    path = tmp_path / "run"
    disable_flock(monkeypatch, second_errno)
    with start_trainer(path, first_errno) as trainer:
        trainer.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match=f"process {trainer.pid} on "):
            save_run(path, create_checkpoint())
        assert RunDirectory(path).read_status().state == "running"
        assert count_epochs(save_run(shutil.copytree(path, tmp_path / "copy"), create_checkpoint())) == 2
    assert RunDirectory(path).read_status().state == "dead"
    assert count_epochs(save_run(path, create_checkpoint())) == 2
    assert list_names(path) == {".lock", "status.json", "checkpoint.h5", "metrics.h5"}


@pytest.mark.parametrize("flock_errno", [0, errno.ENOLCK])
def test_concurrent_trainers_in_one_process_never_overlap(tmp_path, monkeypatch, flock_errno):
    def count_holders(index):
        with contextlib.suppress(InputError), RunDirectory(tmp_path).lock():
            holders.add(index)
            time.sleep(0.02)
            holder_count = len(holders)
            holders.remove(index)
            return holder_count
        return 0

    holders = set()
    disable_flock(monkeypatch, flock_errno)
    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(count_holders, range(24))) == 1


def test_forked_child_does_not_keep_the_lock_of_a_killed_trainer(tmp_path):
    with start_trainer(tmp_path, 0, "--fork") as trainer:
        assert lock.is_locked(tmp_path)
        trainer.kill()
        trainer.wait()
        assert count_epochs(save_run(tmp_path, create_checkpoint())) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_that_exits_the_block_does_not_release_the_lock(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(RunDirectory(tmp_path).lock())
        if (pid := os.fork()) == 0:
            try:
                stack.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        assert lock.is_locked(tmp_path)


def test_remote_claim_expires_without_heartbeats_and_its_owner_relocates(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 0.3)
    with RunDirectory(tmp_path / "a").lock() as remote:
        monkeypatch.setattr(socket, "gethostname", lambda: "second-host")
        save_run(tmp_path / "a", create_checkpoint(epochs=5))
        remote.save(create_checkpoint(epochs=1))
    assert (count_epochs(tmp_path / "a"), count_epochs(remote.path)) == (5, 1)


def test_remote_claim_with_heartbeats_is_refused(tmp_path, monkeypatch):
    disable_flock(monkeypatch)
    with RunDirectory(tmp_path).lock() as remote, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(socket, "gethostname", lambda: "second-host")
        attempt = pool.submit(save_run, tmp_path, create_checkpoint())
        while not attempt.done():
            remote.save(create_checkpoint())
        with pytest.raises(InputError, match=f"process {os.getpid()} on "):
            attempt.result()


def test_lock_does_not_write_through_a_symbolic_link(tmp_path):
    (tmp_path / "document").write_text("original")
    (tmp_path / ".lock").symlink_to("document")
    with pytest.raises(InputError):
        save_run(tmp_path, create_checkpoint())
    assert (tmp_path / "document").read_text() == "original"
