"""Ollama's Go runners and its MLX runner. The lines follow its calls to `slog`."""

import pytest

MLX = 'level=INFO source=client.go:391 msg="starting mlx runner subprocess" model=q:4b port=61\n'
FREED = 'level=WARN source=prefix_cache.go:252 msg="failed to restore cache, freeing all caches"\n'


def slot(prompt, held, used=0, nbytes=None):
    asked = f'level=DEBUG msg="completion request" images=0 prompt={nbytes} format=""\n'
    return asked * bool(nbytes) + (
        f'level=DEBUG source=cache.go:151 msg="loading cache slot" id=0 cache={held} '
        f"prompt={prompt} used={used} remaining={prompt - used}\n"
    )


def lookup(total, matched, cached):
    return (
        f'level=INFO source=prefix_cache.go:125 msg="cache {"hit" if cached else "miss"}" '
        f"total={total} matched={matched} cached={cached} left={total - cached}\n"
    )


@pytest.mark.parametrize("nbytes", [None, 4999], ids=["no bytes logged", "a token a byte"])
def test_prompts_of_one_length_are_a_guess_and_no_finding(read, cli, tmp_path, nbytes):
    result = read(slot(5000, 0, nbytes=nbytes), slot(5000, 5040, nbytes=nbytes))
    assert (result.status, result.requests[1]["cause"]) == (0, None)
    assert "A guess, and no finding: request 2" in cli("plan", "--log", tmp_path / "log")[1]


def test_prompts_that_differ_in_bytes_are_not_even_a_guess(read):
    result = read(slot(5000, 0, nbytes=19_300), slot(5000, 5040, nbytes=19_750))
    assert (result.findings, result.guesses) == ([], [])


def test_a_miss_with_the_same_tokens_and_bytes_is_a_lost_resend(read):
    resend = slot(5000, 0, nbytes=19_300), slot(5000, 5040, nbytes=19_300)
    result = read(*resend, slot(5100, 5040, 5040), slot(900, 5140))
    assert result.counts == [(5000, 0), (5000, 0), (5100, 5040), (900, 0)]
    (finding,) = result.findings
    assert ("0 of 5,000" in finding, "window" in finding) == (True, True)


def test_a_changing_prefix_shows_in_what_was_used(read):
    turns = [slot(n + 300, n + 40, 700) for n in (5000, 5300, 5600)]
    assert "parting at token 700 of 5,000" in read(slot(5000, 0), *turns).findings[0]


@pytest.mark.parametrize(
    "message",
    [
        '"truncating input prompt" limit=2048 prompt=7000 keep=5 new=2048',
        '"truncating input messages which exceed context length" truncated=3',
        '"context limit hit - shifting" id=0 limit=2048 input=2048 keep=5 discard=1021',
    ],
)
def test_what_was_cut_to_fit_is_a_finding_with_the_setting(read, message):
    (finding,) = read(f"level=WARN source=runner.go:187 msg={message}\n" * 2).findings
    assert ("num_ctx" in finding, "2 times" in finding) == (True, True)


def test_the_mlx_runners_requests_are_read(read):
    result = read(MLX, lookup(9000, 0, 0), lookup(9900, 9000, 8191))
    assert (result.status, result.counts) == (0, [(9000, 0), (9900, 8191)])
    assert (result.loads[0]["model"], result.total_bytes) == ("q:4b", None)
    assert "809 tokens that matched and were computed again" in result.summary


@pytest.mark.parametrize(("before", "cause"), [(FREED, "failed to restore"), ("", "no snapshot")])
def test_a_match_that_the_mlx_runner_lost_is_a_finding(read, before, cause):
    (finding,) = read(MLX, lookup(9000, 0, 0), before, lookup(9900, 9000, 0)).findings
    assert ("0 of 9,000" in finding, cause in finding) == (True, True)


def test_the_mlx_runner_confirms_no_format(read):
    assert read(MLX, lookup(900, 0, 0), options=["--cache-type", "q8_0"]).status == 2
