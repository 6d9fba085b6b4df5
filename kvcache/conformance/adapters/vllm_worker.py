"""vLLM's model runner, with the oracle as its model. It knows only what the scheduler sends it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from kvcache.conformance.adapter import Setup
from kvcache.conformance.schedulers.model import Cell, Chunk, Sample
from kvcache.conformance.schedulers.oracle import Oracle
from kvcache.layers import attention_layers, recurrent_layers

NULL_BLOCK = 0


@dataclass
class Slot:
    """What the worker keeps of a running request. It is ahead of what the scheduler knows."""

    tokens: list[int]
    tables: list[list[int]]
    computed: int
    state_columns: dict[int, int]
    """By Mamba group, where in its table the state is."""
    drafts: list[int] = field(default_factory=list)

    def block(self, group: int, column: int) -> int:
        table = self.tables[group]
        return table[column] if column < len(table) else NULL_BLOCK


class Worker:
    """Each layer is a KV cache group. The groups share one pool, so a cell is (block, offset)."""

    def __init__(self, setup: Setup, oracle: Oracle) -> None:
        self._oracle, self._drafts = oracle, setup.options.get("drafts", 0)
        self._lookahead = setup.options.get("lookahead", 0)
        self._attention = list(attention_layers(setup.layers))
        self._mamba = list(recurrent_layers(setup.layers))
        self.sizes = setup.options.get("block_sizes", [setup.block_size] * len(setup.layers))
        self.drafter = self._attention[:1] if setup.options.get("eagle") else []
        self.slots: dict[str, Slot] = {}

    def cells_of(self, blocks: Iterable[Any]) -> list[Cell]:
        return [(block, offset) for block in blocks for offset in range(max(self.sizes))]

    def run(self, plan: Any) -> list[list[int]]:
        """Run a `SchedulerOutput`, and return what each of its requests sampled."""
        self._update(plan)
        drafts = plan.scheduled_spec_decode_tokens
        counts = plan.num_scheduled_tokens
        chunks = [self._chunk(name, count, drafts.get(name, [])) for name, count in counts.items()]
        samples = self._oracle.forward(chunks, drafter=self.drafter)
        return [self._accept(*each) for each in zip(chunks, samples, strict=True)]

    def _update(self, plan: Any) -> None:
        for name in plan.finished_req_ids | plan.preempted_req_ids:
            self.slots.pop(name, None)
        for new in plan.scheduled_new_reqs:
            hit, tables = new.num_computed_tokens, [list(table) for table in new.block_ids]
            columns = {group: (hit - 1) // self.sizes[group] for group in self._mamba}
            self.slots[new.req_id] = Slot(list(new.prefill_token_ids), tables, hit, columns)
        running = plan.scheduled_cached_reqs
        for name, blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            for table, more in zip(self.slots[name].tables, blocks or (), strict=False):
                table += more
        self._oracle.zero(self.cells_of(plan.new_block_ids_to_zero or ()))
        if copies := getattr(plan, "kv_cache_block_copies", None):
            self._oracle.copy(*(self.cells_of(blocks) for blocks in zip(*copies, strict=True)))

    def _chunk(self, name: str, count: int, scheduled_drafts: list[int]) -> Chunk:
        slot, known = self.slots[name], count - len(scheduled_drafts)
        start, stop = slot.computed, slot.computed + count
        # An asynchronous scheduler sends placeholders, since only the worker has the drafts yet.
        own = slot.drafts + [-1] * len(scheduled_drafts)
        drafts = [own[n] if token < 0 else token for n, token in enumerate(scheduled_drafts)]
        cells = {group: self._cells(slot, group, range(stop)) for group in self._attention}
        states = {}
        for group in self._mamba:  # in the block of the last token, and each draft's in the next
            column = (stop - 1) // self.sizes[group]
            source = self._state(slot, group, slot.state_columns[group]) if start else None
            after = {
                known + n: self._state(slot, group, column + n) for n in range(len(drafts) + 1)
            }
            states[group] = source, after
        tokens = slot.tokens[start : start + known]
        if len(tokens) != known:
            raise ValueError(f"request {name} is scheduled for tokens that it does not have")
        return Chunk(int(name), start, tokens, cells, drafts=drafts, states=states)

    def _accept(self, chunk: Chunk, sample: Sample) -> list[int]:
        slot, certain = self.slots[str(chunk.request)], chunk.start + len(chunk.tokens)
        slot.computed = certain + len(sample.accepted)
        for group in self._mamba:
            size = self.sizes[group]
            column = (certain + len(chunk.drafts) - 1) // size
            slot.state_columns[group] = column + len(sample.accepted)
            if (edge := slot.computed // size * size) >= certain:  # the state there can be reused
                source = self._state(slot, group, column + edge - certain)
                self._oracle.copy([source], [self._state(slot, group, edge // size - 1)])
        for group in self._attention:  # a drafter computes rows for its own guesses
            guesses = range(slot.computed, slot.computed + self._lookahead)
            self._oracle.zero(self._cells(slot, group, guesses))
        if certain < len(slot.tokens):  # a chunk in the middle of a prompt
            return []
        slot.tokens += sample.tokens
        slot.drafts = self._oracle.draft(chunk.request, len(slot.tokens), self._drafts)
        return sample.tokens

    def _cells(self, slot: Slot, group: int, indices: range) -> list[Cell]:
        size = self.sizes[group]
        blocks = [slot.block(group, column) for column in range(indices.stop // size + 1)]
        return [(blocks[index // size], index % size) for index in indices]

    def _state(self, slot: Slot, group: int, column: int) -> Cell:
        return slot.block(group, column), 0
