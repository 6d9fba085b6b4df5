"""`plan --engine vllm` and `sglang` beside those engines' own code, which runs on the CPU."""

import json
import os
import subprocess
import sys

import pytest

from kvcache.cli import main
from tests.integration.plans.configs import CONFIGS
from tests.integration.vllm_install import ROOT, python_with_vllm

pytestmark = pytest.mark.integration

VARIED = [
    ("llama", {"gpus": 2, "format": "fp8", "block": 16}),
    ("qwen3", {"gpus": 8}),
    ("gemma4", {"gpus": 4, "format": "fp8"}),
    ("gpt-oss", {"block": 32, "batch": 2048, "context": 1000}),
    ("deepseek-v3", {"gpus": 8, "format": "fp8", "drafts": 2}),
    ("deepseek-v3.2", {"gpus": 2, "format": "fp8"}),
    ("qwen3-next", {"gpus": 4, "format": "fp8"}),
    ("qwen3-next", {"block": 16, "drafts": 3}),
    ("qwen3.5", {"gpus": 2, "drafts": 2}),
    ("nemotron-h", {"gpus": 2, "drafts": 4, "block": 16}),
    ("granite-4", {"gpus": 4}),
    ("kimi-linear", {"gpus": 2, "format": "fp8"}),
    ("qwen4-exp", {"gpus": 2, "format": "fp8"}),
    ("glm-5.3", {"gpus": 4}),
]


def cases(without):
    found = {}
    plain = [(name, {}) for name in CONFIGS if name not in dict(VARIED)]
    for name, settings in plain + VARIED:
        config = CONFIGS[name]
        mtp = config.get("num_nextn_predict_layers") or config.get("mtp_num_hidden_layers") or 0
        usual = {"config": config, "context": 30_000, "room": 40 << 30}
        if name not in without:
            case = usual | settings | {"mtp": mtp if "drafts" in settings else 0}
            found[" ".join([name, *(f"{k}={v}" for k, v in settings.items())])] = case
    return found


LIKE_OTHERS = "qwen3", "cohere2", "gemma2", "gemma4", "deepseek-v3", "falcon-h1", "kimi-linear"
"""They add little for SGLang, which takes a second for each."""
VLLM = cases(without=[])
SCALES = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["*"]}
SCALES |= {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}
VLLM["mistral, with scales for fp8"] = VLLM["mistral"] | {
    "config": CONFIGS["mistral"] | {"quantization_config": SCALES}
}
SGLANG = cases(without=["deepseek-v4", "dory", "llama4", "loop coder", *LIKE_OTHERS])


def answers(python, module, cases, folder):
    (path := folder / "cases.json").write_text(json.dumps(cases))
    ended = python("-m", f"tests.integration.plans.{module}", str(path))
    assert ended.returncode == 0, ended.stderr
    return json.loads(path.with_suffix(".out").read_text())


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    return answers(python_with_vllm, "vllm_sizes", VLLM, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    def python(*arguments):
        settings = {"PYTHONPATH": str(ROOT / ".venv" / "sglang"), "HF_HUB_OFFLINE": "1"}
        command, environment = [sys.executable, *arguments], os.environ | settings
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    return answers(python, "sglang_sizes", SGLANG, tmp_path_factory.mktemp("sglang"))


@pytest.fixture
def plan(tmp_path, capsys):
    def run(engine, case, **changes):
        (path := tmp_path / "config.json").write_text(json.dumps(case["config"]))
        flags = {"context": "context", "room": "budget", "gpus": "tensor-parallel"}
        flags |= {"format": "cache-type", "block": "block-size", "drafts": "draft-tokens"}
        flags |= {"batch": "max-num-batched-tokens"} if engine == "vllm" else {}
        given = [f"--{flag}={case[key]}" for key, flag in flags.items() if key in case]
        given += [f"--{flag}={value}" for flag, value in changes.items()]
        assert main(["plan", str(path), "--json", "--engine", engine, *given]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", VLLM)
def test_the_sizes_are_those_of_vllms_own_code(name, vllm, plan):
    theirs, ours = vllm[name], plan("vllm", VLLM[name])
    assert "error" not in theirs, theirs["error"]
    assert ours["block_size"] == theirs["block_size"]
    assert ours["total_bytes"] == theirs["request_blocks"] * theirs["block_bytes"]
    assert ours["budget"]["tokens"] == theirs["tokens"]
    assert ours["budget"]["requests"] == (theirs["blocks"] - 1) // theirs["request_blocks"]


@pytest.mark.parametrize("name", SGLANG)
def test_the_pools_are_those_of_sglangs_own_code(name, sglang, plan):
    theirs, ours = sglang[name], plan("sglang", SGLANG[name])
    assert "error" not in theirs, theirs["error"]
    assert (ours["block_size"], ours["budget"]["tokens"]) == (theirs["page_size"], theirs["tokens"])
    kinds = {pool["kind"] for pool in ours["pools"]}
    assert ("window" in kinds, "recurrent" in kinds) == (
        bool(theirs["window_tokens"]),
        bool(theirs["states"]),
    )
    if theirs["states"] and theirs["running"] < 2048:  # so the states limit short requests
        assert plan("sglang", SGLANG[name], context=1)["budget"]["requests"] == theirs["running"]
