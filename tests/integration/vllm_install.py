"""Where .ci/run installs vLLM, and the settings that keep it on the CPU and off the network."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".venv" / "vllm"
SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


def python_with_vllm(*arguments):
    """A process of its own: vLLM patches torch when imported, and other tests need the hub."""
    environment = os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, FOLDER)))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
