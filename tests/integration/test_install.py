import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_demo(tmp_path, kind):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = sys.executable, "-m", "pip", "--quiet", "--python", "env"
    source = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-compile", source)
    assert list(tmp_path.glob("env/lib/*/site-packages/kvcache/py.typed"))
    result = json.loads(run("env/bin/kvcache", "demo", "--json"))
    assert result["window_resend"]["reused_tokens"] == [0, 10_428]
