import numpy as np
import pytest

import kvcache as kv
from tests import support
from tests.prefix.test_costs import lines
from tests.support import FULL, MIXES, append, normal, prefill, serve, tokens, window

SPANS = [(3, 9), (9, 12), (20, 45)]


def expected_mask(layer, length, spans):
    mask = support.visible(layer, range(length), range(length))
    for start, stop in spans:
        mask[start:stop, start:stop] |= np.tri(stop - start, dtype=bool).T
    return mask


@pytest.mark.parametrize("layer", [FULL, window(5), support.chunk(8)])
@pytest.mark.parametrize("size", [1, 7, 64])
def test_a_token_sees_the_rest_of_its_span(layer, size):
    cache = kv.Cache([layer], 64, k="f32", v="f32")
    q, (k, v) = normal(50, 2, 32), normal(2, 50, 1, 32, seed=1)
    mask, seq = expected_mask(layer, 50, SPANS), cache.begin(tokens(50), bidirectional=SPANS)
    for piece in seq.chunks(size):
        own = slice(len(seq), len(seq) + len(piece))
        with cache.step({seq: piece}) as step:
            step.write(0, k[own], v[own])
            out, shown = step.attend(0, q[own]), step.read(0, seq)[2]
        np.testing.assert_allclose(out, support.attention(q[own], k, v, mask[own]), atol=1e-5)
        assert shown.tolist() == mask[own, own.stop - shown.shape[1] : own.stop].tolist()


def test_a_span_as_long_as_an_image_among_other_sequences():
    layer, spans = window(300), [(10, 266), (270, 526)]
    cache = kv.Cache([layer], 64, k="f32", v="f32", max_batch=1200)
    q, (k, v) = normal(1200, 4, 32), normal(2, 1200, 1, 32, seed=1)
    plain, pictures = cache.begin(), cache.begin(tokens(600), bidirectional=spans)
    with cache.step({plain: tokens(600), pictures: tokens(600)}) as step:
        step.write(0, k, v)
        out = step.attend(0, q)
    for own, its in ((slice(600), []), (slice(600, None), spans)):
        expected = support.attention(q[own], k[own], v[own], expected_mask(layer, 600, its))
        np.testing.assert_allclose(out[own], expected, atol=1e-5)


def test_a_table_shows_the_rest_of_the_span():
    cache = kv.Cache([FULL], 64, tensors="external", page_size=4)
    with cache.step({cache.begin(range(6), bidirectional=[(1, 4)]): range(6)}) as step:
        assert step.table(0).visible.tolist() == [[0] * 6, [1, 4, 4, 4, 5, 6]]


def test_chunks_keep_spans_whole_and_a_step_may_not_split_one():
    cache = kv.Cache([FULL], 64)
    seq = cache.begin(tokens(45), bidirectional=SPANS)
    assert np.cumsum([len(each) for each in seq.chunks(5)]).tolist() == [3, 9, 14, 19, 20, 45]
    assert [cache.fits({seq: count}) for count in (3, 4, 9)] == [True, False, True]
    with pytest.raises(kv.InvalidInputError, match=r"inside the bidirectional span \(3, 9\)"):
        cache.step({seq: tokens(4)})
    assert len(prefill(cache, seq)) == 45


@pytest.mark.parametrize("mix", MIXES)
def test_a_prefix_is_reused_only_with_the_same_spans_and_all_their_tokens(mix):
    cache, prompt = kv.Cache(MIXES[mix], 512), tokens(50)
    serve(cache, prompt, bidirectional=SPANS, checkpoint_at=[30])
    changed = [*prompt[:44], 1001, *prompt[45:]]
    assert cache.peek(prompt).matched == 3
    assert cache.peek(prompt, bidirectional=[*SPANS[:2], (20, 44)]).length == 20
    assert serve(cache, changed, bidirectional=SPANS).length == 20
    assert serve(cache, prompt[:45], bidirectional=SPANS) == kv.Reuse(20, 20, kv.Reason.COMPLETE)
    assert serve(cache, prompt, bidirectional=SPANS).length == 49


