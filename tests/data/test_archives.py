import gc
import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from partrain.data import archives
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    create_table,
    get_load_error,
    load_source,
    write_csv,
    write_directory,
    write_idx,
)

X, _ = create_samples(6)
Y = np.repeat(["cat", "dog"], 3)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def directory(tmp_path):
    return write_directory(tmp_path / "set/PetImages", X, Y).parent


def write_tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, attributes in members:
            member = tarfile.TarInfo(name)
            for key, value in attributes.items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    return path


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_members_are_named_below_the_archive_and_leave_no_files(directory, cache_directory, archive_format):
    (directory / "PetImages/cat/notes.md").write_text("Text")
    dataset = load_source(path := shutil.make_archive(directory, archive_format, directory))
    assert_train_split_equals(dataset, X, Y)
    assert dataset.train.names[0] == f"{path}/PetImages/cat/0000.png"
    assert f"{path}/PetImages/cat/notes.md" in dataset.summary.guesses[0]
    gc.collect()
    assert not list(cache_directory.rglob("*.png"))


def test_invalid_member_is_named_below_the_archive(directory):
    (directory / "PetImages/cat/empty.png").touch()
    path = shutil.make_archive(directory, "zip", directory)
    assert f"{path}/PetImages/cat/empty.png cannot be decoded" in get_load_error(path)


def test_archive_may_hold_a_table_arrays_or_idx_files(tmp_path):
    y = np.arange(6) % 2
    write_idx(tmp_path / "idx/wrapper", X, y)
    for name in ("table", "arrays"):
        (tmp_path / name).mkdir()
    write_csv(tmp_path / "table/a.csv", create_table(X, y))
    np.savez(tmp_path / "arrays/a.npz", x=X, y=y)
    for directory in (tmp_path / "idx", tmp_path / "table", tmp_path / "arrays"):
        for archive_format in ("zip", "gztar"):
            assert_train_split_equals(load_source(shutil.make_archive(directory, archive_format, directory)), X, y)


def test_zip_names_may_have_backslashes_and_undeclared_utf_8(directory, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.write(directory / "PetImages/cat/0000.png", "cafQQ\\a.png")
        archive.write(directory / "PetImages/dog/0003.png", "dog\\b.png")
    path.write_bytes(path.read_bytes().replace(b"cafQQ", "café".encode()))
    assert_train_split_equals(load_source(path), X[[0, 3]], ["café", "dog"])


@pytest.mark.parametrize("name", ["../../../../escaped.png", "cat/../../escaped.png", "{}/escaped.png"])
def test_member_outside_the_archive_is_refused(tmp_path, name):
    name = name.format(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, b"")
    for path in (tmp_path / "a.zip", write_tar(tmp_path / "a.tar", (name, {}))):
        assert "outside the archive" in get_load_error(path)
    assert not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("member_type", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_special_file_or_link_to_outside_is_refused(tmp_path, member_type):
    link = ("cat", {"type": member_type, "linkname": str(tmp_path)})
    assert "member 'cat'" in get_load_error(write_tar(tmp_path / "a.tar", link, ("cat/escaped.png", {})))
    assert not list(tmp_path.rglob("escaped.png"))


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_unpacked_size_is_limited_before_a_member_is_written(directory, cache_directory, monkeypatch, archive_format):
    monkeypatch.setattr(archives, "MIN_ARCHIVE_LIMIT", 2 * 10**6)
    (directory / "zeros.bmp").write_bytes(bytes(3 * 10**6))
    assert "unpacks to over 2 MB" in get_load_error(shutil.make_archive(directory, archive_format, directory))
    assert not list(cache_directory.rglob("zeros.bmp"))


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_truncated_archive_is_refused(directory, archive_format):
    path = directory.parent / shutil.make_archive(directory, archive_format, directory)
    content = path.read_bytes()
    sizes = [len(content) // 2, len(content) - 30]
    if archive_format == "tar":
        with tarfile.open(path) as archive:
            offset = archive.getmembers()[-1].offset
        sizes = [offset, offset + 100, offset + 600]
    for size in sizes:
        path.write_bytes(content[:size])
        assert "truncated or damaged" in get_load_error(path)
