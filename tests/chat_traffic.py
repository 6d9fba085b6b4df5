"""Interleaved conversations as a client sends them, with the faults that are asked for."""

import json
import random

WORDS = ["the", "a", "cache", "page", "server", "slow", "why", "when", "order", "parcel", "late"]
NAMES = [first + rest for first in "BDJKM" for rest in ("an", "o", "ill", "enny")]
RULES = "You answer questions about orders, briefly and politely, and never guess a date. " * 4
CHATML = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
FORGETS_THINKING = CHATML.replace(
    "{{ m.reasoning_content }}",
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{{ m.reasoning_content }}{% endif %}",
)


def tool(name):
    properties = {"id": {"type": "string"}, "limit": {"type": "number", "default": 1.0}}
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": f"Does a {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool(name) for name in ("find", "cancel", "refund", "track")]


def sentence(rng, words=12):
    return " ".join(rng.choices(WORDS, k=words)).capitalize() + "."


def history(rng, rounds, opening=None):
    """Each round is a question, a call with its output, and an answer."""
    for number in range(rounds):
        call = f"call_{rng.getrandbits(32):08x}"
        function = {"name": "find", "arguments": json.dumps({"id": sentence(rng, 2), "limit": 3})}
        question = opening if opening and not number else sentence(rng)
        yield {"role": "user", "content": "go on" if number == 1 else question}
        yield {
            "role": "assistant",
            "content": "",
            "reasoning_content": sentence(rng),
            "tool_calls": [{"id": call, "type": "function", "function": function}],
        }
        yield {"role": "tool", "tool_call_id": call, "content": sentence(rng, 40)}
        yield {"role": "assistant", "content": sentence(rng)}


def requests(*faults, count=20, rounds=3, replies=False, seed=0):
    """The same conversations in the same order, whatever the faults."""
    rng = random.Random(seed)
    opening = "Hello, where is my parcel?" if "same question" in faults else None
    histories = [list(history(rng, rounds, opening)) for _ in range(count)]
    order = rng.sample([who for who in range(count) for _ in range(2 * rounds)], count * 2 * rounds)
    turns, result = [0] * count, []
    for clock, who in enumerate(order):
        turn, turns[who] = turns[who], turns[who] + 1
        body = _request(histories[who][: 2 * turn + 1], faults, who, turn, clock)
        reply = {"choices": [{"message": histories[who][2 * turn + 1]}]}
        result.append({"request": body, "response": reply} if replies else body)
    return result


def _request(messages, faults, who, turn, clock):
    noise, tools = random.Random(clock), list(TOOLS)
    tops = {
        "time": f"Now: 2031-05-06 10:{clock // 60:02}:{clock % 60:02}. ",
        "fixed time": "Now: 2031-05-06 10:00:00. ",
        "start time": f"It is Tuesday, May 6, 2031 at 10:{who:02} AM.\n",
        "counter": f"[{clock:04}] ",
        "request id": f"Request {random.Random(clock).getrandbits(127) + 2**127:x}\n",
        "user's name": f"You are helping {NAMES[who]}. ",
        "mood": f"Be {('calm', 'warm', 'curt')[turn % 3]}. ",
        "fixed mood": "Be calm. ",
    }
    system = "".join(text for name, text in tops.items() if name in faults) + RULES
    if "user's id" in faults:
        system += f"This is customer {4100 + who}, a member since 2020-01-{who + 1:02}. {RULES}"
    if "applications" in faults:
        system, tools = sentence(random.Random(who % 7), 60), TOOLS[: who % 5]
    if "tool order" in faults:
        noise.shuffle(tools)
    if "key order" in faults and turn == 3:
        function = dict(reversed(TOOLS[who % 4]["function"].items()))
        tools[who % 4] = {"type": "function", "function": function}
    if "tool added" in faults and turn >= 3:
        tools.insert(1, tool("escalate"))
    if "tool removed" in faults and turn >= 3:
        del tools[1]
    if "tool changed" in faults and turn >= 3:
        tools[1] = json.loads(json.dumps(tools[1]).replace("Does", "Makes"))
    messages = [dict(each) for each in messages]
    for each in messages[:-3]:
        if "shortened" in faults and each["role"] == "tool":
            each["content"] = "[cleared]"
        if "no thinking" in faults:
            each.pop("reasoning_content", None)
    if "context" in faults and messages[-1]["role"] == "user":
        messages[-1]["content"] += " Context: " + sentence(noise, 30)
    if "inserted" in faults and turn >= 3:
        messages.insert(1, {"role": "user", "content": f"Remember that I am {NAMES[who]}."})
    if "swapped" in faults and turn >= 5:
        messages[:8] = messages[4:8] + messages[:4]
    if "sliding" in faults:
        messages = messages[max(len(messages) - 5, 0) // 4 * 4 :]
    if "reminder" in faults:
        messages.append({"role": "user", "content": "Remember to keep the answer short."})
    body = {"model": "m", "messages": [{"role": "system", "content": system}, *messages]}
    if "salt" in faults:
        body["cache_salt"] = f"secret{clock}"
    return body | {"tools": tools}


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path
