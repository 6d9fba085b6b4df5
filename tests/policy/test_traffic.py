"""Reuse under real kinds of traffic, with the default settings and ample capacity."""

import collections
import itertools

import pytest

import kvcache as kv
from tests import conversations
from tests.support import FULL, STATE, append, serve, simulate, slow, window
from tests.support import tokens as seeded

MODELS = {"hybrid": [FULL, STATE], "window": [FULL, window(1024)]}
TAG = [1001, 1002, 1003, 1004, 1005, 1006]


@pytest.fixture(params=itertools.product(MODELS, ["lru", "adaptive"]), ids="-".join)
def cache(request):
    model, eviction = request.param
    made = kv.Cache(MODELS[model], 500_000, eviction=eviction, tensors=False)
    yield made
    made.check()


@pytest.fixture
def text():
    """New tokens, which differ from all before at their first."""
    seeds = itertools.count(2000)
    return lambda count: [seed := next(seeds), *seeded(count - 1, seed)]


def ask(cache, prompt, answer=(), **hints):
    with cache.begin(prompt, **hints) as seq:
        for piece in itertools.chain(seq.chunks(), [answer] if answer else []):
            cache.step({seq: piece}).commit()
    return seq.reuse


def share(reuses):
    return sum(each.length for each in reuses) / sum(each.matched for each in reuses)


def take_turn(cache, chat, text):
    chat += text(50)
    reuse = ask(cache, chat, answer := text(50))
    chat += answer
    return reuse


def test_five_chats_take_turns(cache, text):
    chats = [text(5000) for _ in range(5)]
    assert share([take_turn(cache, chat, text) for chat in chats * 4]) > 0.995


@pytest.mark.parametrize(("answer", "titles"), [(0, 4), (200, 4), (5, 150)])
def test_short_requests_do_not_wipe_out_a_long_chat(cache, text, answer, titles):
    chat = text(30_200)
    ask(cache, chat[: 30_200 - answer], chat[30_200 - answer :])
    for _ in range(titles):
        ask(cache, text(70), text(8))
    assert ask(cache, chat + text(50)).length == 30_200


@pytest.mark.parametrize("tag", [2, 6])
def test_a_history_that_omits_the_thoughts_and_their_tag(cache, text, tag):
    chat = text(1850)
    for turn in range(6):
        chat += text(53)
        reuse = ask(cache, chat + TAG[:tag], text(400) + (answer := text(100)))
        assert reuse.matched == (len(chat) - 153 if turn else 0)
        assert reuse.length >= reuse.matched - 16
        chat += answer


@pytest.mark.parametrize(("hints", "least"), [([], 19_987), ([20_003], 20_003)])
@pytest.mark.parametrize("calls", [10, 60])
def test_a_template_drops_the_thoughts_of_a_tool_loop(cache, text, hints, least, calls):
    prompt = text(20_003)
    history = prompt.copy()
    for number in range(calls):
        thoughts, call, output = text(300), text(40), text(700)
        ask(cache, prompt, thoughts + call, checkpoint_at=() if number else hints)
        prompt, history = prompt + thoughts + call + output, history + call + output
    assert ask(cache, history + text(30)).length >= least


def agent_with_a_reminder(text, reminders, calls, output=600, thoughts=1):
    """Yields the turn's number, a prompt and its answer. `reminders` and `calls` are cycled."""
    history = text(2500)
    for turn in range(7):
        history += text(20 + 170 * (turn % 3))
        prompt = history + text(reminders[turn % len(reminders)])
        for _ in range(calls[turn % len(calls)] + 1):
            thought, words, result = text(thoughts), text(50), text(output)
            yield turn, prompt, thought + words
            prompt, history = prompt + thought + words + result, history + words + result


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "agents",
    [
        [([60], [8])],
        slow([([60], [25])]),
        [([20], [1])],
        [([1500], [3], 100)],
        [([60], [4, 0, 9, 1], 900, 200)],
        [([55, 130, 70, 210, 90, 160, 40], [4])],
        slow([([60], [8])] * 3),
        slow([([30], [3, 8]), ([60], [6]), ([200], [8, 2]), ([700], [5])]),
    ],
    ids=str,
)
def test_a_reminder_stays_through_tool_calls_and_is_then_dropped(model, agents, text):
    cache, lost = kv.Cache(MODELS[model], 500_000, tensors=False), collections.Counter()
    programs = [agent_with_a_reminder(text, *each) for each in agents]
    for requests in itertools.zip_longest(*programs):
        for agent, request in enumerate(requests):
            if request:
                turn, prompt, answer = request
                reuse = ask(cache, prompt, answer)
                lost[agent, turn] += reuse.matched - reuse.length
    assert max(count for (_, turn), count in lost.items() if turn >= 4) < 512


def test_a_reminder_of_one_length_comes_to_cost_nothing(cache, text):
    history, lost = text(2500), []
    for turn in range(7):
        history += text(300 + 170 * (turn % 3))
        reuse = ask(cache, history + text(200), answer := text(100))
        history += answer
        lost.append(reuse.matched - reuse.length)
    assert lost[4:] == [0] * 3


