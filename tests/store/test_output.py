"""Writing --output files, and refusing those that would overwrite an input."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from partrain.errors import InputError
from partrain.store.files import write_output
from partrain.store.output_paths import validate_output_paths
from tests.store.samples import create_checkpoint, limit_file_size, list_names, save_run

INPUTS = ["train.csv", "photos", "missing.npz"]


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/cat").mkdir(parents=True)
    for name in ("train.csv", "old.csv", "original.png", "photos/cat/1.png", "photos/labels.csv", "photos/report.html"):
        Path(name).write_text("content")
    Path("photos/predictions.csv").write_text("record,prediction,confidence\n")
    Path("photos/cat/2.png").symlink_to("../../original.png")
    Path("photos/cat/cycle").symlink_to("..")
    Path("symlink.csv").symlink_to("train.csv")
    Path("hardlink.csv").hardlink_to("train.csv")
    Path("hardlink.dat").hardlink_to("photos/cat/1.png")
    shutil.copy(save_run(Path("run"), create_checkpoint()) / "checkpoint.h5", "model.bin")


@pytest.mark.parametrize(
    "name",
    [
        *("train.csv", "photos/../train.csv", "symlink.csv", "hardlink.csv"),
        *("photos/cat/1.png", "photos/cat/new.png", "photos/labels.csv", "original.png", "hardlink.dat"),
        *("model.bin", "run/checkpoint.h5", "run/best.h5", "run/metrics.h5", "run/.lock"),
    ],
)
def test_output_that_is_an_input_or_a_run_file_is_refused(project_directory, name):
    with pytest.raises(InputError, match=f"--output {name} "):
        validate_output_paths([Path("new.csv"), Path(name)], INPUTS)


@pytest.mark.parametrize(
    "name", ["new.csv", "old.csv", "photos/new.csv", "photos/predictions.csv", "photos/report.html", "run/model.onnx"]
)
def test_new_file_or_earlier_result_is_written(project_directory, name):
    validate_output_paths([Path(name)], INPUTS)
    write_output(Path(name), [b"rows"])
    assert Path(name).read_bytes() == b"rows"


def test_descriptor_that_is_redirected_to_an_input_is_refused(project_directory):
    with Path("train.csv").open("a") as file, pytest.raises(InputError, match=r"train\.csv"):
        validate_output_paths([Path(f"/dev/fd/{file.fileno()}")], INPUTS)


def test_failed_write_keeps_the_existing_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")
    with limit_file_size(5), pytest.raises(InputError, match="Cannot write"):
        write_output(path, [b"more than five bytes"])
    assert (list_names(tmp_path), path.read_text()) == ({"out.csv"}, "old")


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_existing_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "out.csv").write_text("old")
    path.chmod(mode)
    write_output(path, [b"new"])
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (mode, "new")


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link"])
def test_stdout_is_appended_to(tmp_path, name):
    (tmp_path / "link").symlink_to("/dev/stdout")
    (path := tmp_path / "all.csv").write_text("earlier\n")
    script = (
        "import pathlib, sys; from partrain.store.files import write_output;"
        "print('before'); write_output(pathlib.Path(sys.argv[1]), [b'rows\\n']); print('after')"
    )
    with path.open("a") as file:
        subprocess.run([sys.executable, "-c", script, tmp_path / name], stdout=file, check=True)
    assert path.read_text() == "earlier\nbefore\nrows\nafter\n"


def test_output_is_written_through_a_fifo_or_a_symbolic_link(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "fifo").read_bytes)
        write_output(tmp_path / "fifo", [b"rows"])
        assert received.result() == b"rows"
    (tmp_path / "link").symlink_to("target")
    write_output(tmp_path / "link", [b"rows"])
    assert (tmp_path / "target").read_bytes() == b"rows"
