"""Real model servers, on loopback. Each yields its URL and writes `folder/log`.

A `model` is a GGUF file, or the architecture of a tiny one with random weights.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

from tests.integration import served_models
from tests.integration.servers import free_port

INSTALLED = Path(__file__).parents[2] / ".venv"  # by .ci/run
TEMPLATES = INSTALLED / "trl" / "trl" / "chat_templates"
"""The chat templates of published models, as TRL ships them."""


@contextlib.contextmanager
def llama_server(folder, model, *options):
    command = "llama-server", "--offline", "-m", _gguf(folder, model), "-t", 1, "-c", 8192
    with _serving([*command, *options], folder) as url:
        yield url


@contextlib.contextmanager
def ollama(folder, model, program="ollama", **settings):
    host = f"127.0.0.1:{free_port()}"
    settings = {"HOST": host, "MODELS": folder / "models", "NO_CLOUD": 1, "DEBUG": 1} | settings
    variables = {f"OLLAMA_{name}": str(value) for name, value in settings.items()}
    variables["HOME"] = str(folder)
    (folder / "Modelfile").write_text(f"FROM {_gguf(folder, model)}\nPARAMETER num_thread 1\n")
    with _running([program, "serve"], folder, variables, f"http://{host}/api/version"):
        create = program, "create", "tiny"
        subprocess.run(
            create, cwd=folder, env=os.environ | variables, check=True, capture_output=True
        )
        yield f"http://{host}"


def ollama_0_9_6(folder, model):
    return ollama(folder, model, INSTALLED / "ollama-0.9.6" / "bin" / "ollama")


def mlx_lm_server(folder, *options):
    model = served_models.write_folder(folder / "model")
    return _serving([sys.executable, "-m", "mlx_lm", "server", "--model", model, *options], folder)


def transformers_serve(folder, *options):
    model = served_models.write_folder(folder / "model")
    program = Path(sys.executable).with_name("transformers")
    return _serving([program, "serve", model, "--device", "cpu", *options], folder)


def check(url, *options):
    """The report of `kvcache check URL --json`, with its exit `status` added."""
    command = sys.executable, "-m", "kvcache", "check", url, "--json", *map(str, options)
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout, ended.stderr
    return json.loads(ended.stdout) | {"status": ended.returncode}


def _gguf(folder, model):
    return model if isinstance(model, Path) else served_models.write(folder / "model.gguf", model)


@contextlib.contextmanager
def _serving(command, folder):
    port = free_port()
    address, url = ["--host", "127.0.0.1", "--port", port], f"http://127.0.0.1:{port}"
    # With the hub off and an empty cache of it, a server lists no model but its own.
    (folder / "hub").mkdir(exist_ok=True)
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub"), "OMP_NUM_THREADS": "1"}
    with _running([*command, *address], folder, variables, f"{url}/health"):
        yield url


@contextlib.contextmanager
def _running(command, folder, variables, health_url):
    """Waits until the server answers or has ended. A test may want the log of a failed start."""
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ollama's runners then end with it
        )
    try:
        deadline = time.monotonic() + 180
        with httpx.Client(trust_env=False) as client:
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if client.get(health_url).is_success:
                        break
                time.sleep(0.05)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(30)
