"""Prompts in pieces have the ids of the whole, and the same longest prefixes."""

import random

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from kvcache.replay.chats import pieces, prompts, vocabulary

FRAGMENTS = ["<s>", "<e>", "<e>x", "<t>", "\n", "\n\n", " ", ".", "the", "cat", "It's", "12", "é"]


def text(rng):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 30)))


@pytest.mark.parametrize(
    "splitter",
    [
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    ],
)
def test_the_pieces_ids_are_those_of_the_whole(tmp_path, splitter):
    rng = random.Random(0)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=150, show_progress=False)
    tokenizer.train_from_iterator([text(rng) for _ in range(100)], trainer)
    strips = AddedToken("<e>", rstrip=True), AddedToken("<t>", lstrip=True)
    tokenizer.add_special_tokens(["<s>", *strips, "x<s"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").touch()
    ours = pieces.Tokeniser(vocabulary.load(str(tmp_path)), "<s><e><t>")
    for sample in (text(rng) for _ in range(200)):
        for found in (ours.chat(sample), ours.plain(sample)):
            ids = np.frombuffer(b"".join(each.ids for each in found), pieces.ID)
            assert ids.tolist() == tokenizer.encode(sample).ids


def test_what_was_seen_is_the_longest_prefix_of_any_earlier_prompt():
    rng = random.Random(0)
    turns = [
        [f"#{''.join(rng.choices('ab', k=rng.randrange(3)))}" for _ in range(5)] for _ in range(99)
    ]
    sent = [tuple(map(pieces.of_characters, each)) for each in turns]
    texts = list(map("".join, turns))
    expected = [
        max(n for n in range(len(each) + 1) if not n or any(t[:n] == each[:n] for t in texts[:at]))
        for at, each in enumerate(texts)
    ]
    assert prompts.trace_of([prompts.Prompt(None, each, each) for each in sent]).seen == expected
