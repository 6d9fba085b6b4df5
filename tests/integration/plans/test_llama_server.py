"""What a plan says of the host's memory, beside a real llama-server's log."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from kvcache.cli import main
from tests.integration import served_models
from tests.integration.model_servers import llama_server

pytestmark = pytest.mark.integration

TOKENS, CACHE_RAM = 400, 3


def test_checkpoints_and_warm_conversations_are_as_planned(tmp_path, capsys):
    """Prompts are shorter than the window, since this build saves some rows behind it too."""
    model = served_models.write(tmp_path / "model.gguf", "gemma3", window=512)
    options = "--engine", "llama.cpp", "--slots", 1, "--checkpoints", 1, "--cache-ram", CACHE_RAM
    main(["plan", str(model), "--json", "--context", str(TOKENS), *map(str, options)])
    host = json.loads(capsys.readouterr().out)["host"]
    (conversation,) = host["conversations"]
    warm = conversation["least_warm"]
    assert warm == 2

    options = "-np", 1, "--ctx-checkpoints", 1, "--cache-ram", CACHE_RAM, "-lv", 4
    with llama_server(tmp_path, model, *options) as url, httpx.Client(trust_env=False) as client:

        def reused(number):
            body = {"prompt": [270 + number] * TOKENS, "n_predict": 1}
            return client.post(f"{url}/completion", json=body, timeout=60).json()["timings"][
                "cache_n"
            ]

        assert [reused(number) for number in range(warm + 2)] == [0] * (warm + 2)
    log = (tmp_path / "log").read_text()

    def mebibytes(pattern):
        return [float(each) * 2**20 for each in re.findall(pattern + r"\s*([\d.]+) MiB", log)]

    checkpoints = mebibytes("created context checkpoint .* size =")
    assert max(checkpoints) == pytest.approx(host["checkpoint_bytes"], rel=0.02)
    assert mebibytes(r"checkpoints: +1,")[-1] == pytest.approx(conversation["most_bytes"], rel=0.02)
    assert max(map(int, re.findall(r"cache state: (\d+) prompts", log))) == warm


SAVE = """
import sys, llama_cpp as ll
model = ll.Llama(sys.argv[1], n_ctx=4096, swa_full=False, n_threads=1, n_threads_batch=1)
model.eval([270] * int(sys.argv[2]))
print(*(ll.llama_state_seq_get_size_ext(model.ctx, 0, partial) for partial in (1, 0)))
"""


def test_a_newer_llama_cpp_saves_only_the_rows_in_the_window(tmp_path, capsys):
    model = served_models.write(tmp_path / "model.gguf", "gemma3", window=512)
    command = sys.executable, "-c", SAVE, model, "1500"
    saved = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    main(["plan", str(model), "--json", "--engine", "llama.cpp", "--context", "1500"])
    host = json.loads(capsys.readouterr().out)["host"]
    checkpoint = host["checkpoint_bytes"]
    rows = host["conversations"][0]["most_bytes"] - 32 * checkpoint
    assert list(map(int, saved)) == pytest.approx([checkpoint, rows], rel=0.03)  # with their labels
