"""A missing, corrupt, unsafe or stale cache entry is compiled again."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

from partrain_workers import cache
from partrain_workers.buffers import Buffer
from partrain_workers.cache import CompilationCache, FileCache
from partrain_workers.dtypes import DType
from partrain_workers.executor import Executor
from tests.workers.native import build_executable

FUNCTION_COUNT = 3
"""One kernel, and the master's and the workers' driver function."""


def count_compilations():
    """Build and run a program through the cache, check its output, and return how many functions were compiled."""

    def create():
        output = Buffer(1, DType.INT64, persistent=True)
        return output, build_executable([lambda: output.store_index(0, 42)])

    emit_object = llvm.TargetMachine.emit_object
    with mock.patch.object(llvm.TargetMachine, "emit_object", autospec=True, side_effect=emit_object) as spy:
        output, executable = CompilationCache().get_or_create("program", create)
    executor = Executor(executable)
    executor.run(executable.programs[0], np.array([1]))
    assert executor.get_array(output).tolist() == [42]
    return spy.call_count


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def entries():
    """The files of a warm cache."""
    assert count_compilations() == FUNCTION_COUNT
    return sorted(FileCache().directory.iterdir())


def test_warm_cache_compiles_nothing(entries):
    assert count_compilations() == 0


def test_corrupt_entries_are_compiled_again_and_replaced(entries):
    contents = [entry.read_bytes() for entry in entries]
    corrupted = [contents[0][:-9], contents[0], contents[2][:-1] + bytes([contents[2][-1] ^ 1]), b""]
    for entry, content in zip(entries, corrupted, strict=True):
        entry.write_bytes(content)
    assert [count_compilations(), count_compilations()] == [FUNCTION_COUNT, 0]


def test_world_writable_entries_are_not_executed(entries):
    for entry in entries:
        entry.chmod(0o666)
    assert count_compilations() == FUNCTION_COUNT


def test_shared_or_foreign_directory_is_neither_read_nor_written(entries):
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        assert FileCache().read(entries[0].name) == b""
    entries[0].parent.chmod(0o777)
    FileCache().write("new", b"code")
    assert FileCache().read(entries[0].name) == b""
    assert sorted(entries[0].parent.iterdir()) == entries


def test_read_only_cache_is_a_miss():
    """Permissions do not apply to root, so the error is injected."""
    with mock.patch("tempfile.NamedTemporaryFile", side_effect=OSError(errno.EROFS, "Read-only file system")):
        assert count_compilations() == FUNCTION_COUNT
    assert not list(FileCache().directory.iterdir())


def test_cache_directory_that_cannot_be_created_is_a_miss(tmp_path):
    (tmp_path / "cache").touch()
    assert count_compilations() == FUNCTION_COUNT


def test_concurrent_writers_never_expose_a_partial_entry():
    def write_and_read(index):
        FileCache().write("shared", bytes([index]) * 100_000)
        return FileCache().read("shared")

    with ThreadPoolExecutor(4) as pool:
        assert all(content and content == content[:1] * 100_000 for content in pool.map(write_and_read, range(60)))
    assert [entry.name for entry in FileCache().directory.iterdir()] == ["shared"]


def test_least_recently_used_entries_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 250_000)
    file_cache = FileCache()
    for index, name in enumerate("abcd"):
        file_cache.write(name, os.urandom(100_000))
        os.utime(file_cache.directory / name, (index, index))
    file_cache.read("a")
    file_cache.evict_entries()
    assert sorted(entry.name for entry in file_cache.directory.iterdir()) == ["a", "d"]


def test_source_change_under_a_running_process_stores_nothing(tmp_path):
    (tmp_path / "module.py").write_text("old")
    running = CompilationCache(tmp_path)
    assert [running.get_or_create("a", lambda: 1), running.get_or_create("a", lambda: 2)] == [1, 1]
    (tmp_path / "module.py").write_text("new")
    assert [running.get_or_create("b", lambda: 3), running.get_or_create("b", lambda: 4)] == [3, 4]
    assert [CompilationCache(tmp_path).get_or_create(key, lambda: 5) for key in "ab"] == [5, 5]


def test_editing_or_moving_a_nested_source_file_invalidates_entries(tmp_path):
    def get_or_create(value):
        return CompilationCache(tmp_path).get_or_create("key", lambda: value)

    (source := tmp_path / "ops" / "conv" / "direct.py").parent.mkdir(parents=True)
    source.write_text("size = 1")
    assert [get_or_create(1), get_or_create(2)] == [1, 1]
    status = source.stat()
    source.write_text("size = 2")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_or_create(3) == 3
    source.rename(source.with_name("winograd.py"))
    assert get_or_create(4) == 4


def test_editing_the_compiler_invalidates_executables_and_objects(tmp_path):
    package = shutil.copytree(Path(cache.__file__).parent, tmp_path / "partrain_workers")
    script = "from tests.workers.test_cache import count_compilations; print(count_compilations())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])}

    def count_in_new_process():
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert [count_in_new_process(), count_in_new_process()] == [FUNCTION_COUNT, 0]
    (package / "compiler.py").write_text((package / "compiler.py").read_text().replace("opt=2", "opt=1"))
    assert count_in_new_process() == FUNCTION_COUNT
