import random

import pytest

from tests.chat_traffic import CHATML, FORGETS_THINKING, NAMES, RULES, TOOLS, requests, sentence

SYSTEM = "messages[0].content"
HYBRID = {"model_type": "qwen3_5_text"}
WINDOW = {"model_type": "gemma3_text", "sliding_window": 64}


def named(result):
    return [(each["where"], each["cause"]) for each in result["breaks"]]


def computed(result):
    return result["prompt_tokens"] - result["reused_tokens"]


def chat(*texts, system=RULES):
    roles = ("user", "assistant") * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}, *turns]}


def flat(body):
    lines = (f"{each['role']}: {each['content']}\n" for each in body["messages"])
    return {"prompt": "".join(lines) + "assistant:"}


@pytest.mark.parametrize(
    "traits",
    [
        (),
        ("same question",),
        ("same question", "user's name"),
        ("same question", "user's id"),
        ("same question", "applications"),
    ],
)
@pytest.mark.parametrize("replies", [False, True])
def test_sound_traffic_has_no_breaks_and_no_doubts(replay, model, traits, replies):
    result = replay(requests(*traits, replies=replies), *model())
    assert result["breaks"] == []
    is_advice = ["as with a user's name" in note for note in result["notes"]]
    assert is_advice == [True] * ("user's name" in traits)
    assert result["mended_hit_rate"] == result["hit_rate"]


@pytest.mark.parametrize(
    ("fault", "where", "cause", "count"),
    [
        ("time", SYSTEM, "changed", 119),
        ("start time", SYSTEM, "changed", 19),
        ("counter", SYSTEM, "changed", 119),
        ("request id", SYSTEM, "changed", 119),
        ("mood", SYSTEM, "changed", 100),
        ("salt", "cache_salt", "changed", 100),
        ("tool order", "tools", "reordered", None),
        ("key order", "tools[", "reordered", 40),
        ("tool added", "tools", "inserted", 20),
        ("tool removed", "tools", "removed", 20),
        ("tool changed", "tools[1]", "changed", 20),
        ("shortened", "messages[", "changed", 40),
        ("no thinking", "messages[", "removed", 40),
        ("context", "messages[", "changed", 60),
        ("inserted", "messages[2]", "inserted", 20),
        ("swapped", "messages[1]", "reordered", 20),
        ("sliding", "messages[1]", "removed", 20),
        ("reminder", "messages[", "removed", 100),
    ],
)
def test_a_planted_fault_is_named(replay, fault, where, cause, count):
    (found,) = replay(requests(fault))["breaks"]
    assert (found["where"][: len(where)], found["cause"]) == (where, cause)
    assert found["before"] != found["after"]
    assert found["lost"] > 0
    assert count in (None, len(found["requests"]))
    alike = replay(requests(fault, "same question", "user's id", count=5))
    assert [each["advice"] for each in alike["breaks"]] == [found["advice"]]


def test_tools_that_are_chosen_for_each_turn_are_one_break(replay):
    turns = [chat("one"), chat("one", "two", "three")]
    first, second = (each | {"tools": TOOLS[:2]} for each in turns)
    (found,) = replay([first, second | {"tools": TOOLS[1:3]}])["breaks"]
    assert (found["where"], found["cause"]) == ("tools", "changed")
    assert found["hit_rate"] == replay([first, second])["hit_rate"]


def test_new_ids_for_a_call_and_its_output_are_one_break(replay):
    def called(name, *more):
        call = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": "find"}}]}
        output = {"role": "tool", "tool_call_id": name, "content": RULES}
        return {"messages": [*chat("one")["messages"], call, output, *more]}

    more = chat("one", "two", "three")["messages"][2:]
    (found,) = replay([called("a"), called("b", *more)])["breaks"]
    assert found["hit_rate"] == replay([called("a"), called("a", *more)])["hit_rate"]


