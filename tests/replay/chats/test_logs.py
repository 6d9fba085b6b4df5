"""Each API's form of one conversation gives the prompts that OpenAI's chat form does."""

import json

import pytest

from tests.chat_traffic import RULES, TOOLS

FUNCTION, ARGUMENTS = TOOLS[0]["function"], {"id": "é7"}
MARKER = {"cache_control": {"type": "ephemeral"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id":"é7"}'}}
OPENAI = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": "Where is it?"},
    {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "In Oslo."},
]
ANTHROPIC_REPLY = [
    {"type": "thinking", "thinking": "Look.", "signature": "x"},
    {"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS},
]
OLLAMA_CALL = {"function": {"name": "find", "arguments": ARGUMENTS}}
OLLAMA_REPLY = {
    "role": "assistant",
    "content": "",
    "thinking": "Look.",
    "tool_calls": [OLLAMA_CALL],
}
OUTPUT = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
    {"type": "function_call", "id": "fc", "call_id": "c1", **CALL["function"]},
]
RESULT = {"type": "function_call_output", "call_id": "c1", "output": "In Oslo."}
RESPONSES = {"instructions": RULES, "tools": [{"type": "function", **FUNCTION}]}


def openai():
    return [{"messages": OPENAI[:stop], "tools": TOOLS[:1]} for stop in (2, 4)]


def anthropic(*headers):
    tool = {"input_schema" if k == "parameters" else k: v for k, v in FUNCTION.items()}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"text": "In Oslo."}]}
    first = [{"role": "user", "content": [{"type": "text", "text": "Where is it?", **MARKER}]}]
    second = [
        OPENAI[1],
        {"role": "assistant", "content": ANTHROPIC_REPLY},
        {"role": "user", "content": [result | MARKER]},
    ]
    systems = [[{"type": "text", "text": text} for text in (each, RULES)] for each in headers]
    systems = systems or [RULES, [{"type": "text", "text": RULES, **MARKER}]]
    return [
        {"system": systems[0], "messages": first, "tools": [tool | MARKER]},
        {"system": systems[1], "messages": second, "tools": [tool]},
    ]


def ollama():
    second = [*OPENAI[:2], OLLAMA_REPLY, {"role": "tool", "content": "In Oslo."}]
    return [openai()[0], {"messages": second, "tools": TOOLS[:1]}]


def responses():
    question = {"role": "user", "content": [{"type": "input_text", "text": "Where is it?"}]}
    return [RESPONSES | {"input": each} for each in ("Where is it?", [question, *OUTPUT, RESULT])]


def events(*each):
    return "".join(f"event: e\r\ndata: {json.dumps(one)}\r\n\r\n" for one in each) + "data: [DONE]"


def totals(result):
    return result["requests"], result["prompt_tokens"], result["reused_tokens"], result["breaks"]


@pytest.mark.parametrize("api", [openai, anthropic, ollama, responses])
def test_every_api_gives_the_same_prompts(replay, model, api):
    first = (
        f"{json.dumps(TOOLS[0])}\n#system\n{RULES}#\n#user\nWhere is it?#\n#assistant\n"
    ).encode()  # a token for each byte, and # for the special one
    added = 'Look.{"name": "find", "arguments": {"id": "é7"}}#\n#tool\nIn Oslo.#\n#assistant\n'
    total = 2 * len(first) + len(added.encode())
    assert totals(replay(api(), *model())) == (2, total, len(first), [])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: {"custom_id": "1", "url": "/v1/chat/completions", "body": body},
        lambda body: {"custom_id": "1", "params": body},
        lambda body: {"requests": [{"custom_id": "1", "params": body}]},
        lambda body: {
            "request": {"url": "http://h/v1/messages?b=1", "body": body},
            "response": None,
        },
        lambda body: {"text": "a request came", "request_body": json.dumps(body)},
        lambda body: {"messages": body["messages"], "model_parameters": {"tools": body["tools"]}},
        lambda body: {"request": "POST /api/chat HTTP/1.1", "body": f"\n{json.dumps(body)}"},
        lambda body: {"event": {"payload": body}},
        lambda body: {"log": {"entries": [{"request": {"postData": {"text": json.dumps(body)}}}]}},
        lambda body: body | {"tokens": []},
    ],
)
def test_a_request_is_found_inside_a_record(replay, wrap):
    assert totals(replay(map(wrap, openai()))) == totals(replay(openai()))


