"""Plans for serving engines, drafts, the host's memory, and the newest kinds of layer."""

import json

import pytest

import kvcache as kv
from tests.models import samples

MIB, GIB = 2**20, 2**30
LOOPED = {"model_type": "ouro", "num_hidden_layers": 4, "hidden_size": 256, "total_ut_steps": 4}
LOOPED |= {"num_attention_heads": 2, "head_dim": 128, "early_exit_threshold": 1.0}
HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 64, "num_attention_heads": 24}
HYBRID |= {"num_key_value_heads": 4, "linear_num_value_heads": 48}
GEMMA_4 = {"model_type": "gemma4_text", "num_hidden_layers": 60, "num_attention_heads": 32}
GEMMA_4 |= {"num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
GEMMA_4 |= {"sliding_window": 1024}
V41 = {"model_type": "deepseek_v41_text", "num_hidden_layers": 4, "o_groups": 8}
V41 |= {"head_dim": 512, "compress_ratios": [0, 0, 2, 2]}


@pytest.fixture
def run(cli, tmp_path):
    def run(config, options=""):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        status, out, err = cli("plan", path, *options.split())
        return status, out if "--json" in options else " ".join((out + err).split())

    return run


@pytest.fixture
def plan(run):
    return lambda config, options="": json.loads(run(config, f"--json {options}")[1])


def test_each_pass_of_a_looped_model_has_rows_of_its_own(plan):
    assert (plan(LOOPED)["bytes_per_token"], plan(LOOPED)["assumed"]) == (16_384, False)
    twice = samples.LLAMA_8B | {"model_type": "nanbeige", "num_loops": 2}
    assert len(kv.layers_from_config(twice)) == 64


def test_a_looped_gguf_has_rows_for_each_pass(tmp_path):
    keys = {"block_count": 3, "embedding_length": 256, "attention.head_count": 2, "num_loops": 2}
    path = samples.write_gguf(tmp_path / "blob", "nanbeige", keys)
    assert kv.layers_from_config(path) == [kv.Attention(2, 128)] * 6


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        *(("novel", x) for x in ("total_ut_steps", "mean_recurrence", "num_recursion", "n_passes")),
        *(("novel", x) for x in ("repeat_count", "num_iterations", "max_depth", "n_steps")),
        *(("llama", x) for x in ("num_loops", "total_ut_steps", "num_recursions")),
    ],
)
def test_a_loop_that_is_not_understood_is_refused_by_name(kind, field):
    with pytest.raises(kv.UnsupportedError, match=field):
        kv.layers_from_config(samples.LLAMA_8B | {"model_type": kind, field: 3})


@pytest.mark.parametrize("kind", ["llama", "novel"])
def test_a_field_that_only_sounds_like_a_loop_is_no_reason_to_refuse(kind):
    fields = {"run_name": "a", "training_steps": 50_000, "timestamp": 1_700_000_000}
    fields |= {"thought_token_id": 12, "stochastic_depth": 0.1, "repeat_penalty": 1.1}
    fields |= {"gradient_accumulation_steps": 8, "round_to_multiple_of": 64, "num_steps": 1}
    assert len(kv.layers_from_config(samples.LLAMA_8B | {"model_type": kind} | fields)) == 32


@pytest.mark.parametrize(("drafts", "mebibytes"), [(0, 149.62), (6, 1047.38)])
def test_llama_cpp_keeps_a_state_for_each_draft(plan, drafts, mebibytes):
    pools = plan(HYBRID, f"--engine llama.cpp --draft-tokens {drafts}")["pools"]
    assert pools[-1]["nbytes"] / MIB == pytest.approx(mebibytes, abs=0.006)


def test_an_mtp_layer_has_a_cache_of_its_own_in_f16(plan):
    options = "--engine llama.cpp --context 32k --cache-type q8_0 --draft-tokens 2"
    pool = plan(HYBRID | {"mtp_num_hidden_layers": 1}, options)["pools"][-1]
    assert (pool["layers"], pool["nbytes"]) == ([64], 32_768 * 4 * 256 * 2 * 2)


def test_qwen3_next_has_an_mtp_layer_that_its_config_omits(plan):
    result = plan({"model_type": "qwen3_next"}, "--engine sglang --draft-tokens 2")
    assert result["bytes_per_token"] == (12 + 1) * 2 * 256 * 2 * 2


def test_sglang_runs_48_requests_with_drafts_and_says_so(plan):
    result = plan(samples.LLAMA_8B, "--engine sglang --context 1k --budget 9GiB --draft-tokens 2")
    assert result["budget"]["requests"] == 48  # of the 72 that the memory would hold
    assert any("at most 48 requests" in note for note in result["notes"])