def test_only_the_requests_of_the_faulty_conversation_are_listed(replay):
    records = requests()
    question = records[0]["messages"][1]
    own = [n for n, each in enumerate(records, 1) if each["messages"][1] == question]
    for number in own:
        records[number - 1]["messages"][0]["content"] = f"{RULES}Step {number}."
    assert [each["requests"] for each in replay(records)["breaks"]] == [own[1:]]


@pytest.mark.parametrize("config", [None, HYBRID, WINDOW], ids=["full", "hybrid", "window"])
def test_each_promise_is_what_the_mended_client_gets(replay, model, config):
    options = *(model(config=config) if config else model()), "--checkpoints", 32

    def result(*faults):
        return replay(requests(*faults, count=3 if config else 8), *options)

    broken = result("time", "sliding")
    assert named(broken) == [(SYSTEM, "changed"), ("messages[1]", "removed")]
    without_time, sound = result("fixed time", "sliding"), result("fixed time")
    time, sliding = broken["breaks"]
    assert time["hit_rate"] == without_time["hit_rate"]
    assert sliding["hit_rate"] == result("time")["hit_rate"]
    assert broken["mended_hit_rate"] == sound["hit_rate"]
    assert time["lost"] == computed(broken) - computed(without_time)
    assert sliding["lost"] == computed(without_time) - computed(sound)


def test_two_changes_in_one_system_prompt_are_mended_apart(replay):
    found = replay(requests("time", "mood", count=4))["breaks"]
    promised = {"time" in each["advice"]: each["hit_rate"] for each in found}
    assert promised[True] == replay(requests("fixed time", "mood", count=4))["hit_rate"]
    assert promised[False] == replay(requests("time", "fixed mood", count=4))["hit_rate"]


def test_the_promise_holds_at_the_capacity_given(replay):
    broken, sound = (replay(requests(f), "--capacity", "16k") for f in ("time", "fixed time"))
    assert sound["misses"]["evicted"]
    assert broken["breaks"][0]["hit_rate"] == sound["hit_rate"]


@pytest.mark.parametrize("replies", [False, True])
def test_a_template_that_forgets_thinking_is_told_from_a_client_that_does(replay, model, replies):
    sound = replay(requests(count=5, replies=replies), *model())
    by_client = replay(requests("no thinking", count=5, replies=replies), *model())
    by_template = replay(requests(count=5, replies=replies), *model(FORGETS_THINKING))
    assert [each["cause"] for each in by_client["breaks"]] == ["removed"]
    assert by_client["breaks"][0]["where"].endswith("].reasoning_content")
    (found,) = by_template["breaks"]
    assert (found["cause"], len(found["requests"])) == ("template", 10)
    assert found["where"] in ("messages[2]", "messages[6]")
    assert found["hit_rate"] == by_client["breaks"][0]["hit_rate"] == sound["hit_rate"]


def test_a_template_that_opens_an_answer_otherwise_than_it_repeats_it(replay, model):
    opens = CHATML.replace("assistant\n{% endif %}", "assistant\n<think></think>{% endif %}")
    (found,) = replay(requests(count=2), *model(opens))["breaks"]
    assert (found["cause"], found["lost"]) == ("template", 10 * len("<think></think>"))


def test_a_template_that_moves_the_system_prompt_costs_what_is_computed_again(replay, model):
    stays = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    moves = (
        "{% for m in messages if m.role != 'system' %}{% if loop.last and messages[0].role == "
        "'system' %}[{{ messages[0].content }}]{% endif %}[{{ m.content }}]{% endfor %}"
    )
    records = [chat(*["one", "two", "three", "four", "five"][:stop]) for stop in (1, 3, 5)]
    broken, sound = replay(records, *model(moves)), replay(records, *model(stays))
    (found,) = broken["breaks"]
    assert (found["cause"], found["hit_rate"]) == ("template", sound["hit_rate"])
    assert found["lost"] == computed(broken) - computed(sound) > 2 * len(RULES)


