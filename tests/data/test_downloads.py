import functools
import hashlib
import http.server
import threading

import pytest

from partrain.data import downloads
from partrain.data.dataset import load_dataset
from tests.data.samples import (
    assert_train_split_equals,
    create_samples,
    encode_idx,
    get_load_error,
    load_source,
    write_idx,
)

X, Y = create_samples()
NAMES = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """Points `mnist` at the given directories of a server on loopback, and returns the list of what is asked of it."""
    for directory, x in (("good", X), ("wrong", X[::-1]), ("cut", X)):
        write_idx(write_idx(tmp_path / directory, x, Y, *NAMES[:2]), ~x, Y, *NAMES[2:])
    for path in (tmp_path / "cut").iterdir():
        path.write_bytes(path.read_bytes()[:30])
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def use(*directories):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{directory}/" for directory in directories)
        digests = tuple(hashlib.sha256(encode_idx(array.astype("u1"))).hexdigest() for array in (X, Y, ~X, Y))
        monkeypatch.setattr(downloads, "DOWNLOADS", {"mnist": downloads.Download(urls, digests)})
        return requests

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(downloads.platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield use
        server.shutdown()


def test_set_is_downloaded_once_with_progress(mirrors):
    requests, progress_calls = mirrors("good"), set()
    dataset = load_dataset(
        "mnist", progress=lambda format_table, done, total: progress_calls.add((format_table, done == total))
    )
    assert_train_split_equals(dataset, X, Y)
    assert {(f"Downloading {name}", True) for name in NAMES} <= progress_calls
    assert load_source("mnist", None).fingerprint == dataset.fingerprint
    assert requests == [f"/good/{name}" for name in NAMES]


@pytest.mark.parametrize("bad", ["missing", "wrong", "cut"])
def test_failing_mirror_falls_back_to_the_next(mirrors, bad):
    mirrors(bad, "good")
    assert_train_split_equals(load_source("mnist"), X, Y)


def test_damaged_file_in_the_cache_is_fetched_again(mirrors, tmp_path):
    requests = mirrors("good")
    load_source("mnist")
    (tmp_path / "cache/datasets/mnist" / NAMES[0]).write_bytes((tmp_path / "wrong" / NAMES[0]).read_bytes())
    assert_train_split_equals(load_source("mnist"), X, Y)
    assert requests[4:] == [f"/good/{NAMES[0]}"]


def test_with_no_mirror_the_message_says_which_files_to_put_where(mirrors, tmp_path):
    mirrors("missing", "wrong")
    message, directory = get_load_error("mnist"), tmp_path / "cache/datasets/mnist"
    assert all(name in message for name in [*NAMES, str(directory)])
    assert not list(directory.iterdir())
    for name in NAMES:
        (tmp_path / "good" / name).copy_into(directory)
    assert_train_split_equals(load_source("mnist"), X, Y)
