import hashlib
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import kvcache as kv
from kvcache._util.buffer import Buffer
from kvcache.prefix import chain
from tests.support import FULL, MIXES, append, prefill, serve, tokens

PROMPT = [1, 2, 3, 4, *[9] * 8, 5, 6]


@pytest.fixture(params=[False, True], ids=["sha256", "constant hash"])
def any_hash(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(chain, "hashlib", SimpleNamespace(sha256=lambda _: hashlib.sha256()))


def test_a_digest_is_sha256_over_its_parent_and_its_blocks_tokens():
    first = hashlib.sha256(bytes(32) + struct.pack("<2I", 7, 8)).digest()
    links = chain.HashChain(Buffer(np.array([7, 8, 9])), 2, b"", [])
    assert links.digest(2) == first
    assert links.digest(3) == hashlib.sha256(first + struct.pack("<I", 9)).digest()


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({"media": [(4, 12, b"\0" + bytes(31))]}, {"media": [(4, 12, b"\1" + bytes(31))]}, 4),
        ({"media": [(4, 12, "a")]}, {}, 4),
        ({"media": [(4, 12, "a")]}, {"media": [(4, 8, "a"), (8, 12, "a")]}, 4),
        ({"media": [(4, 8, "a"), (8, 12, "b")]}, {"media": [(8, 12, "c"), (4, 8, "a")]}, 8),
        ({"salt": "a"}, {"salt": "b"}, 0),
        ({"salt": ""}, {}, 0),
        ({"salt": "1"}, {"salt": 1}, 0),
        ({"salt": "\ud800"}, {"salt": "\ud801"}, 0),
        ({"adapter": "a"}, {"adapter": "b"}, 0),
        ({"adapter": "x"}, {"salt": "x"}, 0),
        ({"salt": "ab", "adapter": "c"}, {"salt": "a", "adapter": "bc"}, 0),
        ({"positions": range(1, 15)}, {}, 0),
        ({"positions": [0, 1, 2, 3, *[4] * 8, 5, 6]}, {}, 5),
        (
            {"positions": [0, 1, 2, 3, *[4] * 8, 5, 6]},
            {"positions": [0, 1, 2, 3, *[4] * 8, 7, 8]},
            12,
        ),
        ({"positions": range(14)}, {}, 13),
    ],
)
def test_a_prefix_is_shared_exactly_as_far_as_its_identity(first, second, shared, any_hash):
    cache = kv.Cache([FULL], 256, block_size=4)
    serve(cache, PROMPT, **first)
    assert serve(cache, PROMPT, **second).length == shared
    assert serve(cache, PROMPT, **first).length == 13


@pytest.mark.parametrize("mix", MIXES)
def test_other_tokens_miss_whatever_their_hash(mix, any_hash):
    cache = kv.Cache(MIXES[mix], 4096)
    assert [serve(cache, [n, *tokens(40)]).length for n in range(3)] == [0, 0, 0]


def test_text_after_a_cut_image_is_not_the_image():
    cache, image = kv.Cache([FULL], 256, prefix_caching=True), {"media": [(4, 12, "a")]}
    with cache.begin(PROMPT, **image) as seq:
        append(cache, seq, PROMPT[:8]).truncate(8)
        append(cache, seq, PROMPT[8:])
    assert serve(cache, PROMPT, **image).length == 8


def test_an_answer_after_custom_positions_is_reused_by_the_next_turn():
    cache = kv.Cache([FULL], 256)
    append(cache, prefill(cache, cache.begin([1, 2, 3], positions=[0, 4, 4])), [7, 8]).release()
    assert serve(cache, [1, 2, 3, 7, 8, 9], positions=[0, 4, 4, 5, 6, 7]).length == 5


@pytest.mark.parametrize(
    "identity",
    [
        {"media": [(4, 8, "image")]},
        {"positions": [0, 1, 2, 3, 4, 4, 4, 4, 5, 6, 7, 8]},
        {"bidirectional": [(4, 8)]},
    ],
)
@pytest.mark.parametrize(("computed", "cuts"), [(12, [0]), (12, [4]), (12, [4, 0]), (2, [2])])
def test_tokens_that_take_the_place_of_a_cut_image_are_not_reused(
    identity, computed, cuts, tmp_path
):
    cache, prompt = kv.Cache([FULL], 256, model_id="toy"), list(range(12))
    seq = append(cache, cache.begin(prompt, **identity), prompt[:computed])
    for length in cuts:
        seq.save(tmp_path / "file")
        seq = cache.load(tmp_path / "file")
        seq.truncate(length)
    append(cache, seq, prompt[len(seq) :]).release()
    assert cache.peek(prompt).length <= 5  # with positions, the fifth token is still plain


def test_a_cut_after_the_image_costs_no_reuse():
    cache, media = kv.Cache([FULL], 256), [(4, 8, "image")]
    seq = append(cache, cache.begin(range(12), media=media), range(12))
    seq.truncate(8)
    append(cache, seq, [20, 21])
    assert cache.peek([*range(8), 20, 21, 22], media=media).length == 10