@pytest.mark.parametrize(
    "reply",
    [
        {"body": {"choices": [{"message": OPENAI[2]}]}},
        json.dumps({"choices": [{"message": OPENAI[2]}]}, indent=1),
        {"type": "message", "content": ANTHROPIC_REPLY},
        {"output": OUTPUT},
        {"body_raw": events({"type": "created"}, {"response": {"output": OUTPUT}})},
        events(
            {"choices": [{"delta": {"reasoning_content": "Look."}}]},
            {"choices": [{"delta": {"tool_calls": [CALL | {"index": 0}]}}]},
            {"choices": [], "usage": {}},
        ),
        events(
            {"index": 0, "delta": {"thinking": "Look."}},
            {"index": 1, "content_block": ANTHROPIC_REPLY[1] | {"input": {}}},
            {"index": 1, "delta": {"partial_json": '{"id":'}},
            {"index": 1, "delta": {"partial_json": '"é7"}'}},
        ),
    ],
)
def test_a_logged_reply_is_cached_too(replay, model, reply):
    first, second = openai()
    without = replay([first, second], *model())
    result = replay([{"request": first, "response": reply}, second], *model())
    generated = 'Look.{"name": "find", "arguments": {"id": "é7"}}'.encode()
    assert result["reused_tokens"] - without["reused_tokens"] == len(generated)
    assert (result["prompt_tokens"], result["breaks"]) == (without["prompt_tokens"], [])


@pytest.mark.parametrize("body", ["{}", '{"error": "busy"}', "-", 'data: {"cho', "<html>502"])
def test_an_error_or_an_empty_body_is_no_reply(replay, body):
    records = [{"request": each, "response": body} for each in openai()]
    assert replay(records)["working_set"] == replay(openai())["working_set"]


@pytest.mark.parametrize(
    ("api", "forget", "where"),
    [
        (openai, lambda m: m.pop("reasoning_content"), "messages[2].reasoning_content"),
        (ollama, lambda m: m.pop("thinking"), "messages[2].thinking"),
        (anthropic, lambda m: m["content"].pop(0), "messages[1].content[0]"),
        (anthropic, lambda m: m["content"][1].update(id="c2"), "messages[1].content[1]"),
    ],
)
def test_a_break_is_named_as_its_api_names_it(replay, api, forget, where):
    first, second = api()
    third = json.loads(json.dumps(second))
    forget(third["messages"][-2])
    third["messages"] += [{"role": "assistant", "content": "Oslo."}, OPENAI[1]]
    assert [each["where"] for each in replay([first, second, third])["breaks"]] == [where]


def test_a_response_is_followed_by_its_id_or_left_out(replay):
    first = {"request": responses()[0], "response": {"id": "r1", "output": OUTPUT}}
    second = RESPONSES | {"previous_response_id": "r1", "input": [RESULT]}
    assert totals(replay([first, second])) == totals(replay([first, responses()[1]]))
    result = replay([responses()[0], second])
    assert result["requests"] == 1
    assert "a response that the file lacks: line 2." in result["notes"][1]


def test_a_billing_header_is_named_by_its_block(replay):
    headers = [f"x-billing-header: version=2.1.7; cch={each};" for each in ("9f3a1", "bcdef")]
    (found,) = replay(anthropic(*headers))["breaks"]
    assert (found["where"], found["cause"], found["requests"]) == ("system[0].text", "changed", [2])


def test_images_are_compared_but_not_counted(replay):
    def asked(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data * 999}"}}
        return {"messages": [{"role": "user", "content": [image, {"type": "text", "text": RULES}]}]}

    same, other = replay([asked("A"), asked("A")]), replay([asked("A"), asked("B")])
    assert other["reused_tokens"] < 20 < len(RULES) < same["reused_tokens"] < 999
    assert "Requests that have some: 2." in same["notes"][1]