def test_where_both_forget_the_thinking_both_are_named(replay, model):
    records = requests(count=2)
    for each in records:
        last = max(at for at, m in enumerate(each["messages"]) if m["role"] == "user")
        for message in each["messages"][:last]:
            message.pop("reasoning_content", None)
    result = replay(records, *model(FORGETS_THINKING))
    assert {each["cause"] for each in result["breaks"]} == {"removed", "template"}
    assert {each["hit_rate"] for each in result["breaks"]} == {result["hit_rate"]}


@pytest.mark.parametrize("replies", [False, True])
def test_regenerated_answers_and_edited_questions_are_no_breaks(replay, replies):
    q = [sentence(random.Random(seed)) for seed in range(12)]
    sent = [
        (chat(q[0]), q[1]),
        (chat(q[0], q[1], q[2]), q[3]),
        (chat(q[0], q[1], q[2]), q[4]),  # regenerated
        (chat(q[0], q[1], q[2], q[4], q[5]), q[6]),
        (chat(q[0], q[1], q[2], q[4], q[5] + " Please."), q[7]),  # edited
        (chat(q[0], q[1], q[2], q[4], q[5] + " Please.", q[7], q[8]), q[9]),
        (chat(q[0], q[1], q[10]), q[3]),  # edited further back
        (chat(q[0]), q[11]),
        (chat(q[0], q[11], q[2]), q[3]),  # another answer, and the same question after it
        (chat(q[0], q[11], q[2], q[3], q[5]), q[6]),
    ]
    records = [body | {"response": reply} if replies else body for body, reply in sent]
    assert replay(records)["breaks"] == []


@pytest.mark.parametrize("index", [0, 1, 2])
def test_any_earlier_message_may_be_the_one_that_changed(replay, index):
    q = [sentence(random.Random(seed), 20) for seed in range(5)]
    changed = [*q[:index], q[index][:40] + "ZZZ" + q[index][43:], *q[index + 1 :]]
    result = replay([chat(*q[:1]), chat(*q[:3]), chat(*changed)])
    assert named(result) == [(f"messages[{index + 1}].content", "changed")]


def test_users_who_all_say_the_same_keep_their_own_conversations(replay):
    script = [f"This is message number {n} of the script." for n in range(9)]
    records = [
        chat(*script[max(stop - 5, 0) : stop], system=f"You help {name}. {RULES}")
        for stop in (1, 3, 5, 7, 9)
        for name in NAMES
    ]
    (found,) = replay(records)["breaks"]
    assert (found["cause"], found["requests"]) == ("removed", list(range(61, 101)))


def test_examples_before_different_questions_are_no_conversation(replay):
    shots = "Translate: one", "un", "Translate: two", "deux"
    records = [
        chat(*shots, f"Translate: {n}", system=f"{n} {RULES}") for n in ("six", "ten", "sky")
    ]
    assert replay(records)["breaks"] == []


def test_a_time_where_conversations_part_anyway_is_no_break(replay):
    records = [
        chat(sentence(random.Random(n)), system=f"{RULES * 3}At 10:{n:02}") for n in range(9)
    ]
    assert replay(records)["breaks"] == []


def test_a_time_before_a_long_first_message_is_one(replay):
    records = [chat(f"Sent 2031-05-0{n}. {RULES} Question: {'why ' * n}") for n in range(1, 5)]
    assert named(replay(records)) == [("messages[1].content", "changed")]


@pytest.mark.parametrize("users", [("Ada", "Bo", "Cy"), ("id 71", "id 9", "id 408")])
def test_a_user_named_before_the_shared_rules_is_no_break_but_gets_advice(replay, users):
    early = replay([chat("Hi", system=f"Customer {each}. {RULES}") for each in users])
    assert early["breaks"] == []
    assert early["notes"][1].startswith("In requests 2, 3, the system prompt differs")
    late = replay([chat("Hi", system=f"{RULES} Customer {each}.") for each in users])
    assert (late["breaks"], late["notes"][1:]) == ([], [])


