"""The hub's errors, from a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api  # noqa: F401 (loaded before ENDPOINT is patched)

import kvcache as kv
from kvcache import engine
from kvcache._util.network import proxy_variables
from tests.cli.conftest import cli  # noqa: F401
from tests.engine.folders import write_model
from tests.servers.test_environment import BAD_CERTIFICATES, BAD_PROXIES

pytestmark = pytest.mark.slow

COMMIT = "0" * 40
# The hub's client understands a range of addresses in NO_PROXY.
BAD_VARIABLES = [each for each in BAD_PROXIES + BAD_CERTIFICATES if each[0] != "NO_PROXY"]


class Hub(BaseHTTPRequestHandler):
    """Serves each folder `root/me/NAME` as a model."""

    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        folder = self.server.root.joinpath(*parts[:2])
        if not folder.is_dir():
            self._send(404, error="RepoNotFound")
        elif self.path.startswith("/api/"):
            files = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in os.listdir(folder)]
            self._send(200, json.dumps(files).encode())
        elif (folder / parts[-1]).exists():
            self._send(200, (folder / parts[-1]).read_bytes())
        else:
            self._send(404, error="EntryNotFound")

    do_HEAD = do_GET

    def _send(self, status, data=b"", error=""):
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    for name in ("whole", "quantised"):
        (tmp_path / "me" / name).mkdir(parents=True)
    write_model(tmp_path / "me/whole")
    (tmp_path / "me/quantised/a-Q4_0.gguf").touch()
    for name in proxy_variables():
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, url = tmp_path, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        huggingface_hub.close_session()
        yield url
        huggingface_hub.close_session()
        server.shutdown()


@pytest.fixture
def assert_everywhere(cli, tmp_path):  # noqa: F811
    """Each command gives one line with these words, and the library an error with them."""

    def assert_everywhere(model, words):
        (trace := tmp_path / "trace").write_text("1 2 3\n")
        for command in ["plan"], ["generate", "Hi", "--model"], ["replay", trace, "--model"]:
            status, out, err = cli(*command, model)
            assert (status, out, err.count("\n")) == (2, "", 1)
            assert words in err
            assert "s3cret" not in err
        for call in (kv.layers_from_config, engine.load, engine.Tokenizer):
            with pytest.raises(kv.InvalidInputError, match=words):
                call(model)

    return assert_everywhere


def download(*names):
    for name in names:
        huggingface_hub.hf_hub_download("me/whole", name)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("me/quantised", "only as GGUF files, such as a-Q4_0.gguf"),
        ("llama3.2:3b", "looks like an Ollama name"),
        ("hf.co/me/quantised:Q4_0", "looks like an Ollama name"),
        ("llama3.2", "If it is Ollama's"),
        ("me/absent", "neither a folder nor a model"),
        ("me/a--b", "not a hub name"),
    ],
)
def test_a_name_that_gives_no_model_gets_the_true_cause(assert_everywhere, model, words):
    assert_everywhere(model, words)


def test_a_config_beside_the_ggufs_or_a_folder_of_them_changes_nothing(tmp_path):
    folder = tmp_path / "me/quantised"
    (folder / "config.json").write_bytes((tmp_path / "me/whole/config.json").read_bytes())
    for source in ("me/quantised", folder):
        with pytest.raises(kv.InvalidInputError, match="only as GGUF files"):
            engine.load(source)


def test_offline_and_not_cached(assert_everywhere, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_everywhere("me/whole", "is not cached, and the hub is offline")


@pytest.mark.parametrize(
    "lacking", ["tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_offline_each_file_that_was_not_downloaded_is_named(monkeypatch, tmp_path, lacking):
    download(*set(os.listdir(tmp_path / "me/whole")) - {lacking})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(kv.InvalidInputError, match=f"its {lacking} is not cached"):
        engine.load("me/whole")


@pytest.mark.parametrize("sharded", [False, True])
def test_offline_a_whole_download_loads(monkeypatch, tmp_path, sharded):
    folder = tmp_path / "me/whole"
    if sharded:
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        (folder / "model.safetensors.index.json").write_text(
            '{"weight_map": {"x": "a.safetensors"}}'
        )
    download(*os.listdir(folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert engine.load("me/whole")[1].has_chat_template


@pytest.mark.parametrize(("name", "value"), BAD_VARIABLES)
def test_a_bad_variable_is_named_unless_the_file_is_cached(
    assert_everywhere, monkeypatch, name, value
):
    download("config.json")
    huggingface_hub.close_session()
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv(name, value)
    assert_everywhere("me/quantised", name)
    assert len(kv.layers_from_config("me/whole")) == 2


def test_a_process_prints_nothing_but_the_one_line(hub, tmp_path):
    own = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    command = sys.executable, "-m", "kvcache", "plan", "me/quantised"
    done = subprocess.run(command, env=environment | own, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "GGUF" in done.stderr) == (2, 1, True)
