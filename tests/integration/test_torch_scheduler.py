"""The scheduler and the worker of docs/torch_engine.py, with the oracle as their model."""

from types import SimpleNamespace

import pytest

import kvcache as kv
from kvcache import conformance
from kvcache.conformance import Chunk, DeviceError, SchedulerAdapter, Setup

pytestmark = pytest.mark.integration

FULL, WINDOW, STATE = kv.Attention(1, 8), kv.Attention(1, 8, window=7), kv.Recurrent({"s": (1,)})


class TorchEngine(SchedulerAdapter):
    setups = tuple(
        Setup(layers, 80, block_size=page_size, rewind=drafts, promises=["room"])
        for layers in ([FULL], [WINDOW], [WINDOW, FULL], [STATE, FULL])
        for page_size, drafts in ((4, 0), (4, 3), (1, 3))
    )
    may_fail = ("compute",)

    def __init__(self, setup, oracle):
        import torch
        import transformers

        from docs import torch_engine

        super().__init__(setup, oracle)
        sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        kinds = [kind_of(layer) for layer in setup.layers]
        sizes |= {"num_hidden_layers": len(kinds), "layer_types": kinds}
        if "conv" in kinds:
            config = transformers.Lfm2Config(**sizes)
        else:
            config = transformers.Qwen2Config(**sizes, use_sliding_window=True, sliding_window=7)
        ends = SimpleNamespace(eos_token_id=3)
        model = SimpleNamespace(
            config=config, dtype=torch.half, device="cpu", generation_config=ends
        )
        sizes = setup.capacity, setup.block_size, setup.sequences, setup.max_batch
        self.module, self.engine = torch_engine, torch_engine.Engine(model, *sizes, setup.rewind)
        self.engine.thread = SimpleNamespace(submit=self.launch)
        self.engine.worker.model = self
        self.numbers, self.sent = {}, {}

    def submit(self, request, prompt, max_tokens, stop_token=None):
        self.engine.waiting.append(new := self.module.Request(prompt, max_tokens))
        self.numbers[new], self.sent[new] = request, 0

    def tick(self):
        try:
            self.engine.step()
        except DeviceError:
            return  # its caller may step again
        for request, sent in list(self.sent.items()):
            has_ended = request not in self.engine.running and request not in self.engine.waiting
            error = request.error and str(request.error)
            self.oracle.reply(self.numbers[request], request.answer[sent:], has_ended, error)
            self.sent[request] = len(request.answer)
            if has_ended:
                del self.sent[request]

    def used(self):
        return sum(pool.used for pool in self.engine.cache.stats().pools)

    def audit(self):
        self.engine.cache.check()

    def launch(self, forward, plan):
        numbers = {request.progress: self.numbers[request] for request in self.engine.running}

        def work():
            self.in_pass = [  # the jobs that the worker does not skip
                numbers[job.progress]
                for job in plan.jobs
                if not job.progress.has_stopped and job.progress.computed < job.indices.stop
            ]
            return forward(plan)

        return self.oracle.launch(work)

    # In place of `PagedModel`

    def copy(self, copies):
        for pool, cells in zip(self.engine.cache.stats().pools, copies, strict=True):
            for layer in pool.layers if len(cells) else ():
                self.oracle.copy(*(named(layer, each) for each in cells.T))

    def forward(self, tokens, positions, tables, slots, wanted):
        layers, chunks, stop = self.setup.layers, [], 0
        tables = {n: tables[layer.window] for n, layer in enumerate(layers) if layer != STATE}
        for b, (request, (count, source, targets)) in enumerate(
            zip(self.in_pass, slots, strict=True)
        ):
            start, stop = stop, stop + count
            known = min(number for number in wanted if number >= start) + 1
            reads = {n: named(n, table.sequences[b][0]) for n, table in tables.items()}
            writes = {n: named(n, table.slots[start:stop]) for n, table in tables.items()}
            after = dict(enumerate(targets, count + 1 - len(targets)))
            states = {0: (None if source < 0 else source, after)} if layers[0] == STATE else {}
            given = request, positions[start], tokens[start:known], reads
            chunks.append(Chunk(*given, drafts=tokens[known:stop], writes=writes, states=states))
        chosen = []
        for chunk, sample in zip(chunks, self.oracle.forward(chunks), strict=True):
            chosen += sample.tokens + [0] * (len(chunk.drafts) - len(sample.accepted))
        return SimpleNamespace(argmax=lambda _: SimpleNamespace(tolist=lambda: chosen))


def kind_of(layer):
    return "conv" if layer == STATE else "sliding_attention" if layer.window else "full_attention"


def named(layer, cells):
    return [(layer, cell) for cell in cells.tolist()]


def test_the_oracle_finds_nothing():
    report = conformance.check(TorchEngine, examples=3 * len(TorchEngine.setups), isolate=False)
    assert not report.findings, report
    unseen = [gap for gap in report.not_checked if "never" in gap]
    assert unseen == ["a cancel with work in flight: never happened"]  # it has no cancel
