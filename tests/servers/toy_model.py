"""Two toy models, in which a token is a character.

In the recurrent one the logits follow from a checksum of the whole text, so any change to it shows
in full. In the smooth one, a change moves them by as much as it is large.
"""

import string
import zlib

import numpy as np

LETTERS = string.ascii_lowercase
_RANDOM = np.random.default_rng(0)
_LOGITS = _RANDOM.normal(0, 2, (4099, len(LETTERS)))
_PAIRS = _RANDOM.normal(0, 1, (4099, len(LETTERS)))
_REACH = 4  # how many of the last tokens decide most of the smooth model's logits


def generate(prompt, length, is_smooth, noise, seed):
    """Greedy text and its logits. Each `seed` rounds in its own way, and always in the same."""
    data, text = prompt.encode(), ""
    state = zlib.crc32(data)
    rows = np.random.default_rng([seed, state]).normal(0, noise, (length, len(LETTERS)))
    if is_smooth:
        codes = np.frombuffer(data, np.uint8).astype(np.int64)
        pairs = (codes[:-1] * 131 + codes[1:]) * 31 + np.arange(len(codes) - 1)
        total = np.bincount(pairs % len(_PAIRS), minlength=len(_PAIRS)) @ _PAIRS
    for at, row in enumerate(rows, len(data)):
        if is_smooth:
            row += _LOGITS[zlib.crc32(data[-_REACH:], at) % len(_LOGITS)] + total / at**0.5
        else:
            row += _LOGITS[state % len(_LOGITS)]
        text += LETTERS[row.argmax()]
        token = text[-1].encode()
        if is_smooth:
            total += _PAIRS[((data[-1] * 131 + token[0]) * 31 + at - 1) % len(_PAIRS)]
        data, state = data[-_REACH:] + token, zlib.crc32(token, state)
    return text, rows


def top(rows):
    logprobs = rows - np.log(np.exp(rows).sum(1, keepdims=True))
    best = np.argsort(-logprobs)[:, :5]
    values = np.take_along_axis(logprobs, best, 1).round(4).tolist()
    names = np.array(list(LETTERS))[best].tolist()
    return [dict(zip(*each, strict=True)) for each in zip(names, values, strict=True)]


def stale(text, part, place=0.3):
    """The text with that part of it changed, as if its rows were another prompt's."""
    start = int(place * (1 - part) * len(text))
    end = start + max(int(part * len(text)), 1)
    return text[:start] + text[start:end].swapcase().replace(" ", "_") + text[end:]
