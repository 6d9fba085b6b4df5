import gzip
import io
import json

import pytest

from tests import workloads

MOONCAKE = (
    '{"input_length": 1100, "hash_ids": [7, 8, 9]}\n{"input_length": 1030, "hash_ids": [7, 8, 5]}\n'
)


@pytest.fixture
def replay(cli, tmp_path):
    def run(data, *arguments):
        (tmp_path / "trace").write_bytes(data.encode() if isinstance(data, str) else data)
        return cli("replay", tmp_path / "trace", *arguments)

    return run


def totals(out):
    return [(run["reused_tokens"], run["prompt_tokens"]) for run in json.loads(out)["runs"]]


@pytest.mark.parametrize(
    "data",
    [
        MOONCAKE,
        MOONCAKE.strip().replace("1100", "1100.0"),
        "\ufeff\r\n" + MOONCAKE.replace("\n", "\r\n  \r\n"),
        MOONCAKE.encode("utf-16"),
        gzip.compress(MOONCAKE.encode("utf-8-sig"), mtime=0),
        MOONCAKE.replace("7,", f"{2**70},").replace("8,", '"8f",'),
    ],
)
def test_a_mooncake_trace_however_it_was_saved(replay, data):
    status, out, _ = replay(data, "--json")
    assert (status, totals(out)) == (0, [(1024, 2130)])


@pytest.mark.parametrize(
    "form", ["{} {} {}", "{},{}, {}", "[{}, {}, {}]", '{{"tokens": [{},{},{}]}}']
)
def test_lines_of_token_ids(replay, form):
    lines = [form.format(*ids) for ids in ([1, 2, 3], [1, 2, 3], [1, 5, 3])]
    assert totals(replay("\n".join(lines), "--json")[1]) == [(3, 9)]


BAILIAN = [
    {"chat_id": 1, "input_length": 10, "hash_ids": [0]},
    {"chat_id": 2, "input_length": 50, "hash_ids": [1, 2, 3, 4]},
    {"chat_id": 3, "input_length": 70, "hash_ids": [1, 2, 3, 5, 4]},
]
TURNS = [{"in": 130, "hash_ids": [1, 2]}, {"in": 200, "hash_ids": [1, 2, 3]}]
CONVERSATION = {
    "block_size": 64,
    "requests": [TURNS[0], {"type": "subagent", "requests": TURNS[1:]}],
}
LOCAL = CONVERSATION | {"hash_id_scope": "local"}
SESSION = {"sub_requests": [{"input_tok_ids": [1, 2, 3]}, {"input_tok_ids": [1, 2, 4]}]}


@pytest.mark.parametrize(
    "save",
    [
        lambda records: "\n".join(map(json.dumps, records)),
        lambda records: "".join(map(json.dumps, records)),
        lambda records: "\n".join(json.dumps(each, indent=2) for each in records),
        json.dumps,
        lambda records: json.dumps(records, indent=2),
    ],
    ids=["lines", "run together", "indented", "array", "indented array"],
)
@pytest.mark.parametrize(
    ("records", "arguments", "expected"),
    [
        (BAILIAN, [], (48, 130)),
        (BAILIAN, ["--block-size", 16], (48, 130)),
        ([{"input_length": 25, "hash_ids": [1, 2, 3]}] * 2, ["--block-size", 10], (24, 50)),
        ([LOCAL] * 2, [], (256, 660)),
        ([CONVERSATION] * 2, [], (128 + 128 + 192, 660)),
        ([SESSION, {"input_toks": 2, "input_tok_ids": [1, 9]}], [], (3, 8)),
        ([[1, 2, 3], [1, 2, 4]], [], (2, 6)),
    ],
)
def test_the_public_layouts_however_they_were_saved(replay, save, records, arguments, expected):
    assert totals(replay(save(records), "--json", *arguments)[1]) == [expected]


def test_standard_input(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"1 2\n1 2\n"))))
    assert totals(cli("replay", "-", "--json")[1]) == [(1, 4)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("start", ["It is ", "[", "  1. ", "2031-05-01 "])
def test_a_txt_file_may_have_a_prompt_on_each_line(cli, tmp_path, start, encoding):
    lines = [f"{start}10:0{n}] Be brief." for n in range(2)]
    (path := tmp_path / "prompts.txt").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert totals(cli("replay", path, "--json")[1]) == [(len(start) + 4, 2 * len(lines[0]))]


@pytest.mark.parametrize("text", ["1 2\n1 2", '"ab"\n"ab"', '[\n{"text": "ab"}, {"text": "ab"}]'])
def test_a_txt_file_may_have_records(cli, tmp_path, text):
    (path := tmp_path / "trace.txt").write_text(text)
    assert totals(cli("replay", path, "--json")[1]) == [(1, 4)]


def test_capacities_come_in_the_order_given(replay):
    _, out, _ = replay(MOONCAKE, "--capacity", "2k", "--capacity", 512, "--json")
    assert totals(out) == [(1024, 2130), (512, 2130)]
    assert "cached only in part: 2" in replay(MOONCAKE, "--capacity", 512)[1]


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (MOONCAKE + "\n{oops\n", [], "line 4: '{oops' is neither"),
        (MOONCAKE + "1 2 3", [], "line 3: it mixes"),
        (MOONCAKE.replace("1030", "99"), [], "line 2: 99 tokens in blocks of 512 need 1 hash_ids"),
        ('{"hash_ids": [1]}', [], "line 1: input_length must be an integer"),
        ('1 2\n{"text": "hi"}', [], "line 2: it needs hash_ids"),
        (
            '{"tokens": [], "keys": [1, 2], "input_len": 32}',
            [],
            "line 1: its list of tokens is empty",
        ),
        ("time,tokens\n1,20", [], "a plain prompt on each line must be named *.txt"),
        ("[1, 2.5]", [], "line 1: token ids must be whole"),
        ("[1, -2]", [], "line 1: token ids must be from 0"),
        (b"1 2\n\xff\n", [], "line 2"),
        (gzip.compress(MOONCAKE.encode(), mtime=0)[:-9], [], "not a whole gzip file"),
        ("\n", [], "has no requests"),
        ("[[1, 2],\n[3]", [], "line 2: the JSON array is cut short"),
        ('{"input_length": 40, "hash_ids": [1, 2]}', ["--block-size", 8], "need 5 hash_ids"),
        (json.dumps(LOCAL), ["--block-size", 8], "says otherwise"),
        ("1 2 3", ["--block-size", 8], "is for a trace of hash_ids"),
        (MOONCAKE, ["--capacity", 100], "less than one block"),
        (MOONCAKE, ["--checkpoints", 3], "need a --model"),
        (MOONCAKE, ["--plot", "hits.txt"], ".png"),
    ],
)
def test_bad_input_gets_one_line(replay, data, arguments, message):
    status, out, err = replay(data, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_model_a_plot_and_text_within_80_columns(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    trace = workloads.write(tmp_path / "trace", workloads.prompts("recent", 60))
    (config := tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text"}')
    options = "--model", config, "--eviction", "lru", "--eviction", "optimal"
    status, out, _ = cli("replay", trace, *options, "--plot", tmp_path / "hits.svg")
    assert status == 0
    assert "no checkpoint had the state" in out
    assert "GiB" in out
    assert max(map(len, out.splitlines())) <= 80
    assert "capacity, tokens" in (tmp_path / "hits.svg").read_text()
