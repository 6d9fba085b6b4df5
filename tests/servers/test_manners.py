"""Finding the way to a server, staying within a budget, and servers that do not cooperate."""

import json
import socket
import time

import pytest

from tests.servers.toy import Toy, serving


def refusal(cli, *arguments):
    status, out, err = cli("check", *arguments)
    assert (status, out, err.count("kvcache: ")) == (2, "", 1)
    return err.splitlines()[-1]


@pytest.mark.parametrize(
    ("base", "given", "paths"),
    [
        ("/v1", "/v1/chat/completions", ["/chat/completions"]),
        ("/v3", "", ["/chat/completions"]),
        ("/openai/v1", "/openai/", ["/completions"]),
        ("/my/llm", "/my/llm", ["/completions"]),
    ],
)
def test_any_base_path_and_either_endpoint(check, base, given, paths):
    status, report = check(Toy(base=base, paths=paths), "--max-requests", 95, path=given)
    assert (status, report["endpoint"]) == (0, base + paths[0])


def test_a_model_is_needed_only_among_several(cli, check):
    with serving(Toy(models=["a", "b"])) as url:
        assert "--model. The server has a, b" in refusal(cli, url)
        assert "no model c" in refusal(cli, url, "--model", "c")
    assert check(Toy(models=["a", "b"]), "--model", "b", "--max-requests", 30)[1]["model"] == "b"


def test_a_server_with_a_default_model_is_never_made_to_load_another(check):
    toy = Toy(models=["on disk", "served"], default_model="served")
    assert check(toy, "--max-requests", 40)[1]["model"] == "served"
    assert not any("model" in each for each in toy.requests)


@pytest.mark.parametrize("cuts_in_silence", [False, True])
@pytest.mark.parametrize("context", [200, 1024])
def test_a_small_context_gets_shorter_probes(check, context, cuts_in_silence):
    status, report = check(
        Toy(context=context, cuts_in_silence=cuts_in_silence), "--max-requests", 130
    )
    assert (status, "context allows no more" in report["not_checked"][0]) == (0, True)
    assert {each["output"] for each in report["probes"]} <= {"same", None}


def test_the_budget_holds_and_what_it_left_out_is_listed(check):
    status, report = check(toy := Toy(), "--max-requests", 100)
    assert (status, len(toy.requests) <= report["spent"]["requests"] == 100) == (0, True)
    assert "side by side" in next(e for e in report["not_checked"] if "requests 100 ran out" in e)
    check(toy := Toy(), "--max-tokens", 15_000)
    texts = [e.get("prompt") or "".join(m["content"] for m in e["messages"]) for e in toy.requests]
    assert sum(map(len, texts)) + sum(each["max_tokens"] for each in toy.requests) <= 15_000


def test_a_server_that_is_down_or_slow(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "cannot talk to" in refusal(cli, f"http://127.0.0.1:{unused.getsockname()[1]}")
    with serving(Toy(intercept=lambda _: time.sleep(1.5))) as url:
        assert "did not answer within 1 s" in refusal(cli, url, "--timeout", 1)


@pytest.mark.parametrize(
    "nonsense",
    [b"<html>", b"[]", b"{}", b'{"choices": [{"text": 5}]}', b"[" * 100_000, b"\xff\x1b[2J"],
    ids=lambda data: repr(data[:12]),
)
def test_nonsense_gets_one_line(cli, nonsense):
    with serving(Toy(intercept=lambda _: (200, {}, nonsense))) as url:
        line = refusal(cli, url)
    assert ("gives no completion" in line, "\x1b" in line, len(line) < 500) == (True, False, True)


def test_errors_in_the_middle_are_not_findings(check):
    status, report = check(Toy(intercept=lambda n: n > 30 and n % 17 == 0 and (500, {}, b"oops")))
    assert (status, report["findings"]) == (0, [])
    assert any("status 500: oops" in line for line in report["not_checked"])


def test_a_server_that_stops_half_way_leaves_what_was_learnt(cli):
    with serving(Toy(intercept=lambda n: n > 50 and (401, {}, b""))) as url:
        status, out, err = cli("check", url, "--json")
    assert (status, "wants an API key" in err) == (2, True)
    assert json.loads(out)["probes"]


def test_a_redirect_to_another_server_is_not_followed(cli):
    with serving(other := Toy()) as elsewhere:
        moved = 307, {"Location": f"{elsewhere}/v1/completions"}, b""
        with serving(Toy(intercept=lambda _: moved)) as url:
            assert "not followed" in refusal(cli, url)
    assert not other.requests


def test_the_key_comes_from_the_environment_and_is_never_shown(cli, check, monkeypatch):
    with serving(Toy(key="right")) as url:
        assert "put it in KVCACHE_API_KEY" in refusal(cli, url)
        monkeypatch.setenv("OPENAI_API_KEY", "s3cret")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        assert refusal(cli, url).endswith("refuses the API key in OPENAI_API_KEY (status 401)")
        assert "s3cret" not in refusal(cli, url.replace("//", "//me:s3cret@"))
    monkeypatch.setenv("KVCACHE_API_KEY", "s3cret")
    with serving(Toy(intercept=lambda _: (400, {}, b"you sent s3cret"))) as url:
        assert refusal(cli, url).endswith("you sent [the key]")
    assert check(Toy(key="s3cret"), "--max-requests", 95)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ftp://127.0.0.1"], "looks like"),
        (["127.0.0.1:1"], "give its URL"),
        (["self", "--model", "m"], "is for a server's URL"),
        (["http://127.0.0.1:1", "--examples", "3"], "is not for a server"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_any_request(cli, arguments, words):
    assert words in refusal(cli, *arguments)


def test_a_server_that_dies_behind_a_proxy_is_not_passed(cli):
    with serving(Toy(intercept=lambda number: number > 36 and (502, {}, b"Bad Gateway"))) as url:
        status, _, err = cli("check", url)
    assert (status, "has stopped working" in err) == (2, True)


def test_half_an_emoji_is_sent_back_as_it_came(cli):
    with serving(toy := Toy(models=["m\ud83d"])) as url:
        assert cli("check", url, "--max-requests", 95)[0] == 0
    assert toy.requests[-1]["model"] == "m\ud83d"
