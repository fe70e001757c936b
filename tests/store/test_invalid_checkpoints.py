"""A checkpoint that is damaged, of a newer format or invalid is refused with the cause."""

import json
import os
import random
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

from partrain.errors import InputError
from partrain.store.header import HEADER_BYTES
from partrain.store.run_directory import read_checkpoint
from tests.store import fuzzing
from tests.store.samples import create_checkpoint, save_run


@pytest.fixture
def path(tmp_path):
    return save_run(tmp_path, create_checkpoint(epochs=1), create_checkpoint(epochs=2)) / "checkpoint.h5"


def get_read_error(path):
    with pytest.raises(InputError) as error_info:
        read_checkpoint(path)
    return str(error_info.value)


def test_any_flipped_bit_is_refused_and_error_names_previous_checkpoint(path):
    content, generator = path.read_bytes(), random.Random(0)
    for offset in [*range(HEADER_BYTES), *generator.sample(range(len(content)), 200), len(content) - 1]:
        path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << generator.randrange(8)]) + content[offset + 1 :]
        )
        assert str(path.with_name("previous.h5")) in get_read_error(path.parent)
    assert read_checkpoint(path.with_name("previous.h5")).progress.step == 2


def test_truncation_is_reported(path):
    for size in (path.stat().st_size - 1, 4000, HEADER_BYTES, 30, 0):
        os.truncate(path, size)
        assert "truncated" in get_read_error(path)


def test_trailing_bytes_are_reported_as_damage(path):
    path.write_bytes(path.read_bytes() + b"\0")
    assert "damaged" in get_read_error(path)


def test_an_edit_through_h5py_is_detected(path):
    with h5py.File(path, "r+") as file:
        file["layers/0/bias"][0] = 1
    assert all(text in get_read_error(path) for text in ("edited", "Restore a copy", "ONNX"))


def test_a_newer_format_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b"format 2\n", b"format 12\n", 1))
    assert "newer format 12" in get_read_error(path) and "Upgrade" in get_read_error(path)


def test_error_for_damaged_best_names_latest_checkpoint(tmp_path):
    (save_run(tmp_path, create_checkpoint(best=True)) / "best.h5").write_bytes(b"")
    assert str(tmp_path / "checkpoint.h5") in get_read_error(tmp_path)


def test_error_distinguishes_other_files_fifos_and_missing_files(tmp_path, path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    assert "not a checkpoint" in get_read_error(path.with_name("metrics.h5"))
    assert "not a file" in get_read_error(tmp_path / "pipe")
    assert "does not exist" in get_read_error(tmp_path / "empty")


def test_links_and_huge_shapes_in_an_untrusted_file_are_never_followed(tmp_path):
    # Opening the pipe would block for ever.
    os.mkfifo(tmp_path / "pipe")
    with h5py.File(tmp_path / "untrusted.h5", "w") as file:
        file.attrs.update(format_version=1, model="dense(3)")
        file["layers/0/kernel"] = h5py.ExternalLink(tmp_path / "pipe", "/x")
        file["classes"] = h5py.SoftLink("/classes")
        file.create_dataset("input/mean", (2**40,), "f4", chunks=True)
    assert "not a checkpoint" in get_read_error(tmp_path / "untrusted.h5")


def replace_layers(*ops):
    """Return the index change that makes the model a chain of `ops`."""
    names = ["input", *map(str, range(len(ops)))]
    nodes = [
        {"name": names[index + 1], "op": op, "inputs": [names[index]], "layer_index": index, "title": op, "depth": 0}
        for index, op in enumerate(ops)
    ]
    return {"nodes": nodes}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replace_layers("conv(1000000,8)"), "more values than it holds"),
        (replace_layers("__import__('os')"), "Unknown"),
        (replace_layers("dense(3)", "dense(3)"), "lacks"),
        ({"temperature": 0}, "temperature"),
        ({"classes": ["a", "b"]}, "classes do not fit"),
        ({"shapes": {}}, "normalization does not fit"),
        ({"offsets": {}}, "lacks '/input/mean'"),
        ({"offsets": {"input/mean": -512, "input/std": 0}}, "more values than it holds"),
        ({"progress": {"steps_per_epoch": 0}}, "steps_per_epoch"),
        ({"progress": {"step": 3, "steps_per_epoch": 2}}, "step does not fit"),
        ({"progress": {"step": 4, "steps_per_epoch": 2, "best_epoch": 3}}, "best epoch"),
    ],
)
def test_invalid_index_with_correct_digest_is_refused_in_bounded_memory(path, change, cause):
    path.write_bytes(fuzzing.replace_index(json.dumps(json.loads(fuzzing.INDEX) | change).encode()))
    tracemalloc.start()
    try:
        assert cause in get_read_error(path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_deeply_nested_json_is_refused(path):
    path.write_bytes(fuzzing.replace_index(b"[" * 1_000_000))
    assert "is not valid" in get_read_error(path)


def test_weights_that_are_not_finite_are_refused(tmp_path):
    checkpoint = create_checkpoint()
    checkpoint.weights["0/bias"][1] = np.nan
    assert "not finite" in get_read_error(save_run(tmp_path, checkpoint))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a working RLIMIT_DATA")
def test_a_file_larger_than_memory_is_refused_unread(path):
    size = path.stat().st_size
    path.write_bytes(path.read_bytes().replace(b"size %d\n" % size, b"size %d\n" % 2**42, 1))
    os.truncate(path, 2**42)
    script = (
        "import resource, sys; from partrain.store.run_directory import read_checkpoint;"
        "resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)); read_checkpoint(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, timeout=60)
    path.unlink()
    assert "needs 4,398.0 GB of memory" in result.stderr


def test_fuzzed_index_is_refused_or_usable(tmp_path):
    assert 200 < fuzzing.fuzz_index(tmp_path, 400) < 400
