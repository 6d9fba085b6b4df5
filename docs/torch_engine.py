"""A small inference engine in PyTorch that owns its paged tensors. kvcache keeps only the books.

    python docs/torch_engine.py "Why is the sky blue?" "Name a colour." --device cpu

It borrows the weights of a transformers Llama, Mistral or Qwen2, and none of its caching.

The scheduler (`Engine`) plans each pass while the `Worker` runs the last one on its own thread. So
it knows neither that pass's tokens nor how many of its drafts will be accepted. It reserves cells
for every outcome, the worker uses those that it needs, and the scheduler commits them afterwards.
"""

import argparse
import collections
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvcache as kv


class PagedModel:
    """The model, with its keys and values. It learns where they go from each pass's tables."""

    def __init__(self, model, cache):
        if model.config.model_type not in ("llama", "mistral", "qwen2"):
            raise ValueError(f"this engine cannot run a {model.config.model_type} model")
        self.model, self.layers, self.pools = model, cache.layers, cache.stats().pools
        self.keys, self.values = {}, {}
        for pool in self.pools:
            for number in pool.layers:
                shape = pool.size, cache.layers[number].kv_heads, cache.layers[number].head_dim
                self.keys[number] = torch.zeros(shape, dtype=model.dtype, device=model.device)
                self.values[number] = torch.zeros_like(self.keys[number])

    def copy(self, copies):
        """Make the copies that `reserve` asked for, of a page that a sequence shared."""
        for pool, cells in zip(self.pools, copies, strict=True):
            if len(cells):
                source, target = torch.tensor(cells.T, dtype=torch.long, device=self.model.device)
                for number in pool.layers:
                    for stored in (self.keys[number], self.values[number]):
                        stored[target] = stored[source]

    def forward(self, tokens, positions, tables, wanted):
        """The logits after the tokens numbered in `wanted`. There is a table for each window."""
        decoder, device = self.model.model, self.model.device
        x = decoder.embed_tokens(torch.tensor(tokens, device=device))
        angles = decoder.rotary_emb(x, torch.tensor(positions, device=device)[None])
        cos, sin = (each[0] for each in angles)
        for number, block in enumerate(decoder.layers):
            attention, normed = block.self_attn, block.input_layernorm(x)
            q, k, v = (
                project(normed).view(len(x), -1, attention.head_dim)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            table = tables[self.layers[number].window]
            keys, values = self.keys[number], self.values[number]
            keys[table.slots], values[table.slots] = k, v
            x = x + attention.o_proj(table.attend(q, keys, values).flatten(1))
            x = x + block.mlp(block.post_attention_layernorm(x))
        return self.model.lm_head(decoder.norm(x[wanted]))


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
    has_stopped: bool = False


class Job(NamedTuple):
    """Compute a request's next `count` tokens or fewer, which lie somewhere in `indices`."""

    progress: Progress
    indices: range
    count: int
    copies: tuple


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
        tokens, positions, wanted, parts, results = [], [], [], {}, {}
        for b, (progress, indices, count, copies) in enumerate(plan.jobs):
            self.model.copy(copies)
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
            results[progress] = Result(known, drafts, sampled=[])
        if tokens:
            tables = {
                window: DeviceTable(table, parts, self.page_size, self.device)
                for window, table in plan.tables.items()
            }
            chosen = self.model.forward(tokens, positions, tables, wanted).argmax(-1).tolist()
            for progress, result in results.items():
                self.verify(progress, result, chosen)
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

    @property
    def tokens(self):
        return self.prompt + self.answer


class Engine:
    """The scheduler: continuous batching, one pass ahead of the worker."""

    def __init__(self, model, capacity, page_size=16, max_running=16, max_batch=256, drafts=4):
        if drafts < 0:
            raise ValueError(f"drafts must be 0 or more, not {drafts}")
        self.cache = kv.Cache(
            kv.layers_from_config(model.config),
            capacity,
            tensors="external",
            page_size=page_size,
            sequences=max_running,
            max_batch=2 * max_batch,  # two passes hold cells at once
        )
        self.worker = Worker(model, self.cache, page_size)
        self.thread = ThreadPoolExecutor(1)  # with one thread, passes run in order
        self.last_pass = None  # the future results of the pass in flight
        self.max_running, self.max_batch, self.drafts = max_running, max_batch, drafts
        self.layer_by_window = {layer.window: n for n, layer in enumerate(self.cache.layers)}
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
            if self.last_pass:
                self.commit(self.last_pass.result())
            self.last_pass = next_pass
            for request in self.running:
                request.in_flight = jobs[request].count if request in jobs else 0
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
        request.seq, request.in_flight = self.cache.begin(request.tokens), 0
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
        end = len(request.prompt) + request.max_tokens - 1  # the last token needs no row
        if not (indices := range(earliest, min(latest + count, end))):
            return None
        copies = seq.reserve(indices.stop - len(seq))
        return Job(request.progress, indices, min(count, len(indices)), copies)

    def plan(self, jobs):
        batch = {request.seq: job.indices for request, job in jobs.items()}
        tables = {window: self.cache.table(n, batch) for window, n in self.layer_by_window.items()}
        return Plan(list(jobs.values()), tables)

    def commit(self, results):
        """Name the tokens that a pass computed. A rejected draft's cell just stays reserved."""
        for known, drafts, sampled in results.values():
            self.computed_tokens += len(known) + len(drafts)
            self.drafted_tokens += len(drafts)
            self.accepted_drafts += len(sampled[:-1])
        for request in [each for each in self.running if each.progress in results]:
            known, _, sampled = results[request.progress]
            self.cache.commit({request.seq: known + sampled[:-1]})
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
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in arguments.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    engine = Engine(model.to(arguments.device), capacity=4096)
    for request in engine.generate(prompts, arguments.max_tokens):
        print(request.error or tokenizer.decode(request.answer, skip_special_tokens=True))
    reused = engine.cache.stats().reused_tokens
    print(f"Computed {engine.computed_tokens:,} tokens, and reused {reused:,}.")
    print(f"Accepted {engine.accepted_drafts:,} of {engine.drafted_tokens:,} draft tokens.")


if __name__ == "__main__":
    main()
