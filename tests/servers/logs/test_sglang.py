"""The lines follow the format strings of SGLang 1.0."""

# ruff: noqa: E501

import pytest

GIB = 2**30
AS_DICT = "server_args={'model_path': 'org/m', 'swa_page_size': 1, 'page_size': 64, 'disable_radix_cache': False, 'a': 1}"
AS_CALL = "server_args=ServerArgs(model_path='org/m', page_size=64, disable_radix_cache=True, a=1)"
POOL = (
    "KV Cache is allocated. dtype: torch.bfloat16, #tokens: 40960, K size: 2.50 GB, V size: 2.50 GB"
)
READY = "The server is fired up and ready to roll!"


def said(*texts, rank=""):
    return "".join(f"[2026-03-04 09:00:01{rank}] {text}\n" for text in texts)


def test_a_load_and_its_prefill_batches(read):
    batches = [
        "Prefill batch, #new-seq: 1, #new-token: 700, #cached-token: 0, token usage: 0.00,",
        "Prefill batch. #new-seq: 2, #new-token: 60, #cached-token: 1400, token usage: 0.02,",
    ]
    result = read(said(AS_DICT, POOL, READY, *batches), options=["--cache-type", "bf16"])
    (load,) = result.loads
    assert (result.status, result.counts) == (0, [(700, 0), (1460, 1400)])
    facts = load["model"], load["total_bytes"], load["tokens"], load["block_size"]
    assert (facts, load["prefix_caching"]) == (("org/m", 5 * GIB, 40_960, 64), True)
    assert "2 prefill batches" in result.summary


def test_ranks_and_kinds_of_pool_add_up_and_a_restart_is_another_load(read):
    state = "Mamba Cache is allocated. max_mamba_cache_size: 50, conv_state size: 0.25GB, ssm_state size: 1.75GB "
    latent = "KV Cache is allocated. dtype: torch.float8_e4m3fn, #tokens: 9000, KV size: 1.00 GB"
    ranks = [said(state, f"SWA {POOL}", rank=f" TP{rank}") for rank in (0, 1)]
    first, second = read(*ranks, said(READY, latent)).loads
    assert (first["devices"], first["total_bytes"]) == ({"TP0": 7 * GIB, "TP1": 7 * GIB}, 14 * GIB)
    assert [each["kind"] for each in first["pools"]] == ["recurrent", "window"] * 2
    assert (second["k"], second["v"], second["total_bytes"]) == (["fp8_e4m3"], [], GIB)


def test_a_window_pool_that_is_named_only_afterwards(read):
    after = "SWAKVPool mem usage: 10.00 GB, swa size: 30000, full size: 40960"
    (load,) = read(said(POOL.replace("40960", "30000"), POOL, after)).loads
    assert ([each["kind"] for each in load["pools"]], load["tokens"]) == (
        ["window", "full"],
        40_960,
    )


def test_a_failed_start_has_its_cause(read):
    death = (
        "Scheduler hit an exception: Traceback (most recent call last):\n    raise RuntimeError(\n"
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
    )
    (load,) = read(said(AS_DICT, death, "Received sigquit from a child process.")).loads
    assert load["cause"].startswith("RuntimeError: Not enough memory")


@pytest.mark.parametrize(
    ("arguments", "line", "setting"),
    [
        (AS_CALL, "", "--disable-radix-cache"),
        (AS_DICT, "KV cache pool is full. Retract requests. #retracted_reqs: 2, #new_tokens_gained: 900", "--mem-fraction-static"),
        (AS_DICT, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens). This model's maximum context length is 8186 tokens on this server.", "--context-length"),
        (AS_DICT, "The input (9000 tokens) is longer than the maximum allowed length (8186 tokens on this server). Truncating the input.", "--context-length"),
    ],
)  # fmt: skip
def test_a_finding_names_sglangs_setting(read, arguments, line, setting):
    (finding,) = read(said(arguments, POOL, READY, line)).findings
    assert (setting in finding, "times" in finding) == (True, False)
