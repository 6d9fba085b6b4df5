"""The glue's events, through vLLM's own encoding. test_vllm.py runs them beside cases.py."""

from collections import Counter

import msgspec
import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm.lora.request import LoRARequest

import kvcache as kv
from tests.integration.vllm_engine.engine import FULL, PAGE, WINDOW, Engine, Settings
from tests.integration.vllm_engine.traffic import Chats
from tests.mirror import Mirror

pytestmark = pytest.mark.integration

ENABLED = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


def published(settings, is_glued=True):
    """An engine, and the list into which its events are decoded."""
    engine = Engine(settings, settings.cache(events=True) if is_glued else None, ENABLED)
    events, decoder = [], msgspec.msgpack.Decoder(KVEventBatch)
    engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(
        decoder.decode(msgspec.msgpack.encode(batch)).events
    )
    return engine, events


def test_a_router_that_decodes_the_events_knows_what_is_cached():
    engine, events = published(Settings((WINDOW, FULL), capacity=640, drafts=3, lookahead=3))
    chats = Chats(count=4, turns=2, answer=(20, 40))
    chats.serve(engine)
    assert engine.scheduler.reset_prefix_cache()
    chats.serve(engine)
    prompts = [list(range(first, first + 200)) for first in range(5)]
    for prompt in prompts:
        engine.hit(prompt)
    mirror = Mirror(PAGE)
    for event in events:
        if isinstance(event, BlockStored):
            assert (event.group_idx, event.block_size) == (1, PAGE)
            mirror.store(event.block_hashes, event.parent_block_hash, event.token_ids, None)
        elif isinstance(event, BlockRemoved):
            mirror.remove(event.block_hashes)
        else:
            mirror.clear()
    assert len(Counter(map(type, events))) == 3
    known = [len(mirror.match(prompt)) for prompt in prompts]
    cached = [engine.cache.peek([*p, 0], salt=repr((None, [], None))).matched for p in prompts]
    assert known == [length // PAGE for length in cached]
    assert (known[0], known[-1]) == (0, 200 // PAGE)


@pytest.mark.parametrize("lora", [None, LoRARequest("law", 3, "/law")])
def test_an_event_equals_vllms_own_but_for_its_hashes(lora):
    seen = []
    for is_glued in True, False:
        engine, events = published(Settings(), is_glued)
        engine.hit(range(40), lora_request=lora)
        (event,) = events
        assert [type(each) for each in event.block_hashes] == [int, int]
        extra_keys = event.extra_keys or [None, None]  # two ways to say that there are none
        seen.append(msgspec.structs.replace(event, block_hashes=[], extra_keys=extra_keys))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [(Settings((WINDOW,)), "full attention"), (Settings(drafts=2, eagle=True), "EAGLE")],
)
def test_events_that_would_mislead_a_router_are_refused(settings, named):
    with pytest.raises(kv.UnsupportedError, match=named):
        published(settings)
