"""The recipes of engine.md, for a scheduler that reserves cells first and commits tokens later.

    python docs/recipes.py

In place of keys and values, each row or state is one number that shows which tokens made it. So
the assertions show that every hit gets the rows that a cold run would have written.
"""

import numpy as np

import kvcache as kv


def cells_of(cache, seq, start, stop):
    """The cells of a sequence's tokens from `start` up to `stop`, committed or reserved."""
    return cache.table(0, {seq: range(start, stop)}).slots


def a_tree_of_drafts():
    """A row has the tokens on the path to it, as digits."""
    cache = kv.Cache([kv.Attention(1, 8)], 64, tensors="external", page_size=4)
    rows, seq = np.zeros(64, int), cache.begin([1])
    tokens, parents = np.array([1, 2, 3, 4, 5]), [None, 0, 0, 1, 2]  # the drafts 1-2-4 and 1-3-5
    seq.reserve(5)
    cells = cells_of(cache, seq, 0, 5)
    for cell, token, parent in zip(cells, tokens, parents, strict=True):
        rows[cell] = token + (0 if parent is None else 10 * rows[cells[parent]])

    accepted = [0, 2, 4]
    rows[cells[:3]] = rows[cells[accepted]]  # move the accepted path to the front
    cache.commit({seq: tokens[accepted]})

    later = cache.begin([1, 3, 5, 7])
    assert rows[cells_of(cache, later, 0, len(later))].tolist() == [1, 13, 135]


def drafts_on_a_hybrid_model():
    """A row, like the state after it, has all the tokens so far as digits."""
    cache = kv.Cache([kv.Attention(1, 8), kv.Recurrent({"state": (1,)})], 64, tensors="external")
    rows, states = (np.zeros(pool.size, int) for pool in cache.stats().pools)
    with cache.begin([1]) as seq:
        for tokens, accepted in ([1, 2, 9, 9], 2), ([3, 4, 5, 9], 3):
            seq.reserve(4, states=4)  # a slot for the state after each token
            source, slots = seq.slots()
            cells = cells_of(cache, seq, len(seq), len(seq) + 4)
            state = 0 if source < 0 else states[source]
            for token, cell, slot in zip(tokens, cells, slots, strict=True):
                rows[cell] = states[slot] = state = 10 * state + token
            cache.commit({seq: tokens[:accepted]}, states={seq: slots[accepted - 1]})

    later = cache.begin([1, 2, 3, 4, 5, 6])
    assert rows[cells_of(cache, later, 0, len(later))].tolist() == [1, 12, 123, 1234, 12345]
    assert states[later.slots()[0]] == 12345


def a_drafter_that_reads_the_next_token():
    """A row has two digits: its own token and the next.

    Lowering `reuse_at_most` by one would not be enough. That recomputes the row where this prompt
    diverges from the cached ones. But where two earlier prompts diverged, the cache keeps one row
    for their last common token, and it is wrong for one of them.
    """
    cache = kv.Cache([kv.Attention(1, 8)], 64, tensors="external")
    rows = np.zeros(64, int)
    for prompt in [1, 2, 3, 4, 5, 6], [1, 2, 3, 8, 9, 6], [1, 2, 3, 8, 7, 6]:
        with cache.begin(prompt[1:], salt=prompt[0]) as seq:  # the next token names each row
            hit = len(seq)
            seq.reserve(5 - hit)
            cells = cells_of(cache, seq, 0, 5)
            rows[cells[hit:]] = [10 * prompt[i] + prompt[i + 1] for i in range(hit, 5)]
            cache.commit({seq: prompt[hit + 1 :]})

    assert hit == 3
    assert rows[cells].tolist() == [12, 23, 38, 87, 76]


def rows_from_a_prefill_server():
    """A row is the sum of the tokens so far."""
    cache = kv.Cache([kv.Attention(1, 8)], 64, tensors="external", page_size=4)
    rows = np.zeros(64, int)
    for prompt in [1, 2, 3, 4], [1, 2, 5, 6, 7, 8]:
        remote_rows, seq = np.cumsum(prompt), cache.begin(prompt)
        hit, stop = len(seq), len(prompt) - 1  # the last token is computed here, for its logits
        if hit < stop:
            (copies,) = seq.reserve(stop - hit)
            rows[copies[:, 1]] = rows[copies[:, 0]]
            rows[cells_of(cache, seq, hit, stop)] = remote_rows[hit:stop]
            assert cache.peek(prompt).length == hit  # no other request can reuse them yet
            cache.commit({seq: prompt[hit:stop]})

    assert (hit, cache.peek(prompt).length) == (2, 5)
    assert rows[cells_of(cache, seq, 0, stop)].tolist() == [1, 3, 8, 14, 21]


def tables_of_fixed_shape():
    """A row is its token. `replay` stands for a CUDA graph, which always uses the same buffers.

    `most_pages` must cover the longest sequence. In a window pool it must cover `window + rewind`
    tokens, those in flight, and one more page. The copies from `reserve`, of which there are none
    here, must be made outside the graph.
    """
    most_sequences, most_pages, page_size = 4, 3, 4
    cache = kv.Cache([kv.Attention(1, 8)], 64, tensors="external", page_size=page_size)
    spare = cache.stats().pools[0].size  # the first cell of a page past the pool, for padding
    rows, pages = np.zeros(spare + page_size, int), np.zeros((most_sequences, most_pages), int)
    tokens, slots, lengths = np.zeros((3, most_sequences), int)

    def replay():
        """Write each token as its row, and sum each sequence's rows."""
        rows[slots] = tokens
        seen = rows.reshape(-1, page_size)[pages].reshape(most_sequences, -1)
        return (seen * (np.arange(most_pages * page_size) < lengths[:, None])).sum(1)

    a, b = cache.begin(), cache.begin()
    for batch in [{a: 1, b: 10}] * 5 + [{b: 10}, {a: 1, b: 10}]:
        for seq in batch:
            seq.reserve(1)
        table = cache.table(0, {seq: range(len(seq), len(seq) + 1) for seq in batch})
        n, width = table.pages.shape
        slots[:], lengths[:], pages[:] = spare, 1, spare // page_size
        slots[:n], lengths[:n], pages[:n, :width] = table.slots, table.lengths, table.pages
        tokens[:n] = list(batch.values())
        sums = replay()[:n]
        cache.commit({seq: [token] for seq, token in batch.items()})

    assert sums.tolist() == [6, 70]


RECIPES = (
    a_tree_of_drafts,
    drafts_on_a_hybrid_model,
    a_drafter_that_reads_the_next_token,
    rows_from_a_prefill_server,
    tables_of_fixed_shape,
)

if __name__ == "__main__":
    for recipe in RECIPES:
        recipe()
        print(f"{recipe.__name__}: ok")
