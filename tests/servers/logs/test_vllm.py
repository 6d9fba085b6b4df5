"""The lines follow the format strings of vLLM 0.35."""

# ruff: noqa: E501

import pytest

GIB = 2**30


def said(*texts, level="INFO"):
    return "".join(f"(EngineCore pid=7) {level} 03-04 09:00:01 [a.py:1] {text}\n" for text in texts)


def engine(dtype="auto", caching=True):
    return said(
        "Initializing a V1 LLM engine (v0.35.0) with config: model='org/m', speculative_config=None, "
        f"dtype=torch.bfloat16, kv_cache_dtype={dtype}, enable_prefix_caching={caching}, pooler_config=None"
    )


def traceback(exception, level="ERROR"):
    lines = "Traceback (most recent call last):", '  File "a.py", line 1', "    raise ValueError("
    return said(*lines, exception, level=level)


SIZES = said(
    "Available KV cache memory: 6.5 GiB",
    "GPU KV cache size: 53,248 tokens, Maximum concurrency for 8,192 tokens per request: 6.50x",
)
READY = "(APIServer pid=6) INFO:     Application startup complete.\n"
FAILED = said("EngineCore failed to start.", level="ERROR")
PASSED_ON = "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}\n"
STATS = "Engine 000: Running: 1 reqs, Waiting: 0 reqs, {}GPU KV cache usage: 9.0%, Prefix cache hit rate: {}%, External prefix cache hit rate: 3.0%"


@pytest.mark.parametrize("sizes", [SIZES, ""], ids=["late", "before any size"])
@pytest.mark.parametrize(
    "exception",
    ["ValueError: too few blocks", "torch.OutOfMemoryError: CUDA out of memory.", "AssertionError"],
)
def test_a_failed_start_is_a_failed_load_with_its_cause(read, sizes, exception):
    result = read(
        engine(), sizes, FAILED, traceback(exception), traceback("KeyError: 1"), PASSED_ON
    )
    assert (result.status, [each["cause"] for each in result.loads]) == (1, [exception])


@pytest.mark.parametrize("end", [PASSED_ON, ""])
def test_a_start_that_ends_in_a_traceback_has_failed(read, end):
    (load,) = read(engine(), traceback("OSError: no such file"), end).loads
    assert (load["failed"], load["cause"]) == (True, "OSError: no such file")


def test_a_failure_whose_cause_is_not_in_the_log_is_given_none(read):
    result = read(engine(), PASSED_ON)
    assert (result.loads[0]["cause"], "does not say why" in result.findings[0]) == (None, True)


def test_a_traceback_that_the_server_survives_is_no_failure(read):
    banner = said("vLLM API server version 0.35.0")
    harmless = traceback("ImportError: a plugin"), traceback("OSError: probe", "WARNING")
    assert read(banner, harmless[0], engine(), harmless[0], SIZES, harmless[1]).status == 0
    assert read(engine(), SIZES, READY, harmless[0]).status == 0


def test_a_start_that_is_not_over_is_no_verdict(read):
    result = read(engine())
    assert (result.status, "vLLM" in result.error, "llama" in result.error) == (2, True, False)
    assert "that the last load finished" in read(engine(), SIZES).summary
    assert "finished" not in read(engine(), SIZES, READY).summary


def test_a_crash_while_serving_is_no_failed_load(read):
    crash = said("EngineCore encountered a fatal error.", level="ERROR")
    result = read(engine(), SIZES, READY, crash, traceback("RuntimeError: CUDA error"))
    assert ([each["failed"] for each in result.loads], result.status) == ([False], 1)
    assert "crashed while it was serving (RuntimeError: CUDA error)" in result.findings[0]


def test_the_format_the_block_size_the_hit_rate_and_that_caching_is_off(read):
    resolved = "FlashInfer resolved query dtypes: prefill=torch.bfloat16, decode=torch.bfloat16, decode_backend=xqa, kv_cache_dtype=torch.float8_e5m2, arch=sm90"
    block = "Setting attention block size to 528 tokens to ensure that attention page size is >= mamba page size."
    result = read(engine(caching=False), said(resolved, block), SIZES, said(STATS.format("", 0.0)))
    (load,) = result.loads
    facts = load["k"], load["block_size"], load["hit_rate"], load["prefix_caching"]
    assert facts == (["fp8_e5m2"], 528, 0, False)
    assert "--enable-prefix-caching" in result.findings[0]


def test_each_start_is_a_load_and_auto_is_no_format(read):
    first = engine(), SIZES, SIZES, READY, said(STATS.format("", 10.0), STATS.format("", 61.5))
    result = read(*first, engine("fp8"), SIZES)
    facts = [(each["k"], each["hit_rate"], each["tokens"]) for each in result.loads]
    assert (result.status, facts) == (0, [([], 0.615, 53_248), (["fp8"], None, 53_248)])


@pytest.mark.parametrize("start", [engine(), ""])
def test_the_size_that_the_cache_was_extended_to_replaces_the_estimate(read, start):
    real = said("Extended KV cache to 3712 blocks (7.25 GiB).", "GPU KV cache size: 59,392 tokens")
    (load,) = read(start, SIZES, real).loads
    assert (load["total_bytes"], load["tokens"]) == (7.25 * GIB, 59_392)


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        (STATS.format("Preemptions: 4, ", 5.0), "--max-num-seqs"),
        ("VLLMValidationError: This model's maximum context length is 8192 tokens. However, your prompt contains 9000 input tokens", "--max-model-len"),
        ("ValueError: The decoder prompt (length 9000) is longer than the maximum model length of 8192.", "--max-model-len"),
    ],
)  # fmt: skip
def test_a_request_that_was_refused_or_evicted_is_a_finding(read, line, setting):
    (finding,) = read(engine(), SIZES, READY, said(line, level="ERROR")).findings
    assert setting in finding


def test_caching_that_was_off_is_told_with_its_load(read):
    log = (engine(caching=each) + SIZES + READY for each in (True, False, True))
    assert "nothing is reused (load 2)" in read(*log).findings[0]


@pytest.mark.parametrize(
    "head",
    [
        "Received request cmpl-1: prompt:",
        "Request cmpl-1 details: prompt:",
        "Generated response cmpl-1: output:",
        "Receive: obj=GenerateReqInput(text=",  # SGLang's
    ],
)
def test_an_error_that_a_prompt_quotes_is_no_finding(read, head):
    error = "This model's maximum context length is 4096 tokens."
    assert read(engine(), SIZES, READY, said(f"{head} {error!r}")).status == 0
    assert read(engine(), SIZES, READY, said(f"{head} 'Hi'", error)).status == 1
