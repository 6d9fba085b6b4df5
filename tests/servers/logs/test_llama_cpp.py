"""Loads of llama.cpp. The lines follow its format strings."""

# ruff: noqa: E501

import pytest

from tests.servers.logs.llama_lines import READY, request, start

MIB = 2**20
CONTEXT = "I llama_context: constructing llama_context\n"
MODEL = "I llama_model_loader: loaded meta data with 30 key-value pairs\n"
NO_FLASH = "E llama_init_from_model: quantized V cache requires flash_attn to be enabled\n"
EXIT = "E cmn  common_init_: failed to create context with model 'm.gguf'\nE srv  llama_server: exiting due to model loading error\n"
TRIAL = "E llama_init_from_model: failed to initialize the context: the drafter needs its target"


def pool(mib, allocated=None, shared=0):
    allocated = mib if allocated is None else allocated
    return (
        "W llama_kv_cache: layer   0: sharing with layer 9. k = 0x10, v = 0x20\n" * shared
        + f"I llama_kv_cache:      CUDA0 KV buffer size = {allocated:8.2f} MiB\n" * bool(allocated)
        + f"I llama_kv_cache: size = {mib:7.2f} MiB (  4096 cells,   4 layers,  1/1 seqs), K (f16): {mib / 2:7.2f} MiB, V (f16): {mib / 2:7.2f} MiB\n"
    )


@pytest.mark.parametrize("note", [" (this warning is normal during memory fitting)", ""])
@pytest.mark.parametrize("load", ["", MODEL + CONTEXT + pool(64)])
def test_an_error_is_no_failure_if_the_server_goes_on_to_serve(read, note, load):
    result = read(start(), TRIAL, note, "\n", load, READY, request(100))
    assert (result.status, [each["failed"] for each in result.loads]) == (0, [False] * bool(load))


def test_a_failed_start_stays_one_when_the_next_start_works(read):
    result = read(start(), NO_FLASH, start(4), MODEL, CONTEXT, pool(64), READY)
    assert (result.status, [each["failed"] for each in result.loads]) == (1, [True, False])


@pytest.mark.parametrize("trial", ["", NO_FLASH, TRIAL + "\n"])
def test_a_failed_load_is_told_once_with_its_own_cause(read, trial):
    (finding,) = read(start(4), trial, MODEL, NO_FLASH, EXIT).findings
    assert finding.endswith("quantized V cache requires flash_attn to be enabled")


def test_todays_quiet_log_is_known_to_be_quiet(read):
    assert "-lv 4" in read(start(), READY, request(500)).summary
    assert read(start(), READY).error.endswith("started with `-lv 4`\n")
    assert "-lv 4" not in read(start(4), CONTEXT, pool(64), READY, request(500)).summary


@pytest.mark.parametrize("own", [0, 16])
def test_layers_that_a_drafter_borrows_are_counted_once(read, own):
    draft = "I common_speculative_init_result: loading draft model 'd.gguf'\n"
    result = read(CONTEXT, pool(800), draft, MODEL, CONTEXT, pool(64, own, shared=3), READY)
    assert (len(result.loads), result.total_bytes) == (1, (800 + own) * MIB)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("llama_kv_cache: size =  96.00 MiB (  4096 cells,  6 layers,  1/1 seqs)", "full"),
        ("llama_kv_cache: size =  96.00 MiB (  4096 cells,  6 layers), K (f16): 48.00 MiB, V (f", "full"),
        ("llama_memory_recurrent: size =  96.00 MiB (  4096 cells,  6 layers)", "recurrent"),
    ],
)  # fmt: skip
def test_a_size_line_without_its_halves_gives_the_size_and_no_format(read, line, kind):
    (found,) = read(line).loads[0]["pools"]
    assert (found["kind"], found["nbytes"], found["formats"]) == (kind, 96 * MIB, {})
    assert read(line, options=["--cache-type", "f16"]).status == 2


def test_deepseek_v4s_compressor_states_count(read):
    state = "I llama_dsv4_comp_state:      CUDA0 DSV4 csa state buffer size =    12.00 MiB\n"
    result = read(CONTEXT, pool(64), state, options=["--cache-type", "f16"])
    assert (result.status, result.loads[0]["devices"]) == (0, {"CUDA0": 76 * MIB})