def test_a_picture_late_in_a_span_is_part_of_its_first_rows():
    cache, given = kv.Cache([FULL], 64), {"bidirectional": [(2, 8)]}
    serve(cache, range(10), media=[(6, 8, "cat")], **given)
    assert cache.peek(range(10), media=[(6, 8, "dog")], **given).matched == 2


def test_a_span_that_was_partly_evicted_is_computed_again():
    cache = kv.Cache([FULL], 50, block_size=1)
    serve(cache, tokens(50), bidirectional=SPANS)
    serve(cache, tokens(15, seed=1))
    assert cache.peek(tokens(50), bidirectional=SPANS).length == 20


def test_a_truncation_may_not_split_a_span_wherever_edits_have_moved_it():
    cache = kv.Cache([FULL], 64)
    seq = prefill(cache, cache.begin(tokens(50), bidirectional=SPANS))
    seq.remove(0, 5)
    with pytest.raises(kv.RewindError, match=r"splits the bidirectional span \(15, 40\)") as error:
        seq.fork().truncate(30)
    seq.truncate(error.value.nearest)
    append(cache, seq, tokens(10)).truncate(20)
    assert len(seq) == 20


@pytest.mark.parametrize("mix", ["full", "everything"])
def test_spans_are_saved_and_stored(mix, tmp_path):
    def new():
        return kv.Cache(MIXES[mix], 512, model_id="m", store=tmp_path / "store")

    with new() as cache:
        seq = append(cache, cache.begin(tokens(50), bidirectional=SPANS), tokens(12))
        seq.save(tmp_path / "saved")
    with new() as cache, cache.load(tmp_path / "saved") as seq:
        assert [len(each) for each in seq.chunks(10)] == [8, 25, 4, 1]
        prefill(cache, seq)
    with new() as cache:
        assert serve(cache, tokens(50), bidirectional=SPANS).from_store == 49
        assert serve(cache, tokens(50)).length <= 3


def test_the_mask_is_drawn():
    cache = kv.Cache([FULL], 64)
    prefill(cache, cache.begin(range(4), bidirectional=[(1, 3)]))
    rows = [line.split()[1:] for line in str(cache.picture("mask")).splitlines()[-4:]]
    assert ["".join(row) for row in rows] == ["#...", "###.", "###.", "####"]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ((1, 3), "list of"),
        ([(3, 3)], "cover some"),
        ([(0, 9)], "beyond"),
        ([(0, 3), (2, 4)], "lap"),
    ],
)
def test_bad_spans_are_refused(spans, message):
    with pytest.raises(kv.InvalidInputError, match=message):
        kv.Cache([FULL], 64).begin(range(8), bidirectional=spans)


def many_spans(count):
    spans = [(4 * number, 4 * number + 3) for number in range(count)]
    media = [(start, stop, start) for start, stop in spans]
    return {"prompt": range(4 * count), "bidirectional": spans, "media": media}


def test_beginning_and_drawing_a_prompt_is_linear_in_its_spans():
    def work(count):
        cache, arguments = kv.Cache([FULL], 4096, tensors=False), many_spans(count)
        return lines(lambda: (cache.begin(**arguments), cache.picture()), repeats=1)

    assert work(400) < 4.5 * work(100)


def test_a_step_or_a_rejected_draft_costs_no_more_with_more_spans():
    def work(count):
        cache = kv.Cache([FULL], 4096, max_batch=4096)
        seq = cache.begin(**many_spans(count))

        def step(size):
            with cache.step({seq: range(len(seq), len(seq) + size)}) as opened:
                opened.write(0, *normal(2, size, 1, 32))
                opened.read(0, seq)

        early = lines(lambda: step(4), repeats=3)
        step(4 * count - len(seq))
        return np.array([early, lines(lambda: (step(2), seq.truncate(len(seq) - 1)), repeats=3)])

    assert (work(400) < 1.2 * work(50)).all()


def test_the_next_chunk_costs_no_more_with_more_spans():
    def work(count):
        cache = kv.Cache([FULL], 4096, tensors=False)
        seq = cache.begin(**many_spans(count))
        cache.step({seq: range(4 * count - 8)}).commit()
        return lines(lambda: next(seq.chunks(6)), repeats=1)

    assert work(400) == work(50)