def test_our_cache_has_a_slot_for_each_draft(plan):
    assert plan(HYBRID, "--draft-tokens 3 --sequences 2")["pools"][-1]["size"] == 2 * (2 + 3) + 8


def test_llama_servers_checkpoints_are_in_the_hosts_memory(plan, run):
    options = "--engine llama.cpp --context 32k --sequences 4"
    host = plan(GEMMA_4, options)["host"]
    assert (host["checkpoints"], host["checkpoint_bytes"]) == (32, 800 * MIB)
    assert "up to 32 checkpoints of 800.0 MiB: 100.0 GiB for 4 slots" in run(GEMMA_4, options)[1]
    assert plan(GEMMA_4, f"{options} --checkpoints 2")["host"]["checkpoints"] == 2
    assert plan(GEMMA_4, f"{options} --swa-full")["host"]["checkpoints"] == 0


@pytest.mark.parametrize(("ram", "warm"), [("", 2), ("--cache-ram 20480", 5), ("--cache-ram 0", 0)])
def test_cache_ram_keeps_whole_conversations_warm(plan, ram, warm):
    host = plan(samples.LLAMA_8B, f"--engine llama.cpp --context 32k {ram}")["host"]
    assert host["conversations"][-1]["least_warm"] == warm  # of 4 GiB each


def test_fits_says_what_room_it_leaves_and_how_many_slots_it_assumes(run):
    options = "--engine llama.cpp --context 32k --budget 4.5GiB"
    text = run(samples.LLAMA_8B, options)[1]
    assert "1.0 GiB is kept for compute buffers" in text
    assert "That leaves 3.5 GiB, so this cache spills by 512.0 MiB" in text
    assert "This assumes 1 slot. llama-server has 4 by default" in text
    text = run(samples.LLAMA_8B, f"{options} --reserve 0 --sequences 4")[1]
    assert ("this cache fits" in text, "assumes" in text) == (True, False)


@pytest.mark.parametrize(("engine", "requests"), [("vllm", 31), ("sglang", 32)])
def test_a_budget_holds_so_many_tokens_and_requests(plan, engine, requests):
    """72 GiB less 8 of weights, at 64 KiB a token. vLLM never hands out one of its blocks."""
    options = f"--engine {engine} --context 32k --tensor-parallel 2 --budget 80GiB --weights 16GiB"
    budget = plan(samples.LLAMA_8B, options)["budget"]
    assert (budget["tokens"], budget["requests"]) == (2**20, requests)
    assert budget["formats"]["fp8"]["tokens"] == 2**21


