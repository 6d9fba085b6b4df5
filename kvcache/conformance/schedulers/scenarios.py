"""What clients, operators and hardware do to a server, as short random runs of operations.

Nothing here knows of any engine's faults. The prompts are those that test a cache.
"""

import itertools
from collections.abc import Callable
from random import Random
from typing import Any

from kvcache.conformance.prompts import Prompt, Prompts, fitted
from kvcache.conformance.schedulers.requests import STOP_TOKEN
from kvcache.conformance.schedulers.runner import SchedulerRunner

_IDENTITY = ("salt", "adapter", "media")


class Client:
    """It uses only the `features` that it is given. No request needs over 2/3 of the capacity."""

    def __init__(self, runner: SchedulerRunner, features: frozenset[str], random: Random) -> None:
        self.runner, self.setup, self.random = runner, runner.setup, random
        self.features = features - set(self.setup.without)
        self.prompts = Prompts(self.setup, self.features | {"prompt"}, random)
        self.longest = max(self.setup.capacity * 2 // 3, 3)
        self._numbers = itertools.count()

    def do(self, name: str, *arguments: Any) -> None:
        if name in ("tick", "drain", *self.features):
            self.runner.run((name, *arguments))

    def wait(self, *choices: int) -> None:
        """Let some ticks pass."""
        if ticks := self.random.choice(choices or (0, 1, 1, 2, 3, 4, 6, 10, 20)):
            self.do("tick", ticks)

    def prompt(self) -> Prompt:
        return self.prompts.related([])

    def send(
        self,
        tokens: list[int],
        identity: dict[str, Any],
        length: int = 0,
        priority: int | None = None,
    ) -> int:
        """Submit a request whose answer has about `length` tokens, and return its number."""
        random, prompts = self.random, self.prompts
        tokens = tokens[: self.longest - 2] or [0]
        identity = fitted(identity, len(tokens))
        length = length or random.choice([1, 2, prompts.size(len(tokens)), prompts.size()])
        length = min(length, self.longest - 1 - len(tokens))
        answer = prompts.tokens(length) if prompts.chance(0.6) else prompts.stranger(length)[0]
        answer = [token * (token != STOP_TOKEN) for token in answer]
        options = dict(identity)
        priority = random.choice([0, 0, 1, 2, 3]) if priority is None else priority
        if "priority" in self.features and priority:
            options["priority"] = priority
        if "stop_token" in self.features and prompts.chance(0.5):
            options["stop_token"] = STOP_TOKEN
        whole = tokens + answer + [STOP_TOKEN] * ("stop_token" in options)
        prompts.sent += [(tokens, identity), (whole, identity)]
        self.runner.run(("submit", number := next(self._numbers), tokens, answer, options))
        return number

    def send_stranger(self, length: int, answer: int) -> None:
        self.send(*self.prompts.stranger(max(length, 1)), answer)

    def follow_up(self, turn: Prompt) -> None:
        """Send an earlier text again, with a new ending."""
        self.send(turn[0] + self.prompts.tokens(self.random.choice([0, 1, 1, 3])), turn[1])


def request(client: Client) -> None:
    client.send(*client.prompt())
    client.wait()


def burst(client: Client) -> None:
    """Prompts that start alike come together, or while the first is being computed."""
    tokens, identity = client.prompt()
    tokens = tokens + client.prompts.tokens(client.random.choice([0, client.setup.max_batch]))
    for _ in range(client.random.randint(2, client.setup.sequences + 1)):
        kept = client.random.choice([len(tokens), client.prompts.cut(len(tokens))])
        client.follow_up((tokens[:kept], identity))
        client.wait(0, 0, 0, 1, 2)
    client.wait()


def conversation(client: Client) -> None:
    """Each turn has the answer before it, which may not even have ended."""
    client.send(*client.prompt())
    for _ in range(client.random.randint(1, 3)):
        if client.prompts.chance(0.5):
            client.do("drain")
        else:
            client.wait()
        client.follow_up(client.prompts.sent[-1])


def lookalike(client: Client) -> None:
    """Two prompts that barely differ: in one token, or in one part of the identity."""
    prompts, (tokens, identity) = client.prompts, client.prompt()
    tokens = [*tokens, *prompts.tokens(client.setup.block_size)][: client.longest - 2]
    way = client.random.choice(["token", *(name for name in _IDENTITY if name in client.features)])
    for _ in range(2):
        if way == "token":
            at = prompts.cut(len(tokens) - 1)
            tokens = [*tokens[:at], prompts.other_token(tokens[at]), *tokens[at + 1 :]]
        else:
            identity = identity | {way: prompts.option(way, len(tokens), identity.get(way))}
        client.send(tokens, identity)
        client.wait(1, 3, 10)


def crowd(client: Client) -> None:
    """Short prompts whose answers do not fit together, so that some request has to give way."""
    random, capacity = client.random, client.setup.capacity
    for _ in range(random.randint(2, client.setup.sequences)):
        answer = random.randint(capacity // 6 + 1, capacity // 2 + 1)
        if client.prompts.chance(0.5):
            client.send(*client.prompt(), answer)
        else:
            client.send_stranger(random.randint(1, capacity // 3 + 1), answer)
        client.wait(0, 0, 1, 3)
    client.wait(3, 10, 20, 30)


def give_up(client: Client) -> None:
    """A client goes away early. Then somebody wants what it asked for, or the room that it had."""
    tokens, identity = client.prompt()
    tokens = tokens + client.prompts.tokens(client.prompts.size())
    number = client.send(tokens, identity)
    if client.prompts.chance(0.3):
        client.follow_up((tokens, identity))
    client.wait(0, 1, 1, 2, 2, 3, 5)
    client.do("cancel", number)
    if client.prompts.chance(0.5):
        client.send_stranger(client.prompts.size(), 2)
    client.follow_up(client.random.choice([(tokens, identity), *client.prompts.sent[-8:]]))


def give_up_when_full(client: Client) -> None:
    """A request is cancelled in a full cache, so its room is taken at once. Then it comes back."""
    if "cancel" not in client.features:
        return
    random, capacity = client.random, client.setup.capacity
    client.do("drain")
    length = random.randint(capacity // 4, capacity // 2)
    number = client.send(*client.prompts.stranger(length), capacity // 3)
    turn = client.prompts.sent[-1]
    client.send_stranger(capacity - length - random.randint(capacity // 8, capacity // 3), 4)
    client.send_stranger(random.randint(0, capacity // 4), 1)
    client.wait(*range(4, 12))
    client.do("cancel", number)
    client.send_stranger(random.randint(0, capacity // 4), 1)
    client.wait(1, 2, 3)
    client.follow_up(turn)


def cancel(client: Client) -> None:
    """Any request, in whatever state it is."""
    for _ in range(client.random.randint(1, 3)):
        if client.runner.live:
            client.do("cancel", client.random.choice(client.runner.live))
            client.wait(0, 0, 1, 2)


def overtake(client: Client) -> None:
    """An urgent long prompt comes while another is being computed, and they do not fit together."""
    random, prompts, capacity = client.random, client.prompts, client.setup.capacity
    if prompts.chance(0.5):
        client.do("drain")
    sent = [prompts.stranger(random.randint(capacity // 3, client.longest)) for _ in range(2)]
    for prompt, priority in zip(sent, (3, 0), strict=True):
        client.send(*prompt, random.randint(1, 8), priority)
        client.wait(0, 1, 1, 2)
    client.wait(2, 4, 8)
    client.follow_up(sent[0])


def come_back(client: Client) -> None:
    """A prompt returns after strangers have pushed it out, maybe to another tier."""
    old = _push_out(client)
    client.wait()
    for event in client.random.choices([None, fail, delay, cancel], k=client.random.randint(1, 3)):
        if event and client.prompts.chance(0.5):
            event(client)
        client.follow_up(old)
        client.wait(0, 1, 1, 2, 3)
        if event:
            event(client)


def interrupt(client: Client) -> None:
    """A request's work hangs on a slow stream, and just then something else happens."""
    random, runner = client.random, client.runner
    stream = random.choice(runner.description.streams)
    old = _push_out(client) if client.prompts.chance(0.7) else client.prompt()
    client.do("delay", stream, random.choice([2, 4, 8, 12]))
    turn = old[0] + client.prompts.tokens(client.prompts.size()), old[1]
    number = client.send(*turn)
    for _ in range(8):
        client.do("tick", 1)
        if stream in runner.busy:
            break
    if stream in runner.description.may_fail and client.prompts.chance(0.4):
        client.do("fail", stream)
    if client.prompts.chance(0.3):
        client.follow_up(turn)
        client.wait(0, 1, 2)
    if client.prompts.chance(0.25):
        client.do("reload_weights", None)
    elif client.prompts.chance(0.7):
        client.do("cancel", number)
    for _ in range(random.randint(0, 3)):  # these take whatever was freed, and keep it for a while
        client.send_stranger(client.setup.capacity // random.choice([2, 3, 4]), 12)
    client.wait(0, 4, 16, 30)
    client.follow_up(turn)


def _push_out(client: Client) -> Prompt:
    """Send a prompt, and then about as many other tokens as the cache holds."""
    random, capacity = client.random, client.setup.capacity
    old = client.prompts.stranger(random.randint(capacity // 8 + 1, capacity // 2 + 1))
    if client.prompts.chance(0.2):
        fail(client)
    client.send(*old, 1)
    client.wait(1, 4, 8)
    for _ in range(random.randint(2, 3)):
        client.send_stranger(capacity // 2, random.choice([1, 1, 4]))
    if client.prompts.chance(0.8):
        client.do("drain")
        if client.prompts.chance(0.5):  # so that what follows meets passes in flight
            client.send_stranger(random.randint(1, client.longest), random.randint(2, 8))
    return old


def delay(client: Client) -> None:
    """A stream becomes slow, or quick again."""
    stream = client.random.choice(client.runner.description.streams)
    client.do("delay", stream, client.random.choice([0, 1, 2, 3, 3, 8, 20]))


def fail(client: Client) -> None:
    if streams := client.runner.description.may_fail:
        client.do("fail", client.random.choice(streams))
        client.wait(0, 1, 2)


def reload_weights(client: Client) -> None:
    """New weights come between two equal prompts, to an idle server or under running requests."""
    if "reload_weights" not in client.features:
        return
    tokens, identity = client.prompt()
    if "adapter" in client.features and client.prompts.chance(0.5):
        identity = identity | {"adapter": "x"}
    client.send(tokens + client.prompts.tokens(client.prompts.size()), identity)
    turn = client.prompts.sent[-1]
    if client.prompts.chance(0.3):
        client.do("drain")
    client.wait(0, 1, 1, 2, 3, 6)
    client.do("reload_weights", client.random.choice([None, *[identity.get("adapter")] * 2]))
    client.wait()
    client.follow_up(turn)


def warm_up(client: Client) -> None:
    """Each stream starts at a speed of its own."""
    for stream in client.runner.description.streams:
        if ticks := client.random.choice([0, 0, 1, 3, 8]):
            client.do("delay", stream, ticks)


def wind_down(client: Client) -> None:
    """Some faults show only in what was kept, so the latest texts are asked for again."""
    client.runner.finish()
    for tokens, identity in client.prompts.longest()[:6]:
        client.send([*tokens, 0], identity, 1)
    client.runner.finish()


WEIGHTS: dict[Callable[[Client], None], int] = {
    **dict.fromkeys([request, burst, conversation, lookalike, cancel, delay, fail], 1),
    **dict.fromkeys([give_up, overtake, come_back, reload_weights], 1),
    crowd: 2,
    give_up_when_full: 2,
    interrupt: 3,
}
"""Every scenario, and how often `check` picks it."""
