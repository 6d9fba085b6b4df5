"""The text of prompts. A finding's script has `Writer`'s source, so it uses nothing else."""

import random
import secrets
import string

WORDS = (
    "river stone window garden paper winter market bridge candle forest letter island mirror "
    "engine harbor basket silver pocket valley ladder button circle dinner yellow simple gentle "
    "narrow bright hollow quiet carry follow open build count paint listen travel under beside "
    "apple horse table cloud music water green house bread chair night dream glass metal sugar "
    "train field light ocean plant queen radio sheep tiger uncle voice wheel youth beach clock "
    "dance earth fruit grass heart juice knife lemon money nurse orange piano rabbit salt tower "
    "wagon anchor butter castle desert eagle farmer ginger hammer jacket kitchen lion monkey "
    "needle onion pencil rocket shadow ticket village wallet animal bottle coffee doctor finger "
    "flower guitar honey iron king lake milk nose office pepper rain school snow summer teacher "
    "thunder wolf wood arrow bird camera door fire gold hill lamp moon north park ring ship"
)


class Writer:
    """Called with a number of tokens, it gives about that many, which no server has seen."""

    def __init__(self, seed: int | None, characters_per_token: float) -> None:
        self._random, self.characters_per_token = random.Random(seed), characters_per_token

    def __call__(self, tokens: int) -> str:
        """The text begins with letters that no seed decides, so no earlier run has cached it."""
        start = "".join(secrets.choice(string.ascii_letters) for _ in range(6))
        return " ".join([start, *self.words(tokens - 7 / self.characters_per_token)])

    def words(self, tokens: float) -> list[str]:
        """No word comes again before all have come, which makes them easy to copy."""
        words: list[str] = []
        unused: list[str] = []
        room = tokens * self.characters_per_token
        while room > 3:
            unused = unused or self._random.sample(WORDS.split(), len(WORDS.split()))
            words.append(unused.pop())
            room -= len(words[-1]) + 1
        return words

    def other_word(self, word: str) -> str:
        """It is as long, so that the tokens after it keep their places with any tokenizer."""
        alike = [each for each in WORDS.split() if len(each) == len(word) and each != word]
        return self._random.choice(alike or WORDS.split())

    def task(self, verb: str, tokens: int) -> list[str]:
        """Turns that have a model repeat or shuffle words, so that each matters to its answer."""
        example, words = self.words(8), self.words(tokens)
        done = example if verb == "Repeat" else self._random.sample(example, len(example))
        first = f"{self(0)}\n{verb}: {' '.join(example)}\n"
        return [first, " ".join(done), f"\n{verb}: {' '.join(words)}\n"]
