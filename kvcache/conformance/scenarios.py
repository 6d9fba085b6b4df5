"""What users do with a cache, as short random runs of operations.

Nothing here knows of any engine's faults. `check` plays these with a seeded generator, and the
state machine with one whose every choice Hypothesis draws.
"""

from collections.abc import Callable

from kvcache.conformance.caller import Caller
from kvcache.conformance.prompts import HIDDEN_SIZES, OPTIONS, fitted

Scenario = Callable[[Caller], None]


def request(caller: Caller) -> None:
    """A prompt, maybe an answer, and maybe the end; maybe all of it again."""
    prompt = caller.prompt()
    if caller.prompts.chance(0.5):
        caller.send(*prompt, caller.random.choice([None, 3 * max(caller.prompts.units)]))
    caller.send(*prompt)


def resend(caller: Caller) -> None:
    """A quiet server is sent a prompt again, after an answer that is longer than any window."""
    if not {"prompt", "release"} <= caller.features:
        return
    for other in list(caller.live):
        caller.do("release", other)
    prompt = caller.prompt()
    if (seq := caller.begin(*prompt)) is not None:
        caller.prefill(seq)
        caller.grow(seq, 3 * max(caller.prompts.units), caller.setup.max_batch)
        caller.do("release", seq)
        caller.send(*prompt)


def lookalike(caller: Caller) -> None:
    """Two prompts that barely differ: in one token, or in one part of the identity."""
    random, prompts = caller.random, caller.prompts
    tokens, options = caller.prompt()
    if not tokens:
        return
    ways = ["token", *(name for name in OPTIONS[:-1] if name in caller.features)]
    way, other_tokens = random.choice(ways), list(tokens)
    first = {} if way == "token" else {way: prompts.option(way, len(tokens), None)}
    if way == "token":
        at = random.randrange(len(tokens))
        other_tokens[at : at + 2] = reversed(tokens[at : at + 2])
        if prompts.chance(0.5):
            other_tokens[at] = prompts.other_token(other_tokens[at])
        second = {}
    elif way in ("salt", "adapter") and {"salt", "adapter"} <= caller.features:
        options |= {"salt": None, "adapter": None}
        second = {random.choice(["salt", "adapter"]): random.choice([first[way], "y"])}
    else:
        second = {way: prompts.option(way, len(tokens), first[way])}
    for prompt, identity in ((tokens, first), (other_tokens, second)):
        caller.send(prompt, fitted(options | identity, len(tokens)))


def edited_images(caller: Caller) -> None:
    """One text is sent several times, each time with its images a little different."""
    if "media" not in caller.features:
        return
    tokens, options = caller.prompt()
    for _ in range(caller.random.randint(2, 4) if tokens else 0):
        media = caller.prompts.option("media", len(tokens), options.get("media"))
        caller.send(tokens, options := fitted(options | {"media": media}, len(tokens)))


def image_chat(caller: Caller) -> None:
    """A message with several images is answered.

    The next turn follows, and then that of chats in which one of the images is different or gone.
    """
    if not {"media", "release"} <= caller.features:
        return
    prompts = caller.prompts
    tokens, options = prompts.ending_in_images(*caller.prompt())
    if (seq := caller.begin(tokens, options)) is None:
        return
    caller.prefill(seq)
    caller.grow(seq, max(prompts.size(len(tokens)), caller.setup.block_size))
    turn, images = tokens + caller.live[seq].tokens[len(tokens) :], options["media"]
    caller.do("release", seq)
    caller.ask(turn, options)
    for at in range(len(images))[-3:]:
        other = [prompts.other_image(images[at])] if prompts.chance(0.5) else []
        caller.ask(turn, options | {"media": [*images[:at], *other, *images[at + 1 :]]})


def many_adapters(caller: Caller) -> None:
    """One prompt goes to more LoRA adapters than fit at once, and then to some of them again."""
    if not {"adapter", "release"} <= caller.features:
        return
    random, (tokens, options) = caller.random, caller.prompt()
    count = random.choice([1, 1, 1, 4]) * caller.setup.adapters + random.randint(1, 2)
    prompts = [fitted(options | {"adapter": f"lora {n}"}, len(tokens)) for n in range(count)]
    for identity in prompts:
        if (seq := caller.begin(tokens, identity)) is not None:
            caller.prefill(seq)
            caller.do("release", seq)
    for identity in random.sample(prompts, 2):
        caller.ask(tokens, identity)


