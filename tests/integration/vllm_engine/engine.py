"""The glue at a server's sizes, for tests that choose each request and count what is computed."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from functools import reduce

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

import kvcache as kv
from kvcache.conformance import Oracle, Setup
from kvcache.conformance.adapters.vllm_scheduler import VllmScheduler
from kvcache.conformance.schedulers import requests
from tests.integration.vllm_engine.glue import Glue

VOCABULARY, PAGE = 256, 16
FULL, WINDOW = kv.Attention(1, 8), kv.Attention(1, 8, window=40)


@dataclass(frozen=True)
class Settings:
    layers: tuple = (FULL,)
    capacity: int = 64_000
    sequences: int = 8
    checkpoints: int = 32
    budget: int = 128
    """Tokens in a pass."""
    asynchronous: bool = True
    stages: int = 1
    drafts: int = 0
    lookahead: int = 0
    eagle: bool = False
    policy: str = "fcfs"
    seed: int = 0

    def cache(self, **changes):
        settings = {
            "tensors": "external",
            "page_size": PAGE,
            "sequences": self.sequences,
            "checkpoints": self.checkpoints,
            "max_batch": self.budget,
        }
        return kv.Cache(self.layers, self.capacity, **settings | changes)

    def setup(self):
        """Its capacity sets only the longest request."""
        sizes = {"block_size": PAGE, "sequences": self.sequences, "max_batch": self.budget}
        return Setup(
            self.layers, 6144, **sizes, options={"overlap": self.asynchronous, **vars(self)}
        )


class Engine(Glue):
    """Runs on `cache`, or without one on vLLM's own manager, with as many blocks.

    `config` has changes to vLLM's, by dotted name. A wrong read or answer fails at once.
    """

    def __init__(self, settings, cache=None, config=None):
        self.settings, self.is_glued, self._changes = settings, cache is not None, config or {}
        setup = settings.setup()
        super().__init__(setup, Oracle(setup, self.streams), cache or settings.cache())
        self.counts, self.hits, self.unfinished = Counter(), {}, []
        self._numbers = itertools.count()
        self._allocated = set()  # the requests that have blocks for the pass being planned
        self._watch_preemptions()

    def vllm_config(self):
        config = super().vllm_config()
        for setting, value in self._changes.items():
            *path, name = setting.split(".")
            setattr(reduce(getattr, path, config), name, value)
        return config

    def scheduler_class(self):
        return (Glue if self.is_glued else VllmScheduler).scheduler_class(self)

    def build_scheduler(self, config, layout):
        return super().build_scheduler(config, layout, collect_stats=True)

    def submit(self, prompt, length, sampling=None, **options):
        number, prompt = next(self._numbers), list(prompt)
        parameters = SamplingParams(max_tokens=length, ignore_eos=True, **sampling or {})
        request = Request(
            str(number),
            prompt,
            parameters,
            None,
            arrival_time=number,
            block_hasher=self.hasher,
            **options,
        )
        self.scheduler.add_request(request)
        places = ((item.mm_position, item.identifier) for item in request.mm_features)
        identity = {
            "salt": request.cache_salt,
            "adapter": request.lora_request and request.lora_request.lora_path,
            "media": [(at.offset, at.offset + at.length, name) for at, name in places],
        }
        answer = random.Random(repr(prompt)).choices(range(VOCABULARY), k=length)
        known = self.oracle.requests[number] = requests.Request(number, prompt, answer, identity)
        known.oldest_weights = self.oracle.streams.weights
        self.unfinished.append(request)
        return request

    def cancel(self, request):
        self.counts["cancels in flight"] += request.num_in_flight_tokens > 0
        super().cancel(request.request_id)

    def change_weights(self):
        """From now on, not even a running request may read an old row."""
        self.oracle.streams.weights += 1
        for request in self.oracle.requests.values():
            request.oldest_weights = self.oracle.streams.weights

    def step(self):
        """Plan a pass, and collect the oldest if it is due. Returns the requests that ended."""
        self._allocated.clear()
        self.launch(plan := self.scheduler.schedule())
        self._count(plan)
        if self.must_collect:
            self.collect()
        assert not self.oracle.problem
        ended = [request for request in self.unfinished if request.is_finished()]
        for request in ended:
            self.unfinished.remove(request)
            assert not any(self.oracle.requests[int(request.request_id)].faults.values())
            self.counts["answers"] += 1
        return ended

    def finish(self):
        while self.unfinished:
            self.step()

    def hit(self, prompt, **options):
        """Serve a request to its end, and return how many of its tokens were reused."""
        request = self.submit(prompt, 4, **options)
        self.finish()
        return self.hits[request.request_id]

    def _count(self, plan):
        self.counts["passes"] += 1
        assert self.counts["passes"] < 10_000, "the scheduler is stuck"
        busy = sum(bool(each.num_scheduled_tokens) for each, _, _ in self.in_flight)
        self.counts["full pipelines"] += busy == self.depth
        self.counts["computed"] += plan.total_num_scheduled_tokens
        for new in plan.scheduled_new_reqs:
            self.hits.setdefault(new.req_id, new.num_computed_tokens)
            self.counts["reused"] += new.num_computed_tokens
        if copies := plan.kv_cache_block_copies:
            sources, targets = zip(*copies, strict=True)
            assert not {*sources} & {*targets}, "vLLM makes a pass's copies all at once"
            self.counts["copies"] += len(copies)

    def _watch_preemptions(self):
        """Count them, and those of requests that had been given blocks for the same pass."""
        scheduler, manager = self.scheduler, self.scheduler.kv_cache_manager
        allocate, preempt = manager.allocate_slots, scheduler._preempt_request

        def allocate_slots(request, *args, **kwargs):
            if (blocks := allocate(request, *args, **kwargs)) is not None:
                self._allocated.add(request)
            return blocks

        def preempt_request(request, *args, **kwargs):
            self.counts["preemptions"] += 1
            self.counts["preemptions in flight"] += request.num_in_flight_tokens > 0
            self.counts["preemptions from the same pass"] += request in self._allocated
            preempt(request, *args, **kwargs)

        manager.allocate_slots, scheduler._preempt_request = allocate_slots, preempt_request
