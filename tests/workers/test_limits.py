"""Usable cores and memory are limited by cgroups, ulimits and the other ranks of the host."""

import errno
import os
import resource
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from partrain_workers import cgroups, launcher, system
from partrain_workers.buffers import Buffer
from partrain_workers.executor import Executor
from partrain_workers.memory import Block, allocate_array
from tests.workers.native import build_executable

MIB = 2**20
HOST_MEMORY = 2**36
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")


@pytest.fixture
def create_cgroups(tmp_path, monkeypatch):
    """Simulates a process in the cgroup /job/step of both versions, on a host with 64 cores and HOST_MEMORY free."""
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_MEMORY))

    def create(files, mount_root="/"):
        (tmp_path / "cgroup").write_text("5:cpuset:/other\n4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/job/step\n")
        (tmp_path / "mountinfo").write_text(
            "27 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
            f"37 36 0:33 {mount_root} {tmp_path}/cpu rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
            f"40 36 0:36 {mount_root} {tmp_path}/memory rw,relatime - cgroup cgroup rw,memory\n"
            f"46 36 0:42 {mount_root} {tmp_path}/v2 rw,relatime - cgroup2 cgroup2 rw,nsdelegate\n"
        )
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return create


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"v2/cpu.max": "max 100000"}, 64),
        ({"v2/cpu.max": "250000 100000"}, 2),
        ({"v2/job/step/cpu.max": "50000 100000"}, 1),
        ({"v2/cpu.max": "10000000 100000"}, 64),
        ({"v2/job/cpu.max": "400000 100000", "v2/job/step/cpu.max": "800000 100000"}, 4),
        ({"v2/other/cpu.max": "400000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/job/cpu.cfs_quota_us": 350000, "cpu/job/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_core_count_is_the_smallest_quota_rounded_down(create_cgroups, files, expected):
    create_cgroups(files)
    assert system.count_cores() == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"v2/job/step/memory.max": "max"}, HOST_MEMORY),
        ({"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": 5}, HOST_MEMORY),
        ({"v2/other/memory.max": 1000}, HOST_MEMORY),
        ({"v2/job/step/memory.max": 1000, "v2/job/step/memory.current": 300}, 700),
        ({"v2/job/step/memory.max": 1000, "v2/job/step/memory.current": 1001}, 0),
        ({"v2/job/step/memory.max": 1000, "v2/job/memory.max": 2000, "v2/job/memory.current": 1900}, 100),
        (
            {
                "v2/job/memory.max": 1000,
                "v2/job/memory.current": 900,
                "v2/job/memory.stat": "anon 200\nfile 700\nshmem 100\nactive_file 250\ninactive_file 350",
            },
            700,
        ),
        (
            {
                "memory/job/memory.limit_in_bytes": 1000,
                "memory/job/memory.usage_in_bytes": 900,
                "memory/job/memory.stat": "total_cache 700\ntotal_active_file 250\ntotal_inactive_file 350",
            },
            700,
        ),
    ],
)
def test_free_memory_is_the_smallest_limit_less_unreclaimable_usage(create_cgroups, files, expected):
    create_cgroups(files)
    assert system.get_free_memory() == expected


@pytest.mark.parametrize(("mount_root", "directory"), [("/job/step", "v2"), ("/job", "v2/step"), ("/other", "v2")])
def test_limits_are_found_where_only_a_subtree_is_mounted(create_cgroups, mount_root, directory):
    create_cgroups({f"{directory}/memory.max": 1000, f"{directory}/cpu.max": "3 1"}, mount_root)
    assert (system.get_free_memory(), system.count_cores()) == (1000, 3)


def test_host_limits_apply_without_cgroups(create_cgroups):
    assert (system.get_free_memory(), system.count_cores()) == (HOST_MEMORY, 64)


def build_executable_of_size(byte_count):
    buffer = Buffer(byte_count // 4, persistent=True)
    return build_executable([lambda: buffer.store(0, buffer.load(0))])


def test_arena_beyond_the_cgroup_limit_is_refused(create_cgroups):
    create_cgroups({"v2/job/memory.max": 100 * MIB})
    with pytest.raises(system.InsufficientMemoryError, match=r"209,[\d,]+ bytes .* but 104,857,600 are free"):
        build_executable_of_size(200 * MIB)


@pytest.fixture
def lower_ulimit():
    """Lowers a soft limit of this process to 256 MiB above its current usage."""
    previous_limits = {name: resource.getrlimit(name) for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}

    def lower(name):
        usage = psutil.Process().memory_info()
        limit = (usage.vms if name == resource.RLIMIT_AS else usage.data) + 256 * MIB
        resource.setrlimit(name, (limit, previous_limits[name][1]))

    yield lower
    for name, limits in previous_limits.items():
        resource.setrlimit(name, limits)


@linux_only
@pytest.mark.parametrize("name", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_free_memory_respects_ulimits(lower_ulimit, name):
    lower_ulimit(name)
    assert system.get_free_memory() == pytest.approx(256 * MIB, abs=16 * MIB)


@linux_only
def test_array_beyond_ulimit_v_is_refused_before_any_disk_space_is_reserved(lower_ulimit, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: pytest.fail("Disk space was reserved."))
    lower_ulimit(resource.RLIMIT_AS)
    with pytest.raises(OSError, match="Cannot map 536,870,912 bytes: ulimit -v"):
        allocate_array((512 * MIB,), np.uint8)


@linux_only
def test_arena_that_cannot_be_mapped_twice_under_ulimit_v_is_refused(lower_ulimit):
    executable = build_executable_of_size(200 * MIB)
    lower_ulimit(resource.RLIMIT_AS)
    with pytest.raises(system.InsufficientMemoryError):
        Executor(executable)


@linux_only
def test_worker_mapping_does_not_count_against_ulimit_d(lower_ulimit):
    block = Block.create(512 * MIB)
    lower_ulimit(resource.RLIMIT_DATA)
    assert system.Mapping(block.descriptor).size == 512 * MIB


@linux_only
def test_block_beyond_the_free_disk_space_is_refused_before_any_is_reserved(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: pytest.fail("Disk space was reserved."))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MIB))
    with pytest.raises(OSError, match="has 1,048,576 free") as raised:
        Block.create(2 * MIB, on_disk=True)
    assert raised.value.errno == errno.ENOSPC


@linux_only
@pytest.mark.parametrize(
    ("allowed_cores", "quota", "expected_cores"),
    [
        ([range(8)], None, [range(8)]),
        ([range(8)] * 3, None, [range(2), range(2, 5), range(5, 8)]),
        ([range(2)] * 4, None, [[0], [0], [1], [1]]),
        ([range(4), range(4, 8)] * 2, None, [[0, 1], [4, 5], [2, 3], [6, 7]]),
        ([range(64)] * 2, 4, [[0, 1], [32, 33]]),
    ],
)
def test_ranks_on_one_host_divide_their_shared_cores(create_cgroups, monkeypatch, allowed_cores, quota, expected_cores):
    create_cgroups({"v2/cpu.max": f"{quota or 'max'} 1"})
    affinities = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: affinities.append(cores))
    monkeypatch.setattr(os, "process_cpu_count", lambda: len(affinities[-1]))
    for local_rank, expected in enumerate(expected_cores):
        launcher.bind_rank_to_cores([list(cores) for cores in allowed_cores], local_rank)
        assert affinities[-1] == list(expected)
