"""Programs of any size run on the master and on worker processes."""

import functools
import itertools
import subprocess
import sys
import time

import numpy as np
import pytest

from partrain_workers.buffers import Buffer, ExternalBuffer
from partrain_workers.dtypes import DType
from partrain_workers.executor import Executor
from partrain_workers.process import PrestartedWorkers
from partrain_workers.protocol import MAX_WORK_ITEMS, MAX_WORKERS, WorkerField
from partrain_workers.target import LANES
from tests.workers.native import build_executable

GROUP_COUNT = 64


def run_until_worker_contributes(executable, external_arrays=()):
    """Repeat the program until worker 1 has run a work item. No worker may fail."""
    executor = Executor(executable, external_arrays, notify=pytest.fail)
    executor.prestarted_workers = PrestartedWorkers()
    deadline = time.monotonic() + 60
    while not executor.worker_fields[1, WorkerField.WORK_ITEM_COUNT]:
        assert time.monotonic() < deadline
        executor.run(executable.programs[0], np.full(20, GROUP_COUNT * LANES))
    executor.pool.stop_workers()
    return executor


def test_chain_of_2000_calls_runs_in_order():
    buffers = [Buffer(LANES, group_count=GROUP_COUNT, persistent=index in (0, 2000)) for index in range(2001)]

    def emit_increment(source, destination):
        destination.store(0, source.load(0) + 1)

    emitters = [functools.partial(emit_increment, *pair) for pair in itertools.pairwise(buffers)]
    executor = run_until_worker_contributes(build_executable(emitters, group_count=GROUP_COUNT, worker_count=2))
    np.testing.assert_array_equal(executor.get_array(buffers[-1]), np.full((GROUP_COUNT, LANES), 2000))


def test_call_with_1000_buffers_receives_all_of_them():
    buffers = [Buffer(1, DType.INT64, group_count=GROUP_COUNT, persistent=True) for _ in range(1000)]

    def emit_body():
        for index, buffer in enumerate(buffers):
            buffer.store_index(0, index)

    executor = run_until_worker_contributes(build_executable([emit_body], group_count=GROUP_COUNT, worker_count=2))
    assert [set(executor.get_array(buffer).flat) for buffer in buffers] == [{index} for index in range(1000)]


def test_workers_receive_40_external_arrays():
    total = Buffer(LANES, group_count=GROUP_COUNT, persistent=True)

    def emit_body():
        total.store(0, sum(ExternalBuffer(index).load(0, dtype=DType.FLOAT32) for index in range(40)))

    arrays = [np.full(LANES, index, np.float32) for index in range(40)]
    executable = build_executable([emit_body], group_count=GROUP_COUNT, worker_count=2)
    assert set(run_until_worker_contributes(executable, arrays).get_array(total).flat) == {sum(range(40))}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"group_count": MAX_WORK_ITEMS}, "1,048,576 work items"), ({"worker_count": MAX_WORKERS + 1}, "is 1,025")],
)
def test_counts_that_overflow_the_protocol_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build_executable([lambda: None], **options)


def test_worker_imports_neither_numpy_nor_psutil():
    script = "import sys, partrain_workers.worker; print(sorted({'numpy', 'psutil'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_worker_ignores_modules_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "socket.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    output = Buffer(1, DType.INT64, group_count=GROUP_COUNT, persistent=True)
    executable = build_executable([lambda: output.store_index(0, 7)], group_count=GROUP_COUNT, worker_count=2)
    assert set(run_until_worker_contributes(executable).get_array(output).flat) == {7}