@pytest.mark.parametrize(
    "form",
    [lambda t: t, lambda t: {"prompt": t}, lambda t: {"input": t}, lambda t: {"prompt": [t]}],
)
def test_plain_text_goes_through_no_template(replay, model, form):
    records = [form("one\ntwo"), form("one\ntwelve")]
    assert totals(replay(records)) == totals(replay(records, *model())) == (2, 17, 6, [])


def test_other_records_of_a_proxy_are_left_out_by_line(replay):
    health = {"request": {"method": "GET", "url": "http://h/health"}}
    counting = {"url": "/v1/messages/count_tokens", "body": openai()[0]}
    result = replay([health, *openai(), counting, {"response": {"status": 200}}])
    assert totals(result) == totals(replay(openai()))
    assert "no request to generate: lines 1, 4, 5." in result["notes"][1]


@pytest.mark.parametrize(
    "other",
    [
        {"request": "GET /health HTTP/1.1", "request_body": "-"},
        {"request": "POST /v1/embeddings HTTP/2.0", "request_body": '{"input": "a text"}'},
        {"request_method": "GET", "request_uri": "/v1/responses", "request_body": ""},
        {"request": {"method": "OPTIONS", "url": "http://h/v1/chat/completions"}},
    ],
)
def test_a_web_servers_other_requests_are_left_out(replay, other):
    result = replay([other, *openai()])
    assert totals(result) == totals(replay(openai()))
    assert "no request to generate: line 1." in result["notes"][1]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"contents": []}, "it needs messages"),
        (
            {"url": "/v1/chat/completions", "body": '{"messages": [{"ro'},
            "its body is not whole JSON",
        ),
        ({"text": "200 OK", "request": {"body": '{"model": "m", "me'}}, "its body is not whole"),
        ({"request": "POST /v1/messages HTTP/1.1", "request_body": "-"}, "it has no body with"),
        ({"requests": [openai()[0], {"messages": []}]}, "in its request 2, its messages is empty"),
        ({"messages": []}, "its messages is empty"),
        ({"messages": ["hi"]}, "messages[0] must be an object"),
        ({"messages": [{"content": "hi"}]}, "messages[0] has no role"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0] has content that is neither"),
        ({"messages": OPENAI, "tools": "all"}, "its tools must be a list"),
        ([1, 2, 3], "it must be a JSON object"),
    ],
)
def test_a_record_that_cannot_be_read_is_named_by_its_line(command, record, message):
    status, out, err = command([openai()[0], record])
    assert (status, out) == (2, "")
    assert f"line 2: {message}" in err


def test_a_template_may_want_arguments_as_text_or_leave_out_tools(replay, model):
    template = (
        "{% for m in messages if m.tool_calls %}{{ '>' + m.tool_calls[0].function.arguments }}"
    )
    result = replay(openai(), *model(template + "{% endfor %}"))
    assert result["prompt_tokens"] == len('>{"id": "é7"}'.encode())
    assert "leaves out tools" in result["notes"][0]


def test_a_template_that_shows_only_lists_of_blocks_is_given_them(replay, model):
    template = "{% for m in messages %}{% for b in m.content %}{{ b.text }}{% endfor %}{% endfor %}"
    result = replay(openai()[:1], *model(template))
    assert result["prompt_tokens"] == len(RULES + "Where is it?")


def test_a_model_that_cannot_render_the_requests_says_why(command, model, tmp_path):
    refuses = "{% if messages[3] %}{{ raise_exception('no tools') }}{% endif %}a"
    _, folder = model(refuses)
    assert (
        "line 2: the model's chat template failed: no tools"
        in command(openai(), "--model", folder)[2]
    )
    (tmp_path / "own.jinja").write_text("{{ messages | length }}")
    assert command(openai(), "--model", folder, "--chat-template", tmp_path / "own.jinja")[0] == 0
    (folder / "tokenizer.json").unlink()
    assert "no tokenizer.json" in command(openai(), "--model", folder / "config.json")[2]
    assert command([[1, 2], [1, 3]], "--model", folder / "config.json")[0] == 0