def test_passages_that_the_history_drops_come_to_cost_only_the_question(text):
    cache, history, lost = kv.Cache(MODELS["hybrid"], 500_000, tensors=False), text(2500), []
    for turn in range(8):
        passages, question, answer = text(1500 + 300 * turn), text(60), text(700)
        reuse = ask(cache, history + passages + question, answer)
        history += question + answer
        lost.append(reuse.matched - reuse.length)
    assert max(lost[5:]) <= 60


def test_edits_and_other_answers_among_other_chats(cache, text):
    others, chat, again = [text(4000) for _ in range(3)], text(4000), []
    for _ in range(5):
        for question in [*[text(120)] * 2, text(120)]:
            again.append(ask(cache, chat + question, answer := text(200)))
            for other in others:
                take_turn(cache, other, text)
        chat += question + answer
    assert share(again) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[5000] * 12, [20_000] * 5 + [1000] * 7])
def test_chats_that_have_ended_do_not_hold_the_room(cache, text, lengths):
    for length in lengths:
        chats = [text(length) for _ in range(3)]
        reuses = [take_turn(cache, chat, text) for chat in chats * 6]
    assert share(reuses) > 0.97


def test_a_busy_agent_does_not_wipe_out_idle_chats(cache, text):
    chats, agent, returns = [text(3000) for _ in range(4)], text(3000), []
    for _ in range(4):
        returns += [take_turn(cache, chat, text) for chat in chats]
        for _ in range(50):
            take_turn(cache, agent, text)
    assert share(returns) > 0.9


def test_a_hint_that_keeps_being_given_keeps_its_checkpoint(cache, text):
    system, reused = text(1500), []
    for _ in range(12):
        reused.append(ask(cache, system + text(1500), checkpoint_at=[1500]).length)
        for _ in range(6):
            ask(cache, text(6000), text(20))
    assert reused[2:] == [1500] * 10


def test_a_repeated_hint_outranks_checkpoints_that_save_far_more(text):
    cache = kv.Cache(MODELS["hybrid"], 500_000, checkpoints=3, sequences=1, tensors=False)
    system, reused = text(100), []
    for _ in range(6):
        reused.append(ask(cache, system + text(3000), checkpoint_at=[100]).length)
        for _ in range(3):
            ask(cache, text(3000), text(20))
    assert reused[2:] == [100] * 4


def test_short_checkpoints_take_only_their_own_room(text):
    cache, prompts = kv.Cache(MODELS["window"], 500_000, tensors=False), []
    for _ in range(100):
        prompts.append(text(70))
        ask(cache, prompts[-1], text(10))
    assert {cache.peek(prompt).length for prompt in prompts} == {69}


def test_idle_slots_hold_states_and_give_way_to_live_sequences(text):
    cache, prompts = kv.Cache(MODELS["hybrid"], 4096, checkpoints=2), [text(20) for _ in range(9)]
    for prompt in prompts:
        serve(cache, prompt)
    assert cache.stats().checkpoints == cache.stats().pools[1].size == 10
    live = [append(cache, cache.begin(), [number]) for number in range(10)]
    assert (cache.stats().checkpoints, cache.stats().pools[1].used) == (0, len(live))


def cuts(cache, prompt):
    with cache.begin(prompt) as seq:
        return list(map(len, seq.chunks()))


def test_a_prompt_that_shares_nothing_is_cut_alike_after_other_traffic(cache, text):
    first = cuts(cache, text(2000))
    conversations.run(cache, conversations.requests(conversations.KINDS["all at once"], 20))
    assert cuts(cache, text(2000)) == first
    assert first[:3] == [512] * 3
    assert first[3:] in ([463, 1], [448, 15, 1])  # a state needs one more cut than a window


def test_a_prompt_that_missed_a_state_is_also_cut_where_its_match_ends(text):
    cache, shared = kv.Cache(MODELS["hybrid"], 10_000, tensors=False), text(700)
    prompt = shared + text(1300)
    cold = set(itertools.accumulate(cuts(cache, prompt)))
    ask(cache, shared + text(1300))
    assert 700 in set(itertools.accumulate(cuts(cache, prompt))) - cold


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("kind", "count"),
    [
        ("all at once", 150),
        *(slow(kind, 400) for kind in conversations.KINDS),
    ],
)
def test_each_kind_of_traffic(model, kind, count):
    cache = kv.Cache(MODELS[model], 1_000_000, tensors=False)
    requests = conversations.requests(conversations.KINDS[kind], count)
    reused, matched = conversations.run(cache, requests)
    assert reused >= 0.9 * matched
    cache.check()


@pytest.mark.parametrize("layers", MODELS.values())
@pytest.mark.parametrize(
    ("advice", "settings", "hints"),
    [
        ("lower checkpoint_interval", {"checkpoint_interval": 500}, ()),
        ("checkpoint_at=[1500]", {}, [1500]),
    ],
)
def test_the_advice_on_a_miss_helps(layers, advice, settings, hints, text):
    first, reuses = text(4000), []
    for own_settings, own_hints in (({}, ()), (settings, hints)):
        cache = kv.Cache(layers, 500_000, tensors=False, **own_settings)
        simulate(cache, first, checkpoint_at=own_hints)
        reuses.append(cache.peek(first[:1500] + text(10)))
    assert advice in str(reuses[0])
    assert (reuses[0].length, reuses[1].length) == (0, 1500)