def test_sglangs_pools_are_those_in_a_public_log(plan):
    """Qwen3.5-4B: "max_mamba_cache_size: 41" and "#tokens: 74233", in 4.28 GiB together."""
    config = HYBRID | {"num_hidden_layers": 32, "linear_num_value_heads": 32}
    state, row = 24 * (32 * 128 * 128 * 4 + 8192 * 3 * 2), 8 * 4 * 256 * 2 * 2
    options = f"--engine sglang --context 1k --budget {(41 + 1) * state + 74_233 * row}"
    budget = plan(config, options)["budget"]
    assert (budget["tokens"], budget["requests"]) == (74_233, 41 // 5)


FP8 = {"type": "float", "num_bits": 8, "dynamic": False}
MODELOPT = {"quant_method": "modelopt", "kv_cache_scheme": FP8}
PER_TENSOR = {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8 | {"strategy": "tensor"}}
PER_HEAD = PER_TENSOR | {"kv_cache_scheme": FP8 | {"strategy": "attn_head"}}
NAMED = {"producer": {"name": "modelopt"}, "quantization": {"kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("config", "quantization", "in_vllm", "in_sglang"),
    [
        (samples.LLAMA_8B, MODELOPT, "fp8", "fp8"),
        (samples.LLAMA_8B, PER_TENSOR, "fp8", "fp8"),
        (samples.LLAMA_8B, PER_HEAD, "fp8", "f16"),
        (samples.LLAMA_8B, PER_TENSOR | {"kv_cache_scheme": None}, "f16", "f16"),
        (samples.LLAMA_8B, {"quant_method": "fp8"}, "f16", "f16"),
        (samples.LLAMA_8B, "awq", "f16", "f16"),
        ({"model_type": "llava", "text_config": samples.LLAMA_8B}, MODELOPT, "fp8", "fp8"),
        (samples.DEEPSEEK_V3, NAMED, "fp8", "fp8"),
        (samples.DEEPSEEK_V3, PER_TENSOR, "f16", "fp8"),
    ],
)
def test_scales_for_the_cache_choose_the_default_format(
    plan, config, quantization, in_vllm, in_sglang
):
    def format_in(options):
        result = plan(config | {"quantization_config": quantization}, f"--engine {options}")
        return result["pools"][0]["formats"][0]

    assert (format_in("vllm"), format_in("sglang --cache-type auto")) == (in_vllm, in_sglang)
    assert format_in("vllm --cache-type bf16") == "f16"


@pytest.mark.parametrize(
    ("config", "options", "words", "is_said"),
    [
        (samples.LLAMA_8B, "--engine llama.cpp --slots 2 --context 256k", "trained", False),
        (samples.LLAMA_8B, "--engine llama.cpp --slots 2 --context 258k", "trained", True),
        (samples.LLAMA_8B, "--engine llama.cpp --checkpoints 3", "need no checkpoints", True),
        (samples.LLAMA_8B, "--engine vllm", "give --budget", True),
        (samples.LLAMA_8B, "--budget 10GiB --weights 16GB", "That leaves nothing", True),
        ({"model_type": "mistral"}, "--engine vllm", "Each token", False),
    ],
)
def test_the_text_says_only_what_holds(run, config, options, words, is_said):
    status, text = run(config, options)
    assert (status, words in text) == (0, is_said)


@pytest.mark.parametrize("engine", ["kvcache", "vllm", "sglang"])
def test_kv_heads_are_split_among_gpus_and_then_copied(plan, engine):
    def each_token(config, gpus):
        return plan(config, f"--engine {engine} --tensor-parallel {gpus}")["bytes_per_token"]

    assert [each_token(samples.LLAMA_8B, gpus) for gpus in (1, 8, 16)] == [2**17, 2**14, 2**14]
    assert each_token(samples.DEEPSEEK_V3, 8) == 61 * 576 * 2


def test_sglangs_plan_is_the_least_memory_that_runs_the_requests(plan):
    options = "--engine sglang --context 8k --sequences 3"
    total = plan(HYBRID, options)["total_bytes"]
    counts = [plan(HYBRID, f"{options} --budget {total + x}")["budget"] for x in (-MIB, MIB)]
    assert [(x["requests"], bool(x["spill_bytes"])) for x in counts] == [(2, True), (3, False)]


def test_deepseek_v41_is_sized(plan):
    row = (512 + 128) * 2  # with its indexer's key
    assert plan(V41)["bytes_per_token"] == 2 * row // 2
    sharing = V41 | {"kv_source_layer_ids": [2], "index_source_layer_ids": [2, 3]}
    assert plan(sharing)["bytes_per_token"] == row // 2


def test_layers_are_refused_where_they_would_leave_compressed_rows_out():
    with pytest.raises(kv.UnsupportedError, match="compresses several tokens into one row"):
        kv.layers_from_config(V41)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (samples.LLAMA_8B, "--engine vllm --tensor-parallel 3", "32 attention heads cannot"),
        (HYBRID, "--engine sglang --tensor-parallel 6", "cannot be split among 6 GPUs"),
        (samples.LLAMA_8B, "--engine vllm --cache-type q8_0", "not in 'q8_0'"),
        (samples.LLAMA_8B, "--engine sglang -k fp8", "one format for keys and values"),
        (samples.LLAMA_8B, "--engine vllm --block-size 24", "a multiple of 16"),
        (samples.LLAMA_8B, "--engine llama.cpp --tensor-parallel 2", "needs --engine kvcache or"),
        (samples.LLAMA_8B, "--engine vllm --checkpoints 2", "--checkpoints needs --engine"),
        (samples.LLAMA_8B, "--engine llama.cpp --cache-ram -1", "the host's free memory"),
        (
            samples.LLAMA_8B | {"quantization_config": MODELOPT | {"kv_cache_scheme": "NVFP4"}},
            "--engine vllm",
            "'nvfp4', which the model's quantization_config asks for",
        ),
        (samples.LLAMA_8B, "--reserve 1GiB", "--budget"),
        ({"model_type": "jamba"}, "--engine vllm", "cannot tell what vLLM allocates for jamba"),
        (V41, "--engine sglang", "cannot tell"),
        (V41, "--engine llama.cpp", "cannot tell"),
        (V41 | {"compress_ratios": [0, 3, 3, 3]}, "", "compress_ratios has 3"),
        (V41 | {"compress_ratios": [0]}, "", "an entry for each of 4 layers"),
        (LOOPED, "--engine llama.cpp", "cannot run ouro"),
        (LOOPED | {"total_ut_steps": 10**6}, "", "at most"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_reason(run, config, options, message):
    status, text = run(config, options)
    assert (status, message in text) == (2, True)
