import itertools

import numpy as np
import pytest

import kvcache as kv
from kvcache.engine import tiny_model
from tests.engine import reference

KINDS = ["window", "full", "chunk", "recurrent"]
MIXES = [mix for size in range(1, 5) for mix in itertools.combinations(KINDS, size)]


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def send(model, cache, prompt, answer=0):
    with cache.begin(prompt) as seq:
        logits = [model.prefill(cache, seq)]
        for _ in range(answer):
            logits.append(model.forward(cache, {seq: [logits[-1].argmax()]})[0])
    return seq, np.array(logits)


@pytest.mark.parametrize("mix", MIXES, ids="+".join)
@pytest.mark.parametrize("format", ["f32", "q8_0"])
def test_warm_logits_match_a_cache_free_pass_and_a_resend_is_bit_identical(mix, format):
    model = tiny_model(mix, window=16)
    cache = kv.Cache(model.layers, 1024, k=format, v=format, max_batch=24, checkpoint_interval=32)
    first, cold = send(model, cache, prompt_of(70), 40)
    again, warm = send(model, cache, prompt_of(70), 40)
    assert again.reuse.length == 69
    assert warm.tobytes() == cold.tobytes()
    # A value on the edge between two q8_0 codes may round the other way in float64.
    tolerance = 1e-4 if format == "f32" else 5e-3
    for prompt, least in (([*first.tokens, 1, 2, 3], 110), (prompt_of(70)[:41] + [7] * 9, 32)):
        seq, logits = send(model, cache, prompt, 5)
        assert seq.reuse.length >= least
        np.testing.assert_allclose(
            logits, reference.logits(model, seq.tokens, format)[-6:], atol=tolerance
        )
    cache.check()


@pytest.mark.parametrize(("prompt", "answer"), [(40, 150), (40, 80), (168, 150), (230, 128)])
def test_a_hybrid_gives_the_same_answer_four_times(prompt, answer):
    model = tiny_model(["recurrent", "full"])
    cache = kv.Cache(model.layers, 1024, block_size=16, checkpoint_interval=128)
    runs = [send(model, cache, prompt_of(prompt), answer) for _ in range(4)]
    assert [seq.reuse.length for seq, _ in runs] == [0] + [prompt - 1] * 3
    assert len({logits.tobytes() for _, logits in runs}) == 1


def test_the_state_remembers_for_hundreds_of_tokens():
    model = tiny_model(["recurrent"])
    cache = kv.Cache(model.layers, 1024)
    a, b = (send(model, cache, prompt_of(50, seed) + prompt_of(200))[1] for seed in (1, 2))
    assert np.abs(a - b).max() > 0.1


def test_a_ragged_batch_gives_each_sequence_its_own_logits():
    model = tiny_model(KINDS, window=8)
    cache = kv.Cache(model.layers, 1024, k="f32", v="f32")
    prompts = [prompt_of(length, length) for length in (1, 30, 7)]
    together = model.forward(cache, {cache.begin(): prompt for prompt in prompts})
    alone = [reference.logits(model, prompt, "f32")[-1] for prompt in prompts]
    np.testing.assert_allclose(together, alone, atol=1e-4)


def test_an_unknown_token_or_another_models_cache_is_refused():
    model = tiny_model(["full"])
    cache, other = kv.Cache(model.layers, 8), kv.Cache(tiny_model(["window"]).layers, 8)
    with pytest.raises(kv.InvalidInputError, match="vocabulary"):
        model.forward(cache, {cache.begin(): [256]})
    with pytest.raises(kv.InvalidInputError, match="another model"):
        model.forward(other, {other.begin(): [1]})
    assert cache.stats().pools[0].used == 0