def reload_weights(caller: Caller) -> None:
    """New weights come between two equal prompts, to an idle server or under running requests."""
    if "reload_weights" not in caller.features:
        return
    random, prompts = caller.random, caller.prompts
    tokens, options = caller.prompt()
    if "adapter" in caller.features and prompts.chance(0.5):
        options = fitted(options | {"adapter": random.choice(["x", "y"])}, len(tokens))
    caller.send(tokens, options)
    for seq in list(caller.live) if prompts.chance(0.5) else ():
        caller.do("release", seq)
    caller.do("reload_weights", random.choice([None, *[options.get("adapter")] * 2]))
    for seq in list(caller.live) if prompts.chance(0.7) else ():
        caller.grow(seq, prompts.size())
        caller.do("release", seq)
    caller.send(tokens, options)


def distant_difference(caller: Caller) -> None:
    """Two long prompts that differ in one token, far from an end. Both are then asked for again."""
    if "prompt" not in caller.features:
        return
    random, prompts = caller.random, caller.prompts
    most = max(caller.setup.capacity // 2 - caller.setup.block_size, 2)
    tokens = prompts.tokens(random.randint((most + 1) // 2, most))
    at = random.choice([0, prompts.cut(len(tokens) // 4), prompts.cut(len(tokens) - 1)])
    pair = tokens, [*tokens[:at], prompts.other_token(tokens[at]), *tokens[at + 1 :]]
    for prompt in pair:
        if (seq := caller.begin(prompt, {})) is not None:
            caller.prefill(seq)
            caller.do("release", seq)
    for prompt in pair:
        caller.ask(prompt, {})


def echo(caller: Caller) -> None:
    """Change a sequence and go on; then people send what it was, what it is, and half of each."""
    if "prompt" not in caller.features or (seq := caller.some_sequence()) is None:
        return
    caller.remember(seq)
    before = caller.prompts.sent[-1]
    caller.focus = seq
    caller.random.choice([truncate, edit])(caller)
    caller.focus = None
    regrown = len(before[0]) - len(caller.live[seq].rows) + caller.setup.block_size
    caller.grow(seq, caller.random.choice([1, caller.setup.block_size, regrown, regrown]))
    caller.remember(seq, 0)
    after = caller.prompts.sent[-1]
    if caller.prompts.chance(0.5):
        caller.do("release", seq)
    caller.ask(*before)
    caller.ask(*after)
    joint = len(before[0]) - len(before[0]) % caller.setup.block_size
    caller.ask(before[0][:joint] + after[0][joint:], before[1])
    caller.send(*after)


def decode(caller: Caller) -> None:
    """Grow to an edge, and then maybe over it token by token."""
    if (seq := caller.some_sequence()) is not None:
        caller.grow(seq, caller.prompts.size(len(caller.live[seq].rows)))
        caller.grow(seq, caller.random.choice([0, 2, caller.setup.block_size + 1]), most=1)


def long_answer(caller: Caller) -> None:
    """Pass a round number of tokens one by one; go back behind it, and pass it in one step."""
    edges = [size for size in (*HIDDEN_SIZES, 1024) if size + 8 < caller.setup.capacity]
    if not edges or (seq := caller.begin(*caller.prompt())) is None:
        return
    caller.prefill(seq)
    edge, model = caller.random.choice(edges), caller.live[seq]
    caller.grow(seq, edge - 2 - len(model.rows))
    caller.grow(seq, 4, most=1)
    caller.random.choice([fork, save, release, speculation])(caller)
    if caller.do("truncate", seq, edge - caller.random.randint(0, 2)):
        caller.grow(seq, 4, most=4)


def batch(caller: Caller) -> None:
    caller.do("batch", _parts(caller))


def decode_together(caller: Caller) -> None:
    """Requests are prefilled apart, and decode in batches. Each in turn leaves, and goes on alone.

    Half of the time all are so short that no window, chunk or block is full yet.
    """
    if "batch" not in caller.features:
        return
    random, prompts, running = caller.random, caller.prompts, []
    most = random.choice([2, caller.setup.capacity])
    for _ in range(random.randint(2, 3)):
        tokens, options = caller.prompt()
        if (seq := caller.begin(tokens[:most], fitted(options, len(tokens[:most])))) is not None:
            caller.prefill(seq)
            caller.grow(seq, random.randint(0, 2))
            running.append(seq)
    running = [seq for seq in running if seq in caller.live]
    while running:
        for _ in range(random.randint(1, 3)):
            caller.do("batch", [(seq, prompts.tokens(1)) for seq in running])
        caller.grow(running.pop(random.randrange(len(running))), 1)


def arrivals(caller: Caller) -> None:
    """New requests, often with one prompt, get their first step in a batch with running ones."""
    if "batch" not in caller.features:
        return
    caller.some_sequence()
    prompt = caller.prompt()
    for _ in range(caller.random.randint(1, 2)):
        caller.begin(*(prompt if caller.prompts.chance(0.6) else caller.prompt()))
    most = caller.setup.max_batch
    counts = {seq: min(len(model.prompt) or 1, most) for seq, model in caller.live.items()}
    caller.do("batch", [(seq, caller.prompts.tokens(count)) for seq, count in counts.items()])


def system_prompt(caller: Caller) -> None:
    """Twice, requests that start alike are computed together, and end in any order."""
    if not {"prompt", "batch", "release"} <= caller.features:
        return
    random, prompts, setup = caller.random, caller.prompts, caller.setup
    tokens, options = caller.prompt()
    tokens = tokens + prompts.tokens(setup.block_size)
    for _ in range(2):
        endings = [prompts.stranger(random.randint(1, 3))[0] for _ in range(random.randint(2, 3))]
        burst = [caller.begin(tokens + end, fitted(options, len(tokens + end))) for end in endings]
        live = [seq for seq in caller.live if seq in burst]
        caller.prefill_together(live)
        for seq in random.sample(live, len(live)):
            caller.do("release", seq)


def abort(caller: Caller) -> None:
    """A step is abandoned, and someone may then send the tokens that it had."""
    if caller.do("abort", _parts(caller)):
        for seq, tokens in caller.runner.trace[-1][1]:
            caller.remember(seq, *tokens, 0)


def fill(caller: Caller) -> None:
    """Ask for about all the room that is left, and then for a token more."""
    if (seq := caller.some_sequence()) is not None:
        held = len({id(row) for each in caller.live.values() for row in each.rows})
        count = caller.setup.capacity - held + caller.random.choice([-8, -1, 0, 0, 1])
        caller.grow(seq, count, caller.random.choice([count, caller.setup.max_batch]))
        caller.grow(seq, 1)


def fork(caller: Caller) -> None:
    """Branch, and maybe let both branches go on."""
    if "fork" not in caller.features or (seq := caller.some_sequence()) is None:
        return
    if (new := caller.fork(seq)) is not None and caller.prompts.chance(0.5):
        for branch in caller.random.sample([seq, new], 2):
            caller.grow(branch, caller.random.choice([1, caller.setup.block_size]))


def truncate(caller: Caller) -> None:
    if (seq := caller.some_sequence()) is None:
        return
    random, prompts, rewind = caller.random, caller.prompts, caller.setup.rewind
    length = len(caller.live[seq].rows)
    back = random.choice([1, rewind, rewind + 2, prompts.size()])
    wanted = random.choice([max(length - back, 0), prompts.cut(length)])
    if not caller.do("truncate", seq, wanted) and caller.runner.promises.nearest:
        caller.do("truncate", *caller.runner.promises.nearest)
    caller.grow(seq, random.choice([0, 1]))


def speculation(caller: Caller) -> None:
    """Rounds of a draft of which only the start is accepted."""
    if (seq := caller.some_sequence()) is None or caller.live[seq].prompt:
        return
    random = caller.random
    for _ in range(random.randint(1, 4)):
        length = len(caller.live[seq].rows)
        draft = caller.prompts.tokens(random.randint(2, max(caller.setup.rewind + 1, 4)))
        accepted = random.randint(1, len(draft))
        caller.remember(seq, *draft)
        if "speculate" in caller.features:
            caller.do("speculate", seq, draft, accepted)
        elif "truncate" in caller.features and caller.do("step", seq, draft):
            caller.do("truncate", seq, length + accepted)


def detour(caller: Caller) -> None:
    """Pin a length, go on, and come back."""
    if (seq := caller.some_sequence()) is not None:
        length = len(caller.live[seq].rows)
        caller.do("checkpoint", seq)
        caller.grow(seq, caller.prompts.size())
        if caller.prompts.chance(0.3):
            request(caller)
        caller.do("truncate", seq, length)


def edit(caller: Caller) -> None:
    """Drop, move or squeeze a range of positions; or drop one and close the gap."""
    if (seq := caller.some_sequence()) is None:
        return
    random, prompts = caller.random, caller.prompts
    end = caller.live[seq].next_position
    start, stop = sorted(prompts.cut(end) for _ in range(2))
    upto, size = random.choice([None, None, stop]), prompts.size()
    how = random.choice(["remove", "shift", "divide", "close"])
    if how == "close":
        if caller.do("remove", seq, start, stop) and start < stop:
            caller.do("shift", seq, stop, None, start - stop)
    elif how == "remove":
        caller.do(how, seq, start, random.choice([stop, upto]))
    elif how == "shift":
        caller.do(how, seq, start, upto, random.choice([1, -1, size, -size]))
    else:
        caller.do(how, seq, random.choice([0, 0, start]), upto, random.choice([2, 3]))


def save(caller: Caller) -> None:
    if "save" in caller.features and (seq := caller.some_sequence()) is not None:
        caller.do("save", seq, f"saved {len(caller.runner.saved)}")
        if caller.prompts.chance(0.5):
            restore(caller)


def restore(caller: Caller) -> None:
    if names := list(caller.runner.saved):
        caller.make_way()
        if (new := caller.restore(caller.random.choice([names[-1], *names]))) is not None:
            caller.grow(new, caller.random.choice([0, 1]))


def restart(caller: Caller) -> None:
    """The process ends, and the next is sent a recent prompt again."""
    if "restart" in caller.features:
        sent = caller.prompts.sent
        recent = sent[-1:]
        for seq in list(caller.live):
            caller.do("release", seq)
        if caller.do("restart") and "prompt" in caller.features and sent:
            caller.send(*caller.random.choice([*recent, sent[-1]]))


def release(caller: Caller) -> None:
    """End a sequence, and maybe ask for it again at once."""
    if caller.live and caller.do("release", caller.random.choice(list(caller.live))):
        caller.ask(*caller.prompts.sent[-1])


def chain(caller: Caller) -> None:
    """Several changes to one sequence with no step between, for caches that put work off."""
    if (seq := caller.some_sequence()) is None:
        return
    caller.focus = seq
    for change in caller.random.sample([edit, edit, fork, truncate, save, abort], 4):
        change(caller)
    caller.focus = None


def churn(caller: Caller) -> None:
    """Strangers come and go until they have turned the cache over, around the oldest sequence."""
    if "release" not in caller.features:
        return
    random, prompts, capacity = caller.random, caller.prompts, caller.setup.capacity
    oldest = min(caller.live, default=None)
    for _ in range(random.randint(1, 10)):
        length = random.randint(capacity // 8 + 1, capacity // 2 + 1)
        tokens, options = prompts.stranger(length) if "prompt" in caller.features else ([], {})
        if (seq := caller.begin(tokens, options, spared=oldest)) is None:
            return
        caller.hurry(seq, length - len(caller.live[seq].rows))
        caller.do("release", seq)
        if prompts.chance(0.3):
            caller.ask(*random.choice(prompts.sent[-12:]))


def wind_down(caller: Caller) -> None:
    """Some faults show only in a later step, once all is released, or in what was kept."""
    caller.runner.finish()
    for seq in list(caller.live):
        caller.do("step", seq, [0])
    for seq in list(caller.live):
        caller.do("release", seq)
    for prompt in caller.prompts.longest():
        caller.ask(*prompt)
    for name in list(caller.runner.saved)[-6:]:
        if (new := caller.restore(name)) is not None:
            caller.do("step", new, [0])
            caller.do("release", new)
    caller.runner.finish()


def _parts(caller: Caller) -> list[tuple[int, list[int]]]:
    random, prompts = caller.random, caller.prompts
    caller.some_sequence()
    chosen = random.sample(list(caller.live), min(len(caller.live), random.randint(1, 3)))
    return [(seq, prompts.tokens(random.choice([1, prompts.size()]))) for seq in chosen]


WEIGHTS: dict[Scenario, int] = {
    request: 3,
    lookalike: 2,
    edit: 2,
    chain: 2,
    decode_together: 2,
    arrivals: 2,
    system_prompt: 2,
    image_chat: 2,
    **dict.fromkeys([distant_difference, echo, decode, batch, abort, fill, fork, truncate], 1),
    **dict.fromkeys([resend, edited_images, many_adapters, reload_weights], 1),
    **dict.fromkeys([long_answer, speculation, detour, save, restore, restart, release, churn], 1),
}
"""Every scenario, and how often `check` picks it."""

_NEEDS: dict[Scenario, set[str]] = {
    edited_images: {"media"},
    image_chat: {"media"},
    many_adapters: {"adapter"},
    reload_weights: {"reload_weights"},
    decode_together: {"batch"},
    arrivals: {"prompt", "batch"},
    system_prompt: {"prompt", "batch"},
}


def weights_for(features: frozenset[str]) -> dict[Scenario, int]:
    """`WEIGHTS`, less some scenarios that need what the cache does not have."""
    return {each: n for each, n in WEIGHTS.items() if _NEEDS.get(each, set()) <= features}
