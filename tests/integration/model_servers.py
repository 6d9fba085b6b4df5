"""The real llama-server and Ollama, on loopback. Each yields its URL and writes `folder/log`."""

import contextlib
import os
import signal
import subprocess
import time

import httpx

from tests.integration import served_models
from tests.integration.servers import free_port


@contextlib.contextmanager
def llama_server(folder, architecture, *options):
    model, port = served_models.write(folder / "model.gguf", architecture), free_port()
    address = "--host", "127.0.0.1", "--port", port
    command = "llama-server", "--offline", "-m", model, *address, "-t", 1, "-c", 8192, *options
    with _running(command, folder, {}, url := f"http://127.0.0.1:{port}", "/health"):
        yield url


@contextlib.contextmanager
def ollama(folder, architecture, **settings):
    model, host = (
        served_models.write(folder / "model.gguf", architecture),
        f"127.0.0.1:{free_port()}",
    )
    settings = {"HOST": host, "MODELS": folder / "models", "NO_CLOUD": 1, "DEBUG": 1} | settings
    variables = {f"OLLAMA_{name}": str(value) for name, value in settings.items()}
    variables["HOME"] = str(folder)
    (folder / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_thread 1\n")
    with _running(["ollama", "serve"], folder, variables, url := f"http://{host}", "/api/version"):
        create = "ollama", "create", "tiny"
        subprocess.run(
            create, cwd=folder, env=os.environ | variables, check=True, capture_output=True
        )
        yield url


@contextlib.contextmanager
def _running(command, folder, variables, url, health):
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
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(url + health, trust_env=False).is_success:
                    break
            time.sleep(0.05)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(30)
