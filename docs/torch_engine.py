"""A small inference engine in PyTorch that owns its paged tensors. kvcache keeps only the books.

    python docs/torch_engine.py "Why is the sky blue?" "Name a colour." --device cpu

It borrows the weights of a transformers Llama, Mistral or Qwen2, and none of its caching.
"""

import argparse
import collections
from dataclasses import dataclass, field

import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvcache as kv


class PagedModel:
    """The worker. It has the keys and values, and learns where they go from each step's tables."""

    def __init__(self, model, cache, page_size):
        if model.config.model_type not in ("llama", "mistral", "qwen2"):
            raise ValueError(f"this engine cannot run a {model.config.model_type} model")
        self.model, self.page_size = model, page_size
        self.keys, self.values = {}, {}
        for pool in cache.stats().pools:
            for number in pool.layers:
                shape = pool.size, cache.layers[number].kv_heads, cache.layers[number].head_dim
                self.keys[number] = torch.zeros(shape, dtype=model.dtype, device=model.device)
                self.values[number] = torch.zeros_like(self.keys[number])

    @torch.no_grad()
    def forward(self, step):
        """The logits after each sequence's last token in the step."""
        decoder, device = self.model.model, self.model.device
        x = decoder.embed_tokens(torch.tensor(step.tokens, device=device))
        angles = decoder.rotary_emb(x, torch.tensor(step.positions, device=device)[None])
        cos, sin = (each[0] for each in angles)
        on_device = {}  # layers share tables, so each is copied to the device once
        for number, block in enumerate(decoder.layers):
            table = step.table(number)
            if table not in on_device:
                on_device[table] = DeviceTable(table, self.page_size, device)
            attention, normed = block.self_attn, block.input_layernorm(x)
            q, k, v = (
                project(normed).view(len(x), -1, attention.head_dim)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            keys, values = self.keys[number], self.values[number]
            on_device[table].write(keys, k)
            on_device[table].write(values, v)
            x = x + attention.o_proj(on_device[table].attend(q, keys, values).flatten(1))
            x = x + block.mlp(block.post_attention_layernorm(x))
        return self.model.lm_head(decoder.norm(x[(table.query_starts[1:] - 1).tolist()]))


class DeviceTable:
    """Paged attention, the plain way. A real engine gives the same arrays to a fused kernel."""

    def __init__(self, table, page_size, device):
        self.copies, self.slots, pages, visible = (
            torch.tensor(array, dtype=torch.long, device=device)
            for array in (table.copies, table.slots, table.pages, table.visible)
        )
        self.sequences = []  # for each: its part of the step's tokens, its cells and its mask
        for b, length in enumerate(table.lengths.tolist()):
            own = slice(*table.query_starts[b : b + 2].tolist())
            rows = torch.arange(table.visible[0, own.start].item(), length, device=device)
            cells = pages[b, rows // page_size] * page_size + rows % page_size
            first, stop = visible[:, own, None]
            self.sequences.append((own, cells, (first <= rows) & (rows < stop)))

    def write(self, stored, new):
        stored[self.copies[:, 1]] = stored[self.copies[:, 0]]  # a shared page is copied first
        stored[self.slots] = new

    def attend(self, q, keys, values):
        out = torch.empty_like(q)
        for own, cells, mask in self.sequences:
            by_head = (each.transpose(0, 1)[None] for each in (q[own], keys[cells], values[cells]))
            out[own] = torch.nn.functional.scaled_dot_product_attention(
                *by_head, attn_mask=mask, enable_gqa=True
            )[0].transpose(0, 1)
        return out


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    answer: list[int] = field(default_factory=list)
    error: kv.CacheFullError | None = None
    """Set if the request outgrew the cache even with no other running."""
    seq: kv.Sequence | None = None

    @property
    def tokens(self):
        return self.prompt + self.answer


class Engine:
    """The scheduler: continuous batching, with greedy sampling."""

    def __init__(self, model, capacity, page_size=16, max_running=16, max_batch=256):
        self.cache = kv.Cache(
            kv.layers_from_config(model.config),
            capacity,
            tensors="external",
            page_size=page_size,
            sequences=max_running,
            max_batch=max_batch,
        )
        self.worker = PagedModel(model, self.cache, page_size)
        self.max_running, self.max_batch = max_running, max_batch
        ends = model.generation_config.eos_token_id
        self.stop_tokens = ends if isinstance(ends, list) else [ends]
        self.waiting, self.running = collections.deque(), []  # each has the oldest first
        self.admitting = True
        self.preemptions = self.computed_tokens = 0

    def generate(self, prompts, max_tokens):
        requests = [Request(list(prompt), max_tokens) for prompt in prompts]
        if max_tokens < 1 or not all(request.prompt for request in requests):
            raise ValueError("each prompt needs a token, and max_tokens must be at least 1")
        self.waiting.extend(requests)
        while self.waiting or self.running:
            self.step()
        return requests

    def step(self):
        self.admit()
        batch = self.schedule()
        # Out of room: the youngest request waits again. What it has computed stays cached.
        while len(self.running) > 1 and not self.fits(batch):
            batch.pop(self.running[-1], None)
            self.waiting.appendleft(self.retire(self.running[-1]))
            self.admitting = False  # until one finishes, or it would come straight back
            self.preemptions += 1
        try:
            with self.cache.step({request.seq: new for request, new in batch.items()}) as step:
                chosen = self.worker.forward(step).argmax(-1).tolist()
        except kv.CacheFullError as error:
            self.retire(self.running[0]).error = error
            return
        self.computed_tokens += len(step.tokens)
        for request, token in zip(batch, chosen, strict=True):
            if len(request.seq) == len(request.tokens):  # its prompt is finished
                request.answer.append(token)
                if token in self.stop_tokens or len(request.answer) == request.max_tokens:
                    self.retire(request)

    def admit(self):
        """Begin waiting requests, while the prompts that have begun would all fit."""
        room = min(pool.free + pool.cached for pool in self.cache.stats().pools)
        room -= sum(len(request.tokens) - len(request.seq) for request in self.running)
        while self.waiting and self.admitting and len(self.running) < self.max_running:
            tokens = self.waiting[0].tokens
            room -= len(tokens) - self.cache.peek(tokens).length
            if room < 0 and self.running:
                return
            self.running.append(self.waiting.popleft())
            self.running[-1].seq = self.cache.begin(tokens)

    def schedule(self):
        """The next tokens of each running request, oldest first, within the step's budget."""
        batch, budget = {}, self.max_batch
        for request in self.running:
            request.seq.catch_up()  # take over what others have computed of its prompt
            if budget and not self.is_being_computed(request, batch):
                batch[request] = next(request.seq.chunks(budget), request.answer[-1:])
                budget -= len(batch[request])
        return batch

    def is_being_computed(self, request, batch):
        """Whether another in the batch computes its next prompt token. It can catch up later."""
        done = len(request.seq)
        return done < len(request.prompt) - 1 and any(
            len(other.seq) <= done < len(other.seq) + len(new)
            and other.tokens[: done + 1] == request.prompt[: done + 1]
            for other, new in batch.items()
        )

    def fits(self, batch):
        return self.cache.fits({request.seq: len(new) for request, new in batch.items()})

    def retire(self, request):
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


if __name__ == "__main__":
    main()
