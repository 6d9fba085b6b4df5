"""The kinds of log that servers write. The lines have the real programs' wording."""

# ruff: noqa: E501

import json

import pytest

from tests.cli.test_plan_log import LLAMA_CPP, MIB, read  # noqa: F401

FAILURE = "llama_init_from_model: failed to initialize the context: quantized V cache was requested, but this requires Flash Attention\n"
DRAFT = """\
llama_context: constructing llama_context
llama_kv_cache:      CUDA0 KV buffer size =  1088.00 MiB
llama_kv_cache: size = 1088.00 MiB (32768 cells,  16 layers,  4/1 seqs), K (q8_0): 544.00 MiB, V (q8_0): 544.00 MiB
llama_memory_recurrent:      CUDA0 RS buffer size =   100.00 MiB
llama_memory_recurrent: size =  100.00 MiB (     4 cells,  48 layers,  4 seqs), R (f32):   4.00 MiB, S (f32):  96.00 MiB
srv    load_model: creating MTP draft context against the target model 'm.gguf'
llama_context: constructing llama_context
llama_kv_cache:      CUDA0 KV buffer size =   128.00 MiB
llama_kv_cache: size =  128.00 MiB (32768 cells,   1 layers,  4/1 seqs), K (f16):  64.00 MiB, V (f16):  64.00 MiB
"""
START = 'level=INFO source=server.go:433 msg="starting runner" cmd="ollama runner --ollama-engine --model m --port 1"\n'
COMMIT = 'level=INFO source=runner.go:1 msg=load request="{Operation:commit KvSize:4096 KvCacheType: NumThreads:2}"\n'
SIZE = 'level=INFO source=device.go:256 msg="kv cache" device=CPU size="3.5 MiB"\n'
FALLBACK = f"""\
level=INFO source=routes.go:1 msg="server config" env="map[OLLAMA_FLASH_ATTENTION:false OLLAMA_KV_CACHE_TYPE:q8_0]"
level=WARN source=server.go:270 msg="quantized kv cache requested but flash attention disabled" type=q8_0
{START}{COMMIT}{SIZE}"""
LLAMA_RESEND = """\
slot launch_slot_: id  0 | task 7 | processing task
slot update_slots: id  0 | task 7 | new prompt, n_ctx_slot = 8192, n_keep = 0, n_prompt_tokens = 5000
slot update_slots: id  0 | task 7 | n_past = 5000, cache_tokens.size() = 5900, seq_id = 0, pos_min = 4400, n_swa = 1024
slot update_slots: id  0 | task 7 | forcing full prompt re-processing due to lack of cache data
slot update_slots: id  0 | task 7 | kv cache rm [0, end)
slot update_slots: id  0 | task 7 | kv cache rm [2048, end)
"""


@pytest.fixture
def result(read):  # noqa: F811
    def result(log, *arguments):
        status, out, err = read(log, "--json", *arguments)
        return status, json.loads(out) if out else err

    return result


@pytest.mark.parametrize("before", ["", LLAMA_CPP, LLAMA_CPP + "main: server is listening\n"])
def test_a_failed_load_is_a_finding_with_its_cause(result, before):
    status, found = result(before + FAILURE, "--cache-type", "f16")
    assert (status, "requires Flash Attention" in found["findings"][0]) == (1, True)


def test_a_draft_context_belongs_to_its_load_and_has_its_own_format(result):
    status, found = result(DRAFT, "--cache-type", "q8_0")
    assert (status, len(found["loads"]), found["total_bytes"]) == (0, 1, 1316 * MIB)


@pytest.mark.parametrize("lines", [COMMIT + SIZE, SIZE + COMMIT])
def test_ollamas_two_processes_may_write_in_either_order(result, lines):
    status, found = result((START + lines) * 2, "--cache-type", "f16")
    assert status == 0
    assert [(each["k"], each["total_bytes"]) for each in found["loads"]] == [
        (["f16"], 3.5 * MIB)
    ] * 2


def test_what_the_log_itself_asked_for_is_compared(result):
    status, found = result(FALLBACK)
    assert (status, "flash attention disabled" in found["findings"][0]) == (1, True)
    assert result("llama-server -m m.gguf -ctk q8_0\n" + LLAMA_CPP)[0] == 1


def test_a_quiet_log_says_how_to_make_it_speak(result):
    status, error = result("0.00.006 I log_info: verbosity = 3\n0.00.009 I main: loading model")
    assert (status, "-lv 4" in error) == (2, True)


@pytest.mark.parametrize(
    ("log", "mib", "keys", "tokens"),
    [
        ("K (f16): 160.00 MiB, V (f16): 160.00 MiB", 320, ["f16"], None),
        (
            "KV self size  = 500.25 MiB, c^KV (q8_0): 500.25 MiB, kv^T: not used",
            500.25,
            ["q8_0"],
            None,
        ),
        ("llama_new_context_with_model: kv self size  = 400.00 MB", 400, [], None),
        ("INFO [kv_cache_utils.py:1] GPU KV cache size: 1,204,864 tokens", None, [], 1_204_864),
        ("CUDA0 KV buffer size = 64.00 MiB\nCUDA1 KV buffer size = 32.00 MiB", 96, [], None),
    ],
)
def test_what_a_log_does_not_state_is_unknown_until_it_is_asked_about(
    result, log, mib, keys, tokens
):
    status, found = result(log)
    (load,) = found["loads"]
    assert (status, load["total_bytes"], load["k"], load["tokens"]) == (
        0,
        mib and mib * MIB,
        keys,
        tokens,
    )
    assert (result(log, "--cache-type", "q4_0")[0] == 2) == (not keys)


def test_a_pool_whose_summary_line_is_missing_still_counts(result):
    assert result(LLAMA_CPP.rpartition("llama_kv_cache: size")[0])[1]["total_bytes"] == 2734 * MIB


def test_reuse_that_was_lost_is_a_finding_that_names_the_window(result):
    status, found = result(LLAMA_RESEND)
    (request,) = found["requests"]
    assert (request["prompt_tokens"], request["reused_tokens"]) == (5000, 0)
    assert (request["cached_tokens"], "1,024" in request["cause"]) == (5000, True)
    (finding,) = found["findings"]
    assert (status, "0 of 5,000" in finding, "window" in finding) == (1, True, True)


def test_a_request_whose_context_was_shifted_is_read(cli, tmp_path):
    (log := tmp_path / "log").write_text(
        "W slot update_slots: id  0 | task 0 | slot context shift, n_keep = 1, n_left = 510, "
        "n_discard = 255\n"
        "I slot print_timing: id  0 | task 0 | \n"
        "prompt eval time =      25.56 ms /   401 tokens (    0.06 ms per token)\n"
        "       eval time =     193.26 ms /   300 tokens (    0.64 ms per token)\n"
        "I slot      release: id  0 | task 0 | stop processing: n_tokens = 445, truncated = 1\n"
    )
    (request,) = json.loads(cli("plan", "--log", log, "--json")[1])["requests"]
    assert (request["prompt_tokens"], request["reused_tokens"]) == (401, 0)


def test_the_last_line_says_what_was_shown_and_what_was_not(read):  # noqa: F811
    last = " ".join(read(LLAMA_CPP)[1].rpartition("\n\n")[2].split())
    assert last == "No findings. The log shows: 1 load. It does not show: any request's reuse."
    last = " ".join(read(LLAMA_RESEND)[1].rpartition("\n\n")[2].split())
    assert last.startswith("1 finding. The log shows: 1 request, which reused 0 of 5,000 tokens")
    assert last.endswith("It does not show: the cache's size.")
