"""Synthetic chat and agent traffic. A request is a prompt and the answer that is generated."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

USER, ASSISTANT, TOOL, END, THINK = ([1, n, 2] for n in range(3, 8))


@dataclass(frozen=True)
class Mix:
    """Sizes are means, in tokens. The rest are chances for each turn, or counts."""

    users: int = 6
    system: int = 600
    opening: int = 3000
    question: int = 80
    answer: int = 250
    thoughts: int = 0
    tool_calls: int = 0
    tool_output: int = 600
    side_requests: int = 0
    edit: float = 0
    regenerate: float = 0
    leave: float = 0.02
    reminder: int = 0
    """Tokens at the end of each prompt, which the history leaves out."""
    retrieved: int = 0
    """Text before each question, which the history leaves out."""
    in_turns: bool = False
    varied: bool = False
    """Whether each conversation has only some of these habits."""


KINDS = {
    "chats in turns": Mix(in_turns=True),
    "side requests": Mix(side_requests=3),
    "thinking": Mix(thoughts=800),
    "tool loops": Mix(thoughts=200, tool_calls=6, leave=0.15),
    "edits and regenerations": Mix(edit=0.25, regenerate=0.25),
    "reminders": Mix(reminder=100),
    "retrieved text": Mix(retrieved=2000),
    "users come and go": Mix(leave=0.2),
    "all at once": Mix(
        thoughts=500,
        tool_calls=5,
        side_requests=2,
        edit=0.2,
        regenerate=0.2,
        leave=0.1,
        varied=True,
    ),
}


class Conversations:
    def __init__(self, mix, seed=0):
        self._mix, self._random = mix, np.random.default_rng(seed)
        self._system = self._text(mix.system) if mix.system else []

    def __iter__(self):
        users = [self._user() for _ in range(self._mix.users)]
        for now in itertools.count():
            number = now if self._mix.in_turns else self._random.integers(len(users))
            yield next(users[number % len(users)])

    def _user(self):
        while True:
            mix = self._mix
            if mix.varied:
                habits = ("thoughts", "tool_calls", "side_requests", "edit", "regenerate")
                mix = replace(mix, **{name: 0 for name in habits if self._happens(0.5)})
            yield from self._conversation(mix)

    def _conversation(self, mix):
        history = self._system + self._text(mix.opening)
        while True:
            question = self._text(mix.question)
            found = self._text(mix.retrieved) if mix.retrieved else []
            asked = found + question + [9] * mix.reminder
            said = yield from self._turn(mix, history + USER + asked + END)
            while self._happens(mix.edit + mix.regenerate):
                if self._happens(mix.edit / (mix.edit + mix.regenerate)):
                    kept = self._random.integers(len(question))
                    question = question[:kept] + self._text(mix.question / 2)
                said = yield from self._turn(mix, history + USER + question + END)
            history += USER + question + END + said
            for _ in range(self._random.poisson(mix.side_requests)):
                yield self._side_request(history), self._text(10)
            if self._happens(mix.leave) or len(history) > 60_000:
                return

    def _turn(self, mix, prompt):
        """The model answers, perhaps after calling tools. Returns what the history keeps of it."""
        kept, tag = [], THINK * bool(mix.thoughts)
        for calls_left in range(self._random.poisson(mix.tool_calls), -1, -1):
            thoughts = self._text(mix.thoughts) if mix.thoughts else []
            words = self._text(40 if calls_left else mix.answer) + END
            yield prompt + ASSISTANT + tag, thoughts + words
            output = TOOL + self._text(mix.tool_output) + END if calls_left else []
            prompt = prompt + ASSISTANT + tag + thoughts + words + output
            kept += ASSISTANT + words + output
        return kept

    def _side_request(self, history):
        """For a title or tags: about nothing much, quoting the chat, or at the end of it."""
        about = [[], self._text(10) + history[-2000:], history][self._random.integers(3)]
        return about + USER + self._text(60) + END + ASSISTANT

    def _text(self, mean):
        count = 1 + int(mean * self._random.gamma(3, 1 / 3))
        return self._random.integers(10, 50_000, count).tolist()

    def _happens(self, chance):
        return self._random.random() < chance


def requests(mix, count, seed=0):
    return list(itertools.islice(Conversations(mix, seed), count))


def run(cache, traffic):
    """Serve requests on a cache without tensors. Returns the tokens reused, and matched."""
    reused = matched = 0
    for prompt, answer in traffic:
        with cache.begin(prompt) as seq:
            for piece in seq.chunks():
                cache.step({seq: piece}).commit()
            for start in range(0, len(answer), 256):
                cache.step({seq: answer[start : start + 256]}).commit()
        reused, matched = reused + seq.reuse.length, matched + seq.reuse.matched
    return reused, matched
