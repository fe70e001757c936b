import contextlib
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

import partrain
from tests.survival.processes import assert_matches_uninterrupted_run, read_progress, wait_until
from tests.training import tiny


def build_tmpfs_prefix(mount_point, size):
    """Return a command prefix that mounts a private tmpfs of `size` at `mount_point`."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("This system does not let a process have mounts of its own.")
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', mount_point]


def limit_file_size(trainer, size):
    """A limit on the size of files fails writes as a full disk does, and needs no privilege."""
    if not hasattr(psutil.Process, "rlimit"):
        pytest.skip("This system cannot change the limits of a running process.")
    psutil.Process(trainer.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_training_continues_after_write_errors_and_reports_a_failed_final_save(start_trainer, run_directory, data):
    trainer = start_trainer(checkpoint_every=0.05).wait_for_progress()
    limit_file_size(trainer, 1000)
    wait_until(lambda: "Cannot save" in trainer.stderr_text)
    saved_step = read_progress(run_directory).step
    limit_file_size(trainer, resource.RLIM_INFINITY)
    wait_until(lambda: read_progress(run_directory).step > saved_step)

    limit_file_size(trainer, 1000)
    wait_until(lambda: trainer.stderr_text.count("Cannot save") == 2)
    saved_step = read_progress(run_directory).step
    trainer.send_signal(signal.SIGTERM)
    assert trainer.wait() == 1
    assert re.search(f"final save failed.*step {saved_step:,}, is kept", trainer.stderr_text)
    assert (read_progress(run_directory).step, list(run_directory.glob("*.tmp"))) == (saved_step, [])
    assert_matches_uninterrupted_run(run_directory, data)


def test_full_file_system_keeps_the_checkpoint_and_saves_resume_when_space_is_freed(start_trainer, run_directory):
    run_directory.mkdir()
    trainer = start_trainer(prefix=build_tmpfs_prefix(run_directory, "4m"), checkpoint_every=0.05)
    trainer.run_directory = disk = Path(f"/proc/{trainer.pid}/root{run_directory}")
    wait_until((disk / "previous.h5").exists)

    def fill_disk():
        # A save that succeeds frees the files that it replaces.
        with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
            file.write(bytes(2**22))
        return "No space left on device. Training goes on" in trainer.stderr_text

    wait_until(fill_disk)
    saved_step = read_progress(disk).step
    (disk / "filler").unlink()
    wait_until(lambda: read_progress(disk).step > saved_step)
    trainer.stop()
    assert "Saving works again" in trainer.stderr_text


def test_file_system_smaller_than_one_checkpoint_gives_status_1(start_trainer, run_directory):
    run_directory.mkdir()
    trainer = start_trainer(prefix=build_tmpfs_prefix(run_directory, "8k"), epochs=2)
    assert trainer.wait() == 1
    assert "The final save failed: No space left on device. There is no checkpoint" in trainer.stderr_text


def test_dataset_larger_than_dev_shm_trains(start_trainer, tmp_path):
    x, y = tiny.create_samples(130_000)
    np.savez(tmp_path / "large.npz", x=x.astype(np.float32) + 0.5, y=y)
    options = {"data": "large.npz", "test": 0, "validation": 0, "epochs": 1, "workers": 2, "json": True}
    assert (
        start_trainer(prefix=build_tmpfs_prefix("/dev/shm", "64m"), **options).read_results()["train_records"]
        == 130_000
    )


def test_open_readers_keep_their_snapshot_and_do_not_block_saves(start_trainer, run_directory, data):
    trainer = start_trainer(checkpoint_every=0.05).wait_for_progress()
    with h5py.File(run_directory / "checkpoint.h5") as checkpoint, h5py.File(run_directory / "metrics.h5") as metrics:
        kernel, losses = checkpoint["layers/0/kernel"][...], metrics["epochs/train_loss"][...]
        opened_step = read_progress(run_directory).step
        wait_until(lambda: read_progress(run_directory).step > opened_step)
        trainer.stop()
        np.testing.assert_equal(
            (checkpoint["layers/0/kernel"][...], metrics["epochs/train_loss"][...]), (kernel, losses)
        )
    assert_matches_uninterrupted_run(run_directory, data)


def test_divergence_names_the_step_and_keeps_the_last_good_checkpoint(start_trainer, run_directory):
    trainer = start_trainer(model="dense(classes)", loss="mse", optimizer="sgd", lr=5, checkpoint_every=0)
    assert trainer.wait() == 1
    step = int(re.search(r"finite in step (\d+)\. .*lower --lr", trainer.stderr_text)[1])
    saved = partrain.load(run_directory / "checkpoint.h5").checkpoint
    assert 0 < saved.progress.step <= step
    assert all(np.isfinite(tensor).all() for tensor in saved.weights.values())


@pytest.mark.parametrize(
    "options",
    [
        {"model": "dense(1000000) dense(1000000) dense(classes)"},
        {"model": "conv(1000000,1,pad=128) avgpool(all) dense(classes)"},
    ],
)
def test_model_larger_than_memory_is_refused_with_its_required_size(start_trainer, run_directory, options):
    trainer = start_trainer(**options)
    assert trainer.wait() == 2
    assert re.search(r"needs.* [\d,.]+ ?[GT]i?B", trainer.stderr_text), trainer.stderr_text
    assert not run_directory.exists()


def test_names_with_markup_and_escape_codes_stay_text(start_trainer, tmp_path):
    x, y = tiny.create_samples()
    np.savez(tmp_path / "[red]a\x1b[2J.npz", x=x, y=np.array(["[/bold]", "\x1b[31mred", "=1+1"])[y])
    trainer = start_trainer(data="[red]a\x1b[2J.npz", run="[b]run", epochs=1, json=True)
    assert trainer.read_results()["classes"] == ["\x1b[31mred", "=1+1", "[/bold]"]
    assert all(text in trainer.stderr_text for text in ("[/bold]", r"\x1b[31mred", r"[red]a\x1b[2J.npz", "[b]run"))
    assert "\x1b" not in trainer.stderr_text
