"""Chats for the engine to serve, and the cases in which the two managers are compared."""

import random
from dataclasses import dataclass

from tests.integration.vllm_engine.engine import FULL, VOCABULARY, WINDOW, Engine, Settings


@dataclass(frozen=True)
class Chats:
    """All start at once with one system prompt. Each turn follows as soon as the last has ended."""

    count: int = 16
    turns: int = 4
    system: int = 70
    message: tuple[int, int] = (5, 40)
    answer: tuple[int, int] = (40, 120)
    cancels: float = 0.0
    """The chance, after each pass, that some request is cancelled."""

    def serve(self, engine):
        """Returns the engine's counts. What is said does not depend on the order of the answers."""
        seed, speakers = engine.settings.seed, {}
        chance = random.Random(seed)
        system = chance.choices(range(VOCABULARY), k=self.system)

        def speak(speaker, turns_left, history):
            message = speaker.choices(range(VOCABULARY), k=speaker.randint(*self.message))
            length, priority = speaker.randint(*self.answer), speaker.randrange(4)
            request = engine.submit([*history, *message], length, priority=priority)
            speakers[request] = speaker, turns_left - 1

        for chat in range(self.count):
            speak(random.Random(f"chat {chat} of {seed}"), self.turns, system)
        while engine.unfinished:
            if chance.random() < self.cancels:
                engine.cancel(chance.choice(engine.unfinished))
            for request in engine.step():
                speaker, turns_left = speakers.pop(request)
                if turns_left:
                    speak(speaker, turns_left, request.all_token_ids)
            if engine.is_glued and engine.counts["passes"] % 32 == 0:
                engine.cache.check()
        return engine.counts


COMPARISONS = {
    "synchronous": (Settings(asynchronous=False), Chats()),
    "asynchronous": (Settings(), Chats()),
    "with 3 drafts and lookahead": (Settings(drafts=3, lookahead=3), Chats()),
    "a window, and 12 that share 600": (Settings((FULL, WINDOW)), Chats(12, turns=1, system=600)),
    "a burst of 16 that share 600": (
        Settings(sequences=16, budget=16_384),
        Chats(16, turns=1, system=600),
    ),
}


def compare(name):
    """The counts on a kvcache, and those on vLLM's own manager."""
    settings, chats = COMPARISONS[name]
    return chats.serve(Engine(settings, settings.cache())), chats.serve(Engine(settings))
