"""Downloads and the cache, against a local server. huggingface_hub reads its settings on import, so each case is a
new process."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.pretrained.helpers import write_tiny_model

REVISION = "a" * 40
SCRIPT = """
import json, sys
from partrain.errors import InputError
from partrain.models import hub, sources

repo_id, pin = json.loads(sys.argv[1])
if pin:
    hub.PINS[repo_id] = hub.Pin(*pin)
try:
    result = {"info": hub.get_download_info(repo_id)}
    result["outputs"] = sources.load_pretrained_model(repo_id).graph.output_shape.channels
except InputError as error:
    result = {"error": f"{type(error).__name__}: {error}"}
print(json.dumps(result | {"modules": sorted({"torch", "timm", "huggingface_hub.file_download"} & sys.modules.keys())}))
"""


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves the files in `server.directory` as the model owner/tiny."""

    def do_HEAD(self):
        path = self.server.directory / self.path.rpartition("/")[2]
        status, error_code, content = 200, "", b""
        if self.path.startswith("/api/models/owner/tiny"):
            content = json.dumps({"id": "owner/tiny", "cardData": {"license": "mit"}}).encode()
        elif not self.path.startswith("/owner/tiny/resolve/"):
            status, error_code = 404, "RepoNotFound"
        elif path.exists():
            content = path.read_bytes()
        else:
            status, error_code = 404, "EntryNotFound"
        self.server.requests.append(f"{self.command} {self.path}")
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def server(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.requests = tmp_path / "remote", []
        write_tiny_model(server.directory)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load_in_process(server, repo_id="owner/tiny", pin=None, is_offline=False):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(server.directory.with_name("cache")),
        "HF_HUB_OFFLINE": str(int(is_offline)),
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-c", SCRIPT, json.dumps([repo_id, pin])]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_a_model_is_described_then_downloaded_and_then_works_offline(server):
    byte_count = (server.directory / "model.safetensors").stat().st_size
    result = load_in_process(server)
    assert (result["info"], result["outputs"]) == ([False, byte_count, "mit"], 3)
    result = load_in_process(server, is_offline=True)
    assert (result["info"][:2], result["outputs"]) == ([True, byte_count], 3)


def test_a_cached_pinned_model_needs_no_request_and_is_verified(server):
    content = (server.directory / "model.safetensors").read_bytes()
    pin = [REVISION, hashlib.sha256(content).hexdigest(), len(content), "mit"]
    assert load_in_process(server, pin=pin)["info"] == [False, len(content), "mit"]
    assert f"GET /owner/tiny/resolve/{REVISION}/model.safetensors" in server.requests
    server.requests.clear()
    assert load_in_process(server, pin=pin) == {"info": [True, len(content), "mit"], "outputs": 3, "modules": []}
    assert server.requests == []
    assert "SHA-256" in load_in_process(server, pin=[REVISION, "0" * 64, 1])["error"]


@pytest.mark.parametrize("repo_id", ["owner/tiny", "timm/resnet18.a1_in1k"])
def test_offline_without_a_cached_model_is_an_error(server, repo_id):
    error = load_in_process(server, repo_id, is_offline=True)["error"]
    assert error.startswith(f"ModelUnavailableError: {repo_id} is not cached")


def test_an_unknown_id_is_named(server):
    assert "owner/other is neither a local path nor a model" in load_in_process(server, "owner/other")["error"]


def test_a_model_without_safetensors_is_refused(server):
    (server.directory / "model.safetensors").rename(server.directory / "pytorch_model.bin")
    assert "has no model.safetensors" in load_in_process(server)["error"]


def test_weights_of_an_unsupported_architecture_are_not_downloaded(server):
    write_tiny_model(server.directory, architecture="vit_tiny_patch16_224")
    assert "vit_tiny_patch16_224" in load_in_process(server)["error"]
    assert not [request for request in server.requests if request.startswith("GET") and "safetensors" in request]


def test_an_unreachable_server_is_an_error_unless_the_model_is_cached(server):
    load_in_process(server)
    server.shutdown()
    server.server_close()
    assert load_in_process(server)["outputs"] == 3
    error = load_in_process(server, "timm/resnet18.a1_in1k")["error"]
    assert error.startswith("ModelUnavailableError: timm/resnet18.a1_in1k is not cached")
