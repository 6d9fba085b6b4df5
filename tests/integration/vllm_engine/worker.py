"""A pretend model, and a worker that runs it through the block tables that a scheduler sends.

A row is a number: a hash of all that came before, and in its low bits the KV cache group, the
version of the weights and, with an EAGLE drafter, the next token. The model's next token is a sum
of the hashes that it sees. So a wrong block shows in the rows, and almost always in the answer.
"""

import random
import zlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from vllm.v1.outputs import ModelRunnerOutput

VOCABULARY, PAGE = 256, 16
LOW_BITS, JUNK = 24, -1


def first_seen(layer, index):
    """The first token that the token at `index` sees."""
    if layer.chunk:
        return index - index % layer.chunk
    return max(index + 1 - layer.window, 0) if layer.window else 0


class Text:
    """A request's tokens and their hashes, with no cache and no pages."""

    def __init__(self, request, tokens, salt):
        lora = request.lora_request
        self._start = zlib.crc32(repr((salt, lora and lora.lora_path)).encode())
        self._images = {
            item.mm_position.offset + at: zlib.crc32(item.identifier.encode())
            for item in request.mm_features
            for at in range(item.mm_position.length)
        }
        self.tokens, self.hashes = [], []
        self.extend(tokens)

    def extend(self, tokens):
        for token in tokens:
            before = self.hashes[-1] if self.hashes else self._start
            self.hashes.append(hash((before, token, self._images.get(len(self), 0))) % 2**32)
            self.tokens.append(token)

    def cut(self, length):
        del self.tokens[length:], self.hashes[length:]

    def __len__(self):
        return len(self.tokens)

    def cold_answer(self, layers, count):
        length = len(self)
        for last in range(length - 1, length - 1 + count):
            seen = sum(sum(self.hashes[first_seen(layer, last) :]) for layer in layers)
            self.extend([seen % VOCABULARY])
        answer = self.tokens[length:]
        self.cut(length)
        return answer


@dataclass
class Slot:
    """What the worker keeps of a running request."""

    text: Text
    tables: list[list[int]]
    computed: int
    drafts: list[int] = field(default_factory=list)


class Worker:
    """Runs each pass when it is planned, and so knows its tokens before the scheduler does."""

    def __init__(self, settings, blocks, salts):
        self._settings, self._layers, self._salts = settings, settings.layers, salts
        self._memory = np.full((blocks, PAGE), JUNK, np.int64)
        self._random = random.Random(settings.seed)
        self.slots, self.counts, self.hits, self.weights = {}, Counter(), {}, 0

    def run(self, plan):
        self._prepare(plan)
        drafted = plan.scheduled_spec_decode_tokens
        work = [
            (self.slots[name], count, len(drafted.get(name, ())))
            for name, count in plan.num_scheduled_tokens.items()
        ]
        # As in a real layer, every request writes before any reads.
        known = [self._write(*each) for each in work]
        sampled = [self._sample(*each, length) for each, length in zip(work, known, strict=True)]
        for (slot, _, _), tokens in zip(work, sampled, strict=True):
            if tokens:
                self._draft(slot)
        return ModelRunnerOutput(req_ids=list(plan.num_scheduled_tokens), sampled_token_ids=sampled)

    def _prepare(self, plan):
        for name in plan.finished_req_ids | plan.preempted_req_ids:
            self.slots.pop(name, None)
        self._memory[plan.new_block_ids_to_zero or []] = 0
        if copies := plan.kv_cache_block_copies:
            sources, targets = map(list, zip(*copies, strict=True))
            assert not {*sources} & {*targets}, "vLLM makes a pass's copies all at once"
            self._memory[targets] = self._memory[sources]
            self.counts["copies"] += len(copies)
        for new in plan.scheduled_new_reqs:
            text = Text(new, new.prefill_token_ids, self._salts[new.req_id])
            self.slots[new.req_id] = Slot(
                text, [*map(list, new.block_ids)], new.num_computed_tokens
            )
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
            self.counts["reused"] += new.num_computed_tokens
        running = plan.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, more in zip(self.slots[name].tables, blocks or (), strict=False):
                table.extend(more)

    def _write(self, slot, count, drafts):
        """Returns how many of the slot's tokens are not drafts."""
        known = len(slot.text)
        slot.text.extend((slot.drafts + [0] * drafts)[:drafts])
        self._store(slot, slot.computed, slot.computed + count)
        self.counts["computed"] += count
        return known

    def _sample(self, slot, count, drafts, known):
        stop, seen = slot.computed + count, []
        for group, layer in enumerate(self._layers):
            first = first_seen(layer, slot.computed)
            rows = self._memory[self._cells(slot, group, first, stop)]
            self.counts["wrong rows"] += int((rows != self._rows(slot, group, first, stop)).sum())
            seen.append((layer, first, rows >> LOW_BITS))
        slot.computed, tokens = stop, []
        if stop < known:  # a chunk in the middle of a prompt
            return tokens
        for last in range(known - 1, stop):
            sums = (h[first_seen(layer, last) - at : last + 1 - at].sum() for layer, at, h in seen)
            tokens.append(int(sum(sums)) % VOCABULARY)
            if slot.text.tokens[last + 1 : last + 2] != tokens[-1:]:
                break
        self.counts["accepted drafts"] += len(tokens) - 1
        self.counts["rejected drafts"] += drafts - (len(tokens) - 1)
        slot.text.cut(known)
        slot.text.extend(tokens)
        slot.computed = len(slot.text) - 1
        return tokens

    def _draft(self, slot):
        settings = self._settings
        if settings.eagle:  # its last row has only now got its next token
            self._store(slot, slot.computed - 1, slot.computed)
        if settings.drafts:
            right = slot.text.cold_answer(self._layers, settings.drafts)
            slot.drafts = [token ^ (self._random.random() < 0.35) for token in right]
        if settings.lookahead:
            for group in range(len(self._layers)):
                stop = slot.computed + settings.lookahead
                self._memory[self._cells(slot, group, slot.computed, stop)] = JUNK
            self.counts["lookahead rows"] += settings.lookahead

    def _store(self, slot, start, stop):
        for group in range(len(self._layers)):
            rows = self._rows(slot, group, start, stop)
            self._memory[self._cells(slot, group, start, stop)] = rows

    def _rows(self, slot, group, start, stop):
        rows = np.array(slot.text.hashes[start:stop]) << LOW_BITS | self.weights << 12 | group << 8
        if self._settings.eagle:
            following = slot.text.tokens[start + 1 : stop + 1]
            rows[: len(following)] |= np.array(following, np.int64)
        return rows

    def _cells(self, slot, group, start, stop):
        columns, offsets = np.divmod(np.arange(start, stop), PAGE)
        blocks = np.array(slot.tables[group])[columns]
        assert blocks.all(), "a row lies in the null block"
        return blocks, offsets
