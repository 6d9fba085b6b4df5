"""A small inference engine in PyTorch that owns its paged tensors. kvcache keeps only the books.

    python docs/torch_engine.py "Why is the sky blue?" "Name a colour." --device cpu

It borrows the weights of a transformers Llama, Mistral, Qwen2 or LFM2, and none of its caching.

The scheduler (`Engine`) plans each pass while the `Worker` runs the last one on its own thread. So
it knows neither that pass's tokens nor how many of its drafts will be accepted. It reserves cells
for every outcome, the worker uses those that it needs, and the scheduler commits them afterwards.
"""

import argparse
import collections
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvcache as kv

FORMATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class PagedModel:
    """The model, with its keys, values and states. Each pass says where they go."""

    def __init__(self, model, cache):
        if model.config.model_type not in ("llama", "mistral", "qwen2", "lfm2"):
            raise ValueError(f"this engine cannot run a {model.config.model_type} model")
        self.model, self.layers, self.pools = model, cache.layers, cache.stats().pools
        self.keys, self.values, self.states = {}, {}, {}
        like = {"dtype": model.dtype, "device": model.device}
        for pool in self.pools:
            for number in pool.layers:
                layer = cache.layers[number]
                if isinstance(layer, kv.Recurrent):
                    self.states[number] = torch.zeros(pool.size, *layer.shapes["conv"], **like)
                else:
                    shape = 2, pool.size, layer.kv_heads, layer.head_dim
                    self.keys[number], self.values[number] = torch.zeros(shape, **like)

    def copy(self, copies):
        """Make the copies that `reserve` asked for, of a page that a sequence shared."""
        for pool, cells in zip(self.pools, copies, strict=True):
            if len(cells):
                source, target = torch.tensor(cells.T, dtype=torch.long, device=self.model.device)
                for number in pool.layers:
                    for stored in (self.keys[number], self.values[number]):
                        stored[target] = stored[source]

    def forward(self, tokens, positions, tables, slots, wanted):
        """The logits after the tokens numbered in `wanted`. There is a table for each window."""
        decoder, device = self.model.model, self.model.device
        x = decoder.embed_tokens(torch.tensor(tokens, device=device))
        angles = decoder.rotary_emb(x, torch.tensor(positions, device=device)[None])
        angles, is_lfm2 = [each[0] for each in angles], self.model.config.model_type == "lfm2"
        for number, block in enumerate(decoder.layers):
            normed = (block.operator_norm if is_lfm2 else block.input_layernorm)(x)
            if number in self.states:
                x = x + self.convolve(number, block.conv, normed, slots)
            else:
                attended = self.attend(number, block.self_attn, normed, angles, tables)
                x = x + (block.self_attn.out_proj if is_lfm2 else block.self_attn.o_proj)(attended)
            if is_lfm2:
                x = x + block.feed_forward(block.ffn_norm(x))
            else:
                x = x + block.mlp(block.post_attention_layernorm(x))
        return self.model.lm_head((decoder.embedding_norm if is_lfm2 else decoder.norm)(x[wanted]))

    def attend(self, number, attention, x, angles, tables):
        q, k, v = (
            project(x).view(len(x), -1, attention.head_dim)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        if hasattr(attention, "q_layernorm"):
            q, k = attention.q_layernorm(q), attention.k_layernorm(k)
        q, k = apply_rotary_pos_emb(q, k, *angles)
        table = tables[self.layers[number].window]
        keys, values = self.keys[number], self.values[number]
        keys[table.slots], values[table.slots] = k, v
        return table.attend(q, keys, values).flatten(1)

    def convolve(self, number, mixer, x, slots):
        """LFM2's recurrent layer. Its state is the last few inputs of a short convolution."""
        (in_gate, out_gate, x), states, out = mixer.in_proj(x).chunk(3, -1), self.states[number], []
        inputs = (in_gate * x).split([each.count for each in slots])
        for own, (_, source, targets) in zip(inputs, slots, strict=True):
            before = states[source] if source >= 0 else torch.zeros_like(states[0])
            # The state after each token: [tokens, channels, taps].
            after = torch.cat([before.T, own]).unfold(0, before.shape[1], 1)[1:]
            states[targets] = after[-len(targets) :]
            out.append((after * mixer.conv.weight[:, 0]).sum(-1))
        return mixer.out_proj(out_gate * (torch.cat(out) + (mixer.conv.bias if mixer.bias else 0)))


class Transfer:
    """How the cache copies rows and states out to a file or a store, and back in.

    It reads only what is committed, which no pass is writing. But it writes in cells that a queued
    pass of their last owner may still write in, so a write first waits for the passes.
    """

    def __init__(self, engine):
        self.engine = engine

    def read(self, layer, cells):
        model, cells = self.engine.worker.model, torch.from_numpy(cells)
        return [each[layer][cells].view(torch.uint8).cpu() for each in (model.keys, model.values)]

    def write(self, layer, cells, k, v):
        """torch copies element by element, so both sides are viewed as 8 bytes to an element."""
        model = self.engine.worker.model
        pairs = (model.keys[layer], torch.tensor(k)), (model.values[layer], torch.tensor(v))
        self.assign(cells, [[each.view(torch.int64) for each in pair] for pair in pairs])

    def read_state(self, layer, slot):
        return {"conv": self.engine.worker.model.states[layer][slot].float().cpu()}

    def write_state(self, layer, slot, state):
        self.assign(
            [slot], [(self.engine.worker.model.states[layer], torch.tensor(state["conv"])[None])]
        )

    def assign(self, cells, pairs):
        if self.engine.newest_pass:
            self.engine.newest_pass.exception()  # waits for it, however it ends
        for stored, new in pairs:
            stored.index_copy_(0, torch.as_tensor(cells, device=stored.device), new.to(stored))


class DeviceTable:
    """Paged attention, the plain way. A real engine gives the same arrays to a fused kernel."""

    def __init__(self, table, parts, page_size, device):
        """`parts[b]` is the slice of sequence `b`'s tokens in the table that the pass computes."""
        slots, pages, visible = (
            torch.tensor(array, dtype=torch.long, device=device)
            for array in (table.slots, table.pages, table.visible)
        )
        used_slots, self.sequences = [], []  # for each: its cells, and its mask over them
        for b, part in parts.items():
            own = list(range(*table.query_starts[b : b + 2])[part])
            rows = torch.arange(table.visible[0, own[0]], table.visible[1, own[-1]], device=device)
            cells = pages[b, rows // page_size] * page_size + rows % page_size
            first, stop = visible[:, own, None]
            used_slots.append(slots[own])
            self.sequences.append((cells, (first <= rows) & (rows < stop)))
        self.slots = torch.cat(used_slots)

    def attend(self, q, keys, values):
        out, queries = [], q.split([len(mask) for _, mask in self.sequences])
        for own, (cells, mask) in zip(queries, self.sequences, strict=True):
            by_head = (each.transpose(0, 1)[None] for each in (own, keys[cells], values[cells]))
            attended = torch.nn.functional.scaled_dot_product_attention(
                *by_head, attn_mask=mask, enable_gqa=True
            )
            out.append(attended[0].transpose(0, 1))
        return torch.cat(out)


@dataclass(eq=False)
class Progress:
    """The worker's record of a running request. It is up to one pass ahead of the scheduler's."""

    tokens: list[int]
    computed: int = 0
    slot: int = -1
    """Where the state after the computed tokens is; -1 for zeros."""
    has_stopped: bool = False


class Job(NamedTuple):
    """Compute a request's next `count` tokens or fewer, which lie somewhere in `indices`."""

    progress: Progress
    indices: range
    count: int
    copies: tuple
    source: int | None
    """The slot of the state to start from; None if the pass in flight decides that."""
    slots: list[int]
    """For the state after the last token that is no draft, and after each draft."""


class StateSlots(NamedTuple):
    """A sequence has `count` tokens in a pass. The states after its last few go in `targets`."""

    count: int
    source: int
    targets: list[int]


class Plan(NamedTuple):
    """One pass. `tables` has a `kv.Table` of the jobs' indices for each size of window."""

    jobs: list[Job]
    tables: dict


class Result(NamedTuple):
    known: list[int]
    """The tokens that were computed, and were no guess: a chunk of a prompt, or the last token."""
    drafts: list[int]
    sampled: list[int]
    """The drafts that were accepted, and one token more. Empty until the prompt is finished."""
    slots: list[int]


def prompt_lookup(tokens, count):
    """Guess `count` tokens or fewer: those that last followed the final three, two or one."""
    for size in (3, 2, 1):
        for end in reversed(range(size, len(tokens))):
            if tokens[end - size : end] == tokens[-size:]:
                return tokens[end : end + count]
    return []


class Worker:
    """Drafts, runs the model and samples greedily. It never calls the cache."""

    def __init__(self, model, cache, page_size):
        self.model, self.page_size, self.device = PagedModel(model, cache), page_size, model.device
        ends = model.generation_config.eos_token_id
        self.stop_tokens = ends if isinstance(ends, list) else [ends]

    @torch.inference_mode()
    def forward(self, plan):
        """Run a pass, and return a `Result` for each `Progress` that had something to compute."""
        tokens, positions, wanted, slots, parts, results = [], [], [], [], {}, {}
        for b, (progress, indices, count, copies, source, targets) in enumerate(plan.jobs):
            self.model.copy(copies)
            progress.slot = progress.slot if source is None else source
            start = progress.computed = max(progress.computed, indices.start)  # after any hit
            count = min(count, indices.stop - start)
            if progress.has_stopped or not count:  # it ended in the pass before this one
                continue
            known = progress.tokens[start : start + count]
            drafts = (
                prompt_lookup(progress.tokens, count - len(known)) if count > len(known) else []
            )
            new = known + drafts
            wanted += range(len(tokens) + len(known) - 1, len(tokens) + len(new))
            tokens += new
            positions += range(start, start + len(new))
            parts[b] = slice(start - indices.start, start - indices.start + len(new))
            slots.append(StateSlots(len(new), progress.slot, targets[: 1 + len(drafts)]))
            results[progress] = Result(known, drafts, [], targets)
        if tokens:
            tables = {
                window: DeviceTable(table, parts, self.page_size, self.device)
                for window, table in plan.tables.items()
            }
            chosen = (
                self.model.forward(tokens, positions, tables, slots, wanted).argmax(-1).tolist()
            )
            for progress, result in results.items():
                self.verify(progress, result, chosen)
                if result.slots:
                    progress.slot = result.slots[len(result.sampled[:-1])]
                chosen = chosen[len(result.drafts) + 1 :]
        return results

    def verify(self, progress, result, chosen):
        """Accept drafts for as long as each is the token that the model chose in its place."""
        progress.computed += len(result.known)
        if progress.computed < len(progress.tokens):
            return
        for token, draft in zip(chosen, [*result.drafts, None], strict=False):
            result.sampled.append(token)
            progress.tokens.append(token)
            progress.has_stopped = token in self.stop_tokens
            if progress.has_stopped or token != draft:
                return
            progress.computed += 1


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    answer: list[int] = field(default_factory=list)
    error: kv.CacheFullError | None = None
    """Set if the request outgrew the cache even with no other running."""
    seq: kv.Sequence | None = None
    progress: Progress | None = None
    in_flight: int = 0
    """The most tokens that the pass in flight may compute for it."""
    slots_in_flight: list[int] = field(default_factory=list)

    @property
    def tokens(self):
        return self.prompt + self.answer


class Engine:
    """The scheduler: continuous batching, one pass ahead of the worker."""

    def __init__(
        self, model, capacity, page_size=16, max_running=16, max_batch=256, drafts=4, **store
    ):
        """`store` has any of the cache's `model_id`, `store`, `store_limit` and `store_timeout`."""
        if drafts < 0:
            raise ValueError(f"drafts must be 0 or more, not {drafts}")
        layers = kv.layers_from_config(model.config)
        self.has_state = any(isinstance(layer, kv.Recurrent) for layer in layers)
        self.cache = kv.Cache(
            layers,
            capacity,
            k=FORMATS[model.dtype],
            v=FORMATS[model.dtype],
            tensors="external",
            transfer=Transfer(self),
            page_size=page_size,
            sequences=max_running,
            max_batch=2 * max_batch,  # two passes hold cells at once
            checkpoints=8 + self.has_state * max_running * (1 + 2 * drafts),  # and slots
            **store,
        )
        self.worker = Worker(model, self.cache, page_size)
        self.thread = ThreadPoolExecutor(1)  # with one thread, passes run in order
        self.last_pass = None  # the future results of the pass in flight
        self.newest_pass = None  # the same, but kept after an error, when it may still be running
        self.max_running, self.max_batch, self.drafts = max_running, max_batch, drafts
        self.layer_by_window = {
            layer.window: n for n, layer in enumerate(layers) if isinstance(layer, kv.Attention)
        }
        self.waiting, self.running = collections.deque(), []  # each has the oldest first
        self.admitting = True
        self.preemptions = self.computed_tokens = self.drafted_tokens = self.accepted_drafts = 0

    def generate(self, prompts, max_tokens):
        requests = [Request(list(prompt), max_tokens) for prompt in prompts]
        if max_tokens < 1 or not all(request.prompt for request in requests):
            raise ValueError("each prompt needs a token, and max_tokens must be at least 1")
        self.waiting.extend(requests)
        while self.waiting or self.running:
            self.step()
        return requests

    def step(self):
        """Plan a pass and queue it. Only then wait for the pass before it, and commit that."""
        try:
            jobs = self.schedule()
            next_pass = self.thread.submit(self.worker.forward, self.plan(jobs)) if jobs else None
            self.newest_pass = next_pass or self.newest_pass
            if self.last_pass:
                self.commit(self.last_pass.result())
            self.last_pass = next_pass
            for request in self.running:
                request.in_flight = jobs[request].count if request in jobs else 0
                request.slots_in_flight = jobs[request].slots if request in jobs else []
        except BaseException:  # a pass may be half written, so go back to what is committed
            self.last_pass = None
            while self.running:
                self.waiting.appendleft(self.retire(self.running[-1]))
            raise

    def schedule(self):
        """A job for each request that has work and room, oldest first, within the pass's budget."""
        jobs, budget, turn = {}, self.max_batch, 0
        while budget and (turn < len(self.running) or self.admit()):
            request = self.running[turn]
            if not request.in_flight:
                request.seq.catch_up()  # take over what others have computed of its prompt
            can_wait = any(self.is_computing(older, request) for older in self.running[:turn])
            if not can_wait and (job := self.find_room(request, budget)):
                jobs[request] = job
                budget -= job.count
            if request in self.running:  # it was neither preempted nor refused
                turn += 1
        return jobs

    def admit(self):
        """Begin the first waiting request, if all of its prompt would fit."""
        if not (self.waiting and self.admitting and len(self.running) < self.max_running):
            return False
        request = self.waiting[0]
        if self.running and not self.cache.admits(request.tokens):
            return False
        request.seq = self.cache.begin(request.tokens)
        request.in_flight, request.slots_in_flight = 0, []
        request.progress = Progress(request.tokens)
        self.running.append(self.waiting.popleft())
        return True

    def is_computing(self, other, request):
        """Whether `other` computes the request's next prompt token. It can then catch up later."""
        done = len(request.seq)
        return (
            not request.in_flight
            and done < len(request.prompt) - 1
            and 0 <= done - len(other.seq) < other.seq.reserved
            and other.tokens[: done + 1] == request.prompt[: done + 1]
        )

    def find_room(self, request, budget):
        """Reserve a request's next job. Its drafts give way first, and then younger requests."""
        fair_share = max(self.max_batch // len(self.running), 1)
        drafts = min(self.drafts, fair_share - 1)
        while request in self.running:
            try:
                return self.reserve(request, budget, drafts)
            except kv.CacheFullError as error:
                if drafts:
                    drafts = 0
                elif len(self.running) > 1:  # what the youngest has committed stays cached
                    self.waiting.appendleft(self.retire(self.running[-1]))
                    self.admitting = False  # until one finishes, or it would come straight back
                    self.preemptions += 1
                elif request.in_flight:  # that pass may end it, or leave cells unused
                    break
                else:
                    self.retire(request).error = error
        return None

    def reserve(self, request, budget, drafts):
        """Hold cells for a request's next job, wherever the pass in flight turns out to end."""
        seq, known = request.seq, len(request.tokens)
        latest = len(seq) + request.in_flight  # where the job starts if every draft is accepted
        earliest = min(latest, known)  # and if none is
        count = min(max(known - latest, 1) + drafts, budget)
        if self.has_state:  # a state is kept only where a pass ends, so end where the cache asks
            ends = itertools.accumulate(map(len, seq.chunks(known)), initial=len(seq))
            count = min(count, next((end - latest for end in ends if end > latest), count))
        end = len(request.prompt) + request.max_tokens - 1  # the last token needs no row
        if not (indices := range(earliest, min(latest + count, end))):
            return None
        states = len(request.slots_in_flight) + 1 + drafts if self.has_state else 0
        copies = seq.reserve(indices.stop - len(seq), states=states)
        source, reserved = seq.slots() if self.has_state else (-1, [])
        slots = [int(slot) for slot in reserved if slot not in request.slots_in_flight]
        source = None if request.in_flight else source
        return Job(request.progress, indices, min(count, len(indices)), copies, source, slots)

    def plan(self, jobs):
        batch = {request.seq: job.indices for request, job in jobs.items()}
        tables = {window: self.cache.table(n, batch) for window, n in self.layer_by_window.items()}
        return Plan(list(jobs.values()), tables)

    def commit(self, results):
        """Name the tokens that a pass computed. A rejected draft's cell just stays reserved."""
        for known, drafts, sampled, _ in results.values():
            self.computed_tokens += len(known) + len(drafts)
            self.drafted_tokens += len(drafts)
            self.accepted_drafts += len(sampled[:-1])
        for request in [each for each in self.running if each.progress in results]:
            known, _, sampled, slots = results[request.progress]
            states = {request.seq: slots[len(sampled[:-1])]} if slots else None
            self.cache.commit({request.seq: known + sampled[:-1]}, states=states)
            request.answer += sampled
            has_stopped = sampled and sampled[-1] in self.worker.stop_tokens
            if has_stopped or len(request.answer) == request.max_tokens:
                self.retire(request)

    def retire(self, request):
        """A queued pass may still write in its cells, but does so before their next owner's."""
        self.running.remove(request)
        request.seq.release()
        self.admitting = True
        return request


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-tokens", type=int, default=40)
    parser.add_argument("--store", help="a folder or a redis:// URL that keeps prefixes")
    parser.add_argument("--model-id", help="for a store: a name that changes when the weights do")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in arguments.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    store = {"store": arguments.store, "model_id": arguments.model_id}
    engine = Engine(model.to(arguments.device), capacity=4096, **store)
    for request in engine.generate(prompts, arguments.max_tokens):
        print(request.error or tokenizer.decode(request.answer, skip_special_tokens=True))
    reused = engine.cache.stats().reused_tokens
    print(f"Computed {engine.computed_tokens:,} tokens, and reused {reused:,}.")
    print(f"Accepted {engine.accepted_drafts:,} of {engine.drafted_tokens:,} draft tokens.")


if __name__ == "__main__":
    main()
