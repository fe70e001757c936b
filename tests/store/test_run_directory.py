"""Saves under kills, full disks, readers, renames and deletions, with real processes, files and signals."""

import errno
import fcntl
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import h5py
import pytest

from partrain.store import format_2
from partrain.store.history import EpochMetrics
from partrain.store.run_directory import RunDirectory, is_in_own_run_directory, read_checkpoint
from partrain.store.status import RunStatus
from tests.store.samples import (
    SHAPE,
    assert_same,
    count_epochs,
    create_checkpoint,
    limit_file_size,
    list_names,
    save_run,
)

ROOT = Path(__file__).parents[2]
FILES = {".lock", "checkpoint.h5", "previous.h5", "best.h5", "metrics.h5"}
STATUS = RunStatus(
    run="r", model="dense(3)", shape=SHAPE, steps_per_epoch=2, epochs=3, history=(EpochMetrics(1.0, None, 2.0),)
)

# Saves epoch 3 in successive copies of a run directory, and is killed one system call later each time.
KILLED_SAVES_SCRIPT = """
import io, itertools, os, shutil, signal, sys
from tests.store.samples import create_checkpoint, save_run

def kill_after(call_count):
    counter = itertools.count()
    def count_call(frame, event, function):
        if event == "c_return" and (
            function.__name__ in ("open", "link", "replace", "unlink", "fsync")
            or isinstance(function.__self__, io.BufferedWriter)
        ) and next(counter) == call_count:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(count_call)

original = save_run(sys.argv[1] + "/original", *(create_checkpoint(epochs=count, best=True) for count in (1, 2)))
checkpoint = create_checkpoint(epochs=3, best=True)
for call_count in itertools.count():
    directory = shutil.copytree(original, f"{sys.argv[1]}/killed-{call_count}")
    if os.fork() == 0:
        kill_after(call_count)
        save_run(directory, checkpoint)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_kill_at_any_point_of_a_save_leaves_complete_files(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_SAVES_SCRIPT, tmp_path], cwd=ROOT, check=True)
    outcomes, temporary_file_count = set(), 0
    for directory in tmp_path.glob("killed-*"):
        epoch_count = count_epochs(directory / "checkpoint.h5")
        assert_same(read_checkpoint(directory / "checkpoint.h5"), create_checkpoint(epochs=epoch_count, best=True))
        with h5py.File(directory / "metrics.h5") as metrics:
            assert len(metrics["epochs/seconds"]) >= epoch_count <= count_epochs(directory / "best.h5")
        outcomes.add((count_epochs(directory / "previous.h5"), epoch_count))
        temporary_file_count += len(list_names(directory) - FILES)
        with RunDirectory(directory).lock():
            assert list_names(directory) == FILES
    assert outcomes == {(1, 2), (1, 3), (2, 3)}
    assert temporary_file_count


def test_full_disk_keeps_the_last_save_and_a_later_save_succeeds(tmp_path):
    save_run(tmp_path, create_checkpoint(epochs=1, best=True), create_checkpoint(epochs=2, best=True))
    with RunDirectory(tmp_path).lock() as run_directory:
        expected = read_files(tmp_path)
        for byte_count in (0, 100, 20_000):
            with limit_file_size(byte_count), pytest.raises(OSError):
                run_directory.save(create_checkpoint(epochs=3, best=True))
            assert read_files(tmp_path) == expected
        run_directory.save(create_checkpoint(epochs=4, best=True))
    assert (count_epochs(tmp_path / "previous.h5"), count_epochs(tmp_path / "checkpoint.h5")) == (2, 4)


def test_full_disk_does_not_fail_lock_or_publish(tmp_path):
    with limit_file_size(0), RunDirectory(tmp_path).lock() as run_directory:
        run_directory.write_status(STATUS)
    assert list_names(tmp_path) == {".lock"}


def test_readers_do_not_block_saves_and_keep_the_version_they_opened(tmp_path):
    save_run(tmp_path, create_checkpoint(epochs=1))
    with h5py.File(tmp_path / "checkpoint.h5") as checkpoint, h5py.File(tmp_path / "metrics.h5") as metrics:
        save_run(tmp_path, create_checkpoint(epochs=2), create_checkpoint(epochs=3))
        assert (checkpoint["layers/0/kernel"][:] == create_checkpoint(epochs=1).weights["0/kernel"]).all()
        assert len(metrics["epochs/seconds"]) == 1
    assert count_epochs(tmp_path) == 3


def test_damaged_checkpoint_never_replaces_previous(tmp_path):
    save_run(tmp_path, create_checkpoint(epochs=1), create_checkpoint(epochs=2, best=True))
    os.truncate(tmp_path / "checkpoint.h5", 1000)
    save_run(tmp_path, read_checkpoint(tmp_path / "previous.h5"))
    assert count_epochs(tmp_path / "previous.h5") == count_epochs(tmp_path) == 1


def test_previous_is_kept_without_hard_links(tmp_path, monkeypatch):
    def raise_permission_error(*arguments, **keywords):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", raise_permission_error)
    save_run(tmp_path, create_checkpoint(epochs=1), create_checkpoint(epochs=2))
    assert count_epochs(tmp_path / "previous.h5") == 1


def test_save_fully_syncs_the_files_and_then_the_directory(tmp_path, monkeypatch):
    calls = []

    def record_call(descriptor, command):
        calls.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "checkpoint.h5").exists()))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_call)
    save_run(tmp_path, create_checkpoint())
    assert calls == [(51, False, False), (51, False, False), (51, True, True)]


def test_concurrent_runs_get_distinct_directories(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        paths = list(pool.map(lambda _: RunDirectory.create_unique("digits", tmp_path).path, range(64)))
    assert sorted(paths) == sorted(tmp_path / f"digits-{suffix}" for suffix in range(1, 65))


@pytest.mark.parametrize(("name", "expected"), [("../my data", "my-data-1"), ("$(x)\x1b", "x-1"), ("..", "run-1")])
def test_new_directory_name_needs_no_quoting(tmp_path, name, expected):
    assert RunDirectory.create_unique(name, tmp_path).path == tmp_path / expected


@pytest.mark.parametrize(
    ("operations", "expected_name"),
    [
        (["mv a b"], "b"),
        (["rm -r a"], "a-continued-1"),
        (["mkdir trash", "mv a trash", "rm -r trash"], "a-continued-1"),
        (["cp -r a b", "rm -r a"], "a-continued-1"),
    ],
)
def test_saves_never_reach_another_run_under_the_old_name(tmp_path, operations, expected_name):
    with RunDirectory(tmp_path / "a").lock() as run_directory:
        for operation in operations:
            run_directory.save(create_checkpoint(epochs=1, best=True))
            subprocess.run(operation.split(), cwd=tmp_path, check=True)
        expected = read_files(save_run(tmp_path / "a", create_checkpoint(epochs=5, best=True)))
        run_directory.write_status(STATUS)
        run_directory.save(create_checkpoint(epochs=2))
        run_directory.save(create_checkpoint(epochs=3))
        run_directory.write_status(STATUS)
        assert run_directory.read_status() == STATUS
    assert run_directory.path == tmp_path / expected_name
    assert (count_epochs(run_directory.path / "previous.h5"), count_epochs(run_directory.path)) == (2, 3)
    assert read_files(tmp_path / "a") == expected


def test_deletion_during_a_save_continues_in_a_new_directory(tmp_path, monkeypatch):
    def delete_and_encode(checkpoint):
        monkeypatch.undo()
        shutil.rmtree(tmp_path / "runs")
        return format_2.encode_checkpoint(checkpoint)

    monkeypatch.setattr(format_2, "encode_checkpoint", delete_and_encode)
    save_run(tmp_path / "runs/a", create_checkpoint(epochs=3))
    assert count_epochs(tmp_path / "runs/a-continued-1") == 3


def test_saves_are_independent_of_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "other/run").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with RunDirectory("run").lock() as run_directory:
        assert run_directory.path == Path("run")
        monkeypatch.chdir("other")
        run_directory.save(create_checkpoint())
        assert run_directory.path == tmp_path / "run"
    assert (count_epochs(tmp_path / "run"), list_names(tmp_path / "other/run")) == (2, set())


def test_trainer_that_lost_its_lock_file_leaves_the_directory_to_the_next(tmp_path):
    with RunDirectory(tmp_path / "a").lock() as run_directory:
        (tmp_path / "a/.lock").unlink()
        save_run(tmp_path / "a", create_checkpoint(epochs=5))
        run_directory.save(create_checkpoint(epochs=1))
    assert (count_epochs(tmp_path / "a"), count_epochs(run_directory.path)) == (5, 1)


def test_files_of_a_run_are_in_their_own_directory_even_if_one_is_damaged(tmp_path):
    later = create_checkpoint(epochs=2, best=True)
    save_run(tmp_path, create_checkpoint(epochs=1), replace(later, settings=later.settings | {"epochs": 20}))
    assert all(is_in_own_run_directory(tmp_path / name) for name in ("", "checkpoint.h5", "previous.h5"))
    os.truncate(tmp_path / "checkpoint.h5", 1000)
    assert is_in_own_run_directory(tmp_path / "previous.h5")


@pytest.mark.parametrize("name", ["checkpoint.h5", "previous.h5", "symbols.h5"])
@pytest.mark.parametrize("difference", ["data", "settings", "history"])
def test_foreign_checkpoint_is_not_in_its_own_directory(tmp_path, name, difference):
    foreign = create_checkpoint()
    if difference == "data":
        foreign = replace(foreign, fingerprint="4567")
    elif difference == "settings":
        foreign.settings["lr"] = 0.1
    else:
        foreign.history.epochs[0] = EpochMetrics(0.125, 0.5, 1.0)
    save_run(tmp_path / "models", create_checkpoint(epochs=1), create_checkpoint())
    shutil.copy(save_run(tmp_path / "foreign", foreign) / "checkpoint.h5", tmp_path / "models" / name)
    assert not is_in_own_run_directory(tmp_path / "models" / name)


def test_checkpoint_beside_another_programs_hdf5_file_is_not_in_its_own_directory(tmp_path):
    h5py.File(save_run(tmp_path, create_checkpoint()) / "best.h5", "w").close()
    assert not is_in_own_run_directory(tmp_path / "checkpoint.h5")


@pytest.mark.parametrize(
    ("state", "age", "expected"), [("running", 0, "running"), ("running", 600, "dead"), ("finished", 600, "finished")]
)
def test_state_of_a_remote_trainer_depends_on_the_age_of_its_status(tmp_path, state, age, expected):
    status = replace(STATUS, state=state, host="remote", written_at=time.time() - age)
    with RunDirectory(tmp_path).lock() as run_directory:
        run_directory.write_status(status)
    assert json.loads((tmp_path / "status.json").read_text())["format_version"] == 2
    assert RunDirectory(tmp_path).read_status() == replace(status, state=expected)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"run": 1}', '{"format_version": 2}'])
def test_invalid_status_is_none(tmp_path, text):
    (tmp_path / "status.json").write_text(text)
    assert RunDirectory(tmp_path).read_status() is None
