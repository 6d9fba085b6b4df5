"""The toy server's prefix cache. A fault changes what it reuses, or what the model sees."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.servers.toy_model import stale

_INTERVAL = 128  # of the checkpoints in the hybrid fault
_WINDOW = 512
_FIRST_TIER, _BOTH_TIERS = 12, 40  # prompts


class Entry(NamedTuple):
    text: str
    prompt_length: int
    salt: object


@dataclass
class ToyCache:
    fault: str | None
    block: int
    has_drafter: bool
    least_cached: int

    def __post_init__(self):
        self._kept = []

    def keep(self, prompt, answer, salt):
        if self.fault != "no cache" and len(prompt) >= self.least_cached:
            self._kept = [Entry(prompt + answer, len(prompt), salt), *self._kept[:_BOTH_TIERS]]

    def look_up(self, prompt, salt):
        """How many tokens are reused, and the text that the model then works from."""
        kept = [(self._match(each, prompt), -age, each) for age, each in enumerate(self._kept)]
        match, age, entry = max((e for e in kept if e[2].salt == salt), default=(0, 0, None))
        reused = max(match // self.block - self.has_drafter, 0) * self.block
        if reused <= 16:
            return reused, prompt
        is_resend = match == len(prompt) - 1
        if self.fault == "cache reuse" and not is_resend:
            end = _shared_length(entry.text[: entry.prompt_length][::-1], prompt[::-1])
            if end >= 64:
                return min(match + end, len(prompt) - 1), entry.text[: entry.prompt_length]
        is_wrong = {
            "corrupt hits": True,
            # The checkpoint of a block that was completed by the answer is taken for the prompt's.
            "hybrid": is_resend and len(entry.text) - match > _INTERVAL,
            "stale state": 64 < match < entry.prompt_length - 1,
            "bad second tier": -age >= _FIRST_TIER,
        }
        if is_wrong.get(self.fault):
            return reused, stale(prompt, 0.5)
        if self.fault == "5% stale":
            return reused, stale(prompt[:reused], 0.05) + prompt[reused:]
        return reused, prompt

    def _match(self, entry, prompt):
        if entry.text[:8] != prompt[:8]:
            return 0
        match = _shared_length(entry.text, prompt[:-1])
        spare = {"window": _WINDOW, "tight window": 2, "no way back": 0}
        if self.fault == "checkpoint on a miss":
            times = sum(each.text.startswith(prompt) for each in self._kept)
            spare[self.fault] = len(entry.text) if times > 1 else 0
        return match if len(entry.text) - match <= spare.get(self.fault, len(entry.text)) else 0


def _shared_length(*texts):
    length = min(map(len, texts))
    one, other = (np.frombuffer(each.encode()[:length], np.uint8) for each in texts)
    differs = one != other
    return int(differs.argmax()) if differs.any() else length
