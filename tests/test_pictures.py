from xml.etree import ElementTree

import numpy as np
import pytest

import kvcache as kv
from kvcache.pictures import cells
from tests.prefix.test_costs import lines
from tests.support import FULL, MIXES, append, prefill, serve, tokens, visible, window


def rows(picture):
    return [line.split() for line in str(picture).splitlines()]


def test_cells_show_who_holds_them():
    cache = kv.Cache([FULL], 6)
    serve(cache, [9])
    first = append(cache, cache.begin(), [1, 2])
    append(cache, first.fork(), [3])
    assert repr(first) == "<Sequence B of 2 tokens>"
    assert rows(cache.picture("cells"))[-3:] == [
        ["token", "9", "1", "2", "3"],
        ["position", "0", "0", "1", "2"],
        ["held", "by", "+", "BC", "BC", "C", ".", "."],
    ]


def test_the_mask_goes_by_position():
    cache, positions = kv.Cache([window(3)], 64), [0, 1, 1, 1, 3, 4, 9]
    prefill(cache, cache.begin(tokens(7), positions=positions))
    drawn = [[mark == "#" for mark in row[1:]] for row in rows(cache.picture("mask"))[-7:]]
    assert drawn == visible(window(3), positions, positions).tolist()


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("size", [0, 3, 400])
def test_any_cache_fits_80_columns_and_is_left_as_it_was(mix, size):
    cache = kv.Cache(MIXES[mix], 10**6, tensors=False, sequences=40, checkpoints=40)
    for seed in range(30 if size else 0):
        prompt = [*[2**31 - 1] * seed, *tokens(size, seed)]
        seq = cache.begin(prompt, positions=range(10**9, 10**9 + len(prompt)))
        for chunk in seq.chunks():
            cache.step({seq: chunk}).commit()
        seq.release() if seed % 3 else seq.checkpoint()
    cache.step({cache.begin(): [1]})  # and left open
    before, picture = cache.stats(), cache.picture()
    assert cache.stats() == before
    assert max(map(len, str(picture).splitlines())) <= 80
    drawing = ElementTree.fromstring(picture._repr_svg_())
    assert " ".join(drawing.itertext()).split() == str(picture).split()


def test_an_unknown_part_is_named():
    with pytest.raises(kv.InvalidInputError, match="no part 'cell'; it has cells"):
        kv.Cache([FULL], 6).picture("cell")


def crowd(size):
    cache = kv.Cache([FULL], 8 * size, tensors=False, sequences=size)
    for number in range(size):
        prompt = [0, 1, number + 2, 3]
        seq = cache.begin(prompt)
        cache.step({seq: prompt[len(seq) :]}).commit()
        yield cache, seq


def test_stretches_end_where_the_holders_change():
    cache = kv.Cache([FULL], 200)
    first = append(cache, cache.begin(), tokens(60))
    second, third = first.fork(), first.fork()
    second.truncate(20)
    third.remove(0, 20)
    assert rows(cache.picture("cells"))[2:] == [
        ["cells", "0", "to", "19", "AB"],
        ["cells", "20", "to", "59", "AC"],
    ]


def test_the_work_of_a_picture_is_linear_in_the_sequences(monkeypatch):
    class CountingNumPy:
        elements = 0

        def __getattr__(self, name):
            def counted(*arguments, **options):
                self.elements += sum(map(np.size, arguments))
                return getattr(np, name)(*arguments, **options)

            return counted

    def work(size):
        live = list(crowd(size))
        monkeypatch.setattr(cells, "np", counter := CountingNumPy())
        return np.array([lines(live[0][0].picture, repeats=1), counter.elements])

    assert (work(400) < 4.5 * work(100)).all()


def test_a_cached_window_shows_the_positions_of_a_prompt_with_many_spans():
    cache, positions = kv.Cache([window(3)], 4096, tensors=False), np.arange(2001) // 2 * 3
    with cache.begin(range(2001), positions=positions) as seq:
        for chunk in seq.chunks():
            cache.step({seq: chunk}).commit()
    drawn = {"token": [], "position": []}
    for label, *numbers in filter(None, rows(cache.picture("cells"))):
        if label in drawn:
            drawn[label] += map(int, numbers)
    assert 1999 in drawn["token"]
    assert drawn["position"] == positions[drawn["token"]].tolist()
