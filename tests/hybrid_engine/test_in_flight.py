"""Conversations with a hybrid model, through a scheduler that runs ahead of its worker."""

import random

import pytest

from tests.hybrid_engine.scheduler import Request, Scheduler
from tests.hybrid_engine.worker import VOCABULARY, cold_answer

MODELS = {"full+state": [None], "full+window+state": [None, 8]}
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(20)]
CLIENTS, CONVERSATIONS, TURNS, CAPACITY = 6, 24, 3, 960


def conversation(windows, rng, system):
    """Yield each request, its right answer, and how much of it the turn before has computed."""
    history, computed = system, 0
    for _ in range(TURNS):
        prompt = history + rng.choices(range(1, VOCABULARY), k=rng.randint(1, 50))
        max_tokens = rng.randint(16, 96)
        answer = cold_answer(windows, prompt, max_tokens)
        tokens = prompt + answer
        guesses = [token if rng.random() < 0.7 else token + 1 for token in tokens + [1] * 4]
        if rng.random() < 0.2:  # the client gives up, in the prompt or the answer, and asks again
            cancel_at = rng.randrange(len(history), len(tokens))
            yield Request(prompt, max_tokens, guesses, cancel_at), answer, computed
        yield Request(prompt, max_tokens, guesses), answer, computed
        history, computed = tokens, len(tokens) - 1


def serve(windows, seed, depth, capacity=CAPACITY, conversations=CONVERSATIONS):
    """Check every answer. Return what happened, and whether each later turn reused the last."""
    rng = random.Random(seed)
    system = rng.choices(range(1, VOCABULARY), k=rng.randint(20, 50))
    unbegun = [list(conversation(windows, rng, system)) for _ in range(conversations)]
    scheduler = Scheduler(windows, capacity, page_size=[16, 4, 1][seed % 3], depth=depth)
    turns_of, reused_answer = {}, []

    def send(turns):
        if turns := turns or (unbegun and unbegun.pop()):
            turns_of[turns[0][0]] = turns
            scheduler.waiting.append(turns[0][0])

    for _ in range(CLIENTS):
        send([])
    for number in range(10_000):
        scheduler.step()
        if number % 16 == 0:
            scheduler.cache.check()
        while scheduler.ended:
            (request, answer, computed), *rest = turns_of.pop(scheduler.ended.pop())
            is_cancelled = request.cancel_at is not None
            assert request.answer == (answer[: len(request.answer)] if is_cancelled else answer)
            if computed:
                reused_answer.append(request.reused >= computed)
            send(rest)
        if not turns_of:
            break
    assert not turns_of, "the scheduler is stuck"
    scheduler.cache.check()
    assert not any(pool.used for pool in scheduler.cache.stats().pools)
    scheduler.cache.clear()
    assert all(pool.free == pool.size for pool in scheduler.cache.stats().pools)
    return scheduler.counts, reused_answer


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", MODELS)
def test_work_in_flight_gives_the_cold_answers_at_nearly_the_synchronous_cost(model, seed):
    counts, reused_answer = serve(MODELS[model], seed, depth=3)
    synchronous, _ = serve(MODELS[model], seed, depth=1)
    for event in (
        "jobs planned before their token",
        "passes behind two others",
        "accepted drafts",
        "rejected drafts",
        "lookahead cells",
        "updates in place",
        "states handed over in flight",
        "ends in flight",
        "cancels in flight",
        "preemptions",
    ):
        assert counts[event], event
    assert not synchronous["jobs planned before their token"]
    assert sum(reused_answer) > len(reused_answer) / 2  # the others were evicted
    assert counts["computed tokens"] <= 1.15 * synchronous["computed tokens"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", MODELS)
def test_with_room_every_turn_reuses_the_whole_answer_before_it(model, seed):
    _, reused_answer = serve(MODELS[model], seed, depth=3, capacity=8192, conversations=CLIENTS)
    assert len(reused_answer) >= CLIENTS * (TURNS - 1)
    assert all(reused_answer)
