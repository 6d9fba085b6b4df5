"""Tokenise each stretch of text once, however many prompts have it.

A text is cut only where its tokenizer would never join the two sides, so the pieces' ids are
exactly those of the whole. A prompt is then a tuple of shared pieces, and takes little memory.
"""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kvcache.replay.chats.parts import common_length
from kvcache.replay.chats.vocabulary import Vocabulary

ID = np.dtype("<i4")

_LINE_END = re.compile(r"\n(?<=\S\n)(?=[A-Za-z])")  # a single one, and then a letter
_ACROSS_LINES = re.compile(r"[\nĊ][A-Za-z]")  # byte-level vocabularies write a line end as Ċ


class Piece(NamedTuple):
    ids: bytes
    text: str


def length(pieces: Iterable[Piece]) -> int:
    return sum([len(each.ids) for each in pieces]) // ID.itemsize


def text_of(pieces: Iterable[Piece]) -> str:
    return "".join([each.text for each in pieces])


def common_ids(first: tuple[Piece, ...], second: tuple[Piece, ...]) -> int:
    """How many ids two prompts share from the start."""
    same = common_length(first, second)
    rests = (b"".join([each.ids for each in pieces[same:]]) for pieces in (first, second))
    return length(first[:same]) + common_length(*rests) // ID.itemsize


def of_characters(text: str) -> Piece:
    return Piece(text.encode("utf-32-le", "surrogatepass"), text)


class Tokeniser:
    """`templates` is the text of the chat templates. It cuts before the special tokens in them."""

    def __init__(self, vocabulary: Vocabulary, templates: str) -> None:
        self._encode = vocabulary.encode
        named = templates + "".join(map(str, vocabulary.special_tokens.values()))
        used = [token for token, is_safe in vocabulary.added.items() if is_safe and token in named]
        cuts = [each for each in used if not _may_be_overlapped(each, vocabulary.added)]
        self.special = re.compile("|".join(map(re.escape, cuts)) or "(?!)")
        self._cuts_lines = _never_joins_lines(vocabulary)
        self._known: dict[str, Piece] = {}

    def chat(self, text: str) -> tuple[Piece, ...]:
        """A piece from each special token to the next."""
        known = self._known
        return tuple([known.get(each) or self._turn(each) for each in self._turns(text)])

    def plain(self, text: str) -> tuple[Piece, ...]:
        """A piece for each line, since such a prompt may have no special tokens."""
        return tuple(self._line(line) for turn in self._turns(text) for line in self._lines(turn))

    def _turns(self, text: str) -> list[str]:
        edges = [0, *(found.start() for found in self.special.finditer(text, 1)), len(text)]
        return [text[start:stop] for start, stop in itertools.pairwise(edges)]

    def _lines(self, text: str) -> list[str]:
        *lines, last = _LINE_END.split(text) if self._cuts_lines else [text]
        return [*(each + "\n" for each in lines), last]

    def _turn(self, text: str) -> Piece:
        ids = b"".join(self._line(each).ids for each in self._lines(text))
        return self._known.setdefault(text, Piece(ids, text))

    def _line(self, text: str) -> Piece:
        if (piece := self._known.get(text)) is None:
            ids = self._encode(text.encode(errors="replace").decode())  # JSON allows half an emoji
            piece = self._known[text] = Piece(np.array(ids, ID).tobytes(), text)
        return piece


def _may_be_overlapped(token: str, added: Iterable[str]) -> bool:
    """Whether the tokenizer could match another added token across this one's start."""
    return any(
        token.startswith(other[at:]) or other.startswith(token, at)
        for other in added
        for at, character in enumerate(other)
        if character == token[0] and (at or other != token)
    )


def _never_joins_lines(vocabulary: Vocabulary) -> bool:
    """No token spans such a cut, and the tokenizer treats the start of a text like any line's."""
    encode = vocabulary.encode
    samples = itertools.product(("word\n", "end.\n", "12\n", "it's }\n"), ("The cat", "s 1"))
    return not any(map(_ACROSS_LINES.search, vocabulary.tokens)) and all(
        encode(first + second) == encode(first) + encode(second) for first, second in samples
    )
