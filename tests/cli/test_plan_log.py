import json
import textwrap

import pytest

MIB = 2**20
LLAMA_CPP = """\
llama_model_loader: loaded meta data with 40 key-value pairs and 444 tensors from a.gguf
print_info: general.name     = [bold]Gemma
llama_context: constructing llama_context
llama_kv_cache_iswa: creating non-SWA KV cache, size = 131072 cells
llama_kv_cache:      CUDA0 KV buffer size =  2048.00 MiB
llama_kv_cache:        CPU KV buffer size =   512.00 MiB
llama_kv_cache: size = 2560.00 MiB (131072 cells,   5 layers,  1/1 seqs), K (f16): 1280.00 MiB, V (f16): 1280.00 MiB
llama_kv_cache_iswa: creating     SWA KV cache, size = 1536 cells
llama_kv_cache:      CUDA0 KV buffer size =   174.00 MiB
llama_kv_cache: size =  174.00 MiB (  1536 cells,  29 layers,  1/1 seqs), K (f16):   87.00 MiB, V (f16):   87.00 MiB
"""  # noqa: E501
OLDER = """\
llama_model_loader: loaded meta data with 22 key-value pairs
llama_kv_cache_init:      Metal KV buffer size =   544.00 MiB
llama_new_context_with_model: KV self size  =  544.00 MiB, K (q8_0):  272.00 MiB, V (q8_0):  272.00 MiB
"""  # noqa: E501
OLLAMA = """\
level=WARN source=server.go:230 msg="kv cache type not supported by model" type=q8_0
level=INFO source=server.go:400 msg="starting runner" cmd="ollama runner --ollama-engine"
level=INFO source=runner.go:1 msg=load request="{Operation:fit KvSize:4096 KvCacheType: NumThreads:8}"
level=DEBUG source=device.go:251 msg="kv cache" device=CUDA0 size="3.0 GiB"
level=INFO source=runner.go:1 msg=load request="{Operation:commit KvSize:4096 KvCacheType: NumThreads:8}"
level=INFO source=device.go:251 msg="kv cache" device=CUDA0 size="1.5 GiB"
level=INFO source=device.go:256 msg="kv cache" device=CPU size="384.0 MiB"
"""  # noqa: E501


@pytest.fixture
def read(cli, tmp_path):
    def read(log, *arguments):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        return cli("plan", "--log", tmp_path / "log", *arguments)

    return read


@pytest.mark.parametrize(
    "log",
    [
        LLAMA_CPP,
        LLAMA_CPP.replace("\n", "\r\n").encode("utf-16"),
        LLAMA_CPP.encode("utf-8-sig") + b"\xff\xfe tokens",
        textwrap.indent(LLAMA_CPP, "Jan 02 10:00:00 host ollama[12]: 0.01.123 \x1b[32mI \x1b[0m"),
        "\n".join(textwrap.fill(line, 70) for line in LLAMA_CPP.splitlines()),
        LLAMA_CPP.replace(".00", ",00").replace("\n", "\r"),
    ],
    ids=["clean", "utf-16", "stray bytes", "stamps and colours", "wrapped", "commas and CR"],
)
def test_a_log_however_it_was_captured(read, log):
    (load,) = json.loads(read(log, "--json")[1])["loads"]
    assert [(p["kind"], p["nbytes"], p["cells"]) for p in load["pools"]] == [
        ("full", 2560 * MIB, 131_072),
        ("window", 174 * MIB, 1536),
    ]
    assert load["devices"] == {"CUDA0": 2222 * MIB, "CPU": 512 * MIB}


def test_another_format_than_was_asked_for_exits_1(read):
    status, out, _ = read(LLAMA_CPP, "--cache-type", "q8_0")
    assert status == 1
    assert "keys were asked for in q8_0, but are in f16" in out
    assert "[bold]Gemma" in out
    assert read(OLDER, "--cache-type", "Q8_0")[0] == 0


def test_several_loads_are_told_apart(read):
    result = json.loads(read(LLAMA_CPP + OLLAMA + OLDER * 2, "--json", "-k", "q8_0")[1])
    assert [load["k"] for load in result["loads"]] == [["f16"], ["f16"], ["q8_0"], ["q8_0"]]
    assert len(result["findings"]) == 2


def test_ollamas_own_engine_counts_only_the_load_that_it_commits_to(read):
    status, out, _ = read(OLLAMA, "--cache-type", "q8_0", "--json")
    (load,) = json.loads(out)["loads"]
    assert (status, load["devices"]) == (1, {"CUDA0": 1536 * MIB, "CPU": 384 * MIB})
    assert load["warnings"] == ["kv cache type not supported by model type=q8_0"]


@pytest.mark.parametrize(
    ("log", "message"),
    [("hello", "shows no KV cache"), (OLLAMA.splitlines()[-1], "not its format")],
)
def test_a_log_that_cannot_answer_says_so(read, log, message):
    status, _, err = read(log, "--cache-type", "q8_0")
    assert (status, message in err) == (2, True)


def test_llama_cpps_own_figures_replace_ollamas_estimate(read):
    log = OLLAMA.replace(" --ollama-engine", "") + OLDER
    (load,) = json.loads(read(log, "--json")[1])["loads"]
    assert (load["k"], load["devices"], len(load["warnings"])) == (
        ["q8_0"],
        {"Metal": 544 * MIB},
        1,
    )


def test_a_cache_that_could_not_be_allocated_is_a_finding(read):
    log = "CPU KV buffer size = 1024.00 MiB\nllama_init: failed to allocate buffer for kv cache"
    status, out, _ = read(log)
    assert (status, "could not be allocated" in out) == (1, True)


def test_a_format_that_the_model_has_no_use_for_is_not_confirmed(read):
    log = "size = 62.81 MiB (1 cells, 30 layers, 1 seqs), R (f32): 2.81 MiB, S (f32): 60.00 MiB"
    status, _, err = read(log, "--cache-type", "q8_0")
    assert (status, "stores no keys or values" in err) == (2, True)