def test_it_says_where_it_cannot_tell(replay):
    numbered = replay([chat("Hi", system=f"Kiosk {n}. {RULES}") for n in (7, 3)])
    assert numbered["breaks"] == []
    assert "Could not tell whether a prefix broke in request 2: a number" in numbered["notes"][1]
    begun_before = replay([chat("one", "two", "three")])
    assert "request 1: the earlier turns continue no request" in begun_before["notes"][1]
    edited_unseen = replay([chat("a"), chat("a", "b", "c"), chat("a", "b", "x", "y", "z")])
    assert "request 3: the earlier turns" in edited_unseen["notes"][1]


@pytest.mark.parametrize("field", ["model", "cache_salt"])
@pytest.mark.parametrize("options", [(), ("--capacity", "12k")])
def test_other_models_and_salts_share_nothing(replay, field, options):
    alone = replay(requests(count=1))
    both = [each | {field: value} for each in requests(count=1) for value in "ab"]
    result = replay(both, *options)
    assert (result["reused_tokens"], result["breaks"]) == (2 * alone["reused_tokens"], [])


@pytest.mark.parametrize(
    ("fault", "causes"),
    [(None, []), ("time", ["changed"]), ("shortened", ["changed"]), ("sliding", ["removed"])],
)
def test_breaks_in_plain_text(replay, fault, causes):
    result = replay(map(flat, requests(fault, count=6)))
    assert named(result) == [("prompt", cause) for cause in causes]
    assert len(result["notes"]) == 1  # that there is no model


def test_lines_of_plain_text_are_followed_when_they_move_or_are_reworded(replay):
    q = [sentence(random.Random(seed), 20) for seed in range(7)]
    sound = [flat(chat(*q[:stop], system=RULES * 2)) for stop in (1, 3, 5, 7)]
    swapped = flat(chat(*q[2:4], *q[:2], *q[4:], system=RULES * 2))
    (found,) = replay([*sound[:3], swapped])["breaks"]
    assert (found["cause"], found["hit_rate"]) == ("reordered", replay(sound)["hit_rate"])
    reworded = flat(chat(*q, system=f"{RULES}Be kind. {RULES}"))
    assert named(replay([*sound[:3], reworded])) == [("prompt", "changed")]
    reminded = [chat(*q[:stop]) for stop in (1, 3, 5)]
    for each in reminded:
        each["messages"].insert(-1, {"role": "system", "content": "Remember to be brief."})
    assert [each["requests"] for each in replay(map(flat, reminded))["breaks"]] == [[2, 3]]


def test_plain_text_of_short_turns_has_no_breaks_and_no_doubts(replay):
    scripts = [("Hi", "Hello", a, f"Part {a}.", b) for a, b in (("yes", "no"), ("no", "yes"))]
    result = replay([flat(chat(*each[:stop])) for stop in (1, 3, 5) for each in scripts])
    assert (result["breaks"], len(result["notes"])) == ([], 1)


def test_plain_text_whose_earlier_turns_cannot_be_followed_is_in_doubt(replay):
    q = [sentence(random.Random(seed), 80) for seed in range(5)]
    result = replay([flat(chat(q[0], system=q[3])), flat(chat(*q[:3], system=q[4]))])
    assert "Could not tell whether a prefix broke in request 2" in result["notes"][1]


def test_excerpts_are_short_stay_text_and_hide_salts(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    system = "PRIVATE " + "x" * 50 + "\x1b[2J[red]\u202e\ud83d 10:0{} " + RULES + "PRIVATE"
    status, out, _ = command([chat("Hi", system=system.format(n)) for n in range(2)])
    assert status == 0
    assert r"\x1b[2J[red]\u202e\ud83d 10:01" in out
    assert "PRIVATE" not in out
    assert "secret" not in command(requests("salt", count=2), "--json")[1]
