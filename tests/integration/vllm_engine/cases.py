"""The tests of docs/vllm_glue.py. test_vllm.py runs them in a process that has vLLM."""

import random
from dataclasses import replace

import pytest
import torch
from vllm.config import KVEventsConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.sched.prefix_lm_scheduler import PrefixLMScheduler
from vllm.v1.core.sched.scheduler import Scheduler

import kvcache as kv
from docs import vllm_glue
from kvcache import conformance
from tests.integration.vllm_engine.engine import FULL, PAGE, WINDOW, Engine, Settings
from tests.integration.vllm_engine.glue import Glue, kv_cache_config
from tests.integration.vllm_engine.traffic import COMPARISONS, Chats, compare

pytestmark = pytest.mark.integration

PROMPT = list(range(100))
MODELS = {"full": (FULL,), "full and window": (FULL, WINDOW), "window": (WINDOW,)}
CROWDED = Chats(count=12, turns=3, system=10, message=(3, 40), answer=(30, 90), cancels=0.03)


def crowded(layers, seed, **changes):
    """An engine with far too little room, in the full pool or in the window's."""
    policy = "priority" if seed % 2 else "fcfs"
    settings = Settings(layers, 480, budget=64, stages=2, drafts=3, lookahead=3, policy=policy)
    settings = replace(settings, seed=seed, **changes)
    return Engine(settings, settings.cache(sequences=2, checkpoints=1))


def roomy(**settings):
    return Engine(settings := Settings(**settings), settings.cache())


def assert_right_and_empty(engine):
    assert engine.counts["answers"]
    engine.cache.check()
    assert not any(pool.used for pool in engine.cache.stats().pools)
    assert engine.scheduler.reset_prefix_cache()
    assert all(pool.free == pool.size for pool in engine.cache.stats().pools)


def image(name, offset):
    return MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 20))


@pytest.mark.parametrize(
    ("model", "seed"),
    [(model, seed) for model in MODELS for seed in range(4 if model == "window" else 20)],
)
def test_no_answer_is_wrong_when_everything_happens_at_once(model, seed):
    engine = crowded(MODELS[model], seed, eagle=seed % 4 >= 2)
    assert len(engine.cache.stats().pools) == len(MODELS[model])
    counts = CROWDED.serve(engine)
    assert_right_and_empty(engine)
    assert counts["answers"] == CROWDED.count * CROWDED.turns
    for event in (
        *("full pipelines", "an accepted draft", "a rejected draft"),
        *("cancels in flight", "preemptions in flight", "reused", "copies"),
    ):
        assert (counts + engine.oracle.tally)[event], event


def test_the_oracle_finds_nothing_with_any_layers_on_either_scheduler():
    report = conformance.check(Glue, examples=3 * len(Glue.setups), isolate=False)
    assert not report.findings, report
    assert not [gap for gap in report.not_checked if "never" in gap]


@pytest.mark.parametrize("name", COMPARISONS)
def test_hardly_more_is_computed_than_with_vllms_own_manager(name):
    ours, theirs = compare(name)
    assert ours["answers"] == theirs["answers"]
    assert ours["computed"] <= (1.3 if "window" in name else 1.15) * theirs["computed"]
    assert ours["passes"] <= 1.05 * theirs["passes"]


def test_a_chunk_that_is_planned_and_then_preempted_is_never_reused():
    engine = roomy(capacity=22 * PAGE, budget=64, policy="priority", asynchronous=False)
    engine.scheduler.scheduler_config.long_prefill_token_threshold = 32
    engine.scheduler.adaptive_long_prefill_threshold = False
    prompt = list(range(250))
    victim = engine.submit(prompt, 4, priority=1)
    engine.step()
    engine.submit(range(140, 0, -1), 4, priority=0)
    while not victim.num_preemptions:
        written = victim.num_computed_tokens
        engine.step()
    assert engine.counts["preemptions from the same pass"] == 1
    identity = vllm_glue.Prompt(victim, 0).identity
    assert engine.cache.peek(prompt, **identity).length == written
    engine.finish()
    assert_right_and_empty(engine)


@pytest.mark.parametrize("model", MODELS)
def test_a_cancel_leaves_just_what_the_passes_in_flight_write(model):
    engine = roomy(layers=MODELS[model], stages=2, budget=30)
    request = engine.submit(PROMPT, 4)
    engine.step()
    engine.step()
    assert request.num_in_flight_tokens == 60
    engine.cancel(request)
    assert engine.hit(PROMPT) == 60
    assert_right_and_empty(engine)


def test_a_request_that_waits_for_a_shared_prefix_holds_up_no_other():
    engine = roomy(budget=1024)
    for prompt in (PROMPT, [*PROMPT, 1], PROMPT[::-1]):
        engine.submit(prompt, 4)
    engine.step()
    assert engine.hits == {"0": 0, "2": 0}
    engine.step()
    assert engine.hits["1"] == 100


@pytest.mark.parametrize("budget", [64, 1024])
def test_a_window_is_kept_where_the_waiting_prompts_part(budget):
    engine = roomy(layers=(FULL, WINDOW), budget=budget)
    for ending in (200, 201, 202):
        engine.submit(PROMPT + [ending] * 150, 4)
    engine.finish()
    assert engine.hits == {"0": 0, "1": 100, "2": 100}
    assert_right_and_empty(engine)


@pytest.mark.parametrize("eagle", [False, True])
@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "b"}, 0),
        ({"cache_salt": "a"}, {}, 0),
        ({"lora_request": LoRARequest("a", 1, "/a")}, {}, 0),
        (
            {"lora_request": LoRARequest("a", 1, "/a")},
            {"lora_request": LoRARequest("a", 1, "/b")},
            0,
        ),
        ({"mm_features": [image("a", 0)]}, {"mm_features": [image("b", 0)]}, 0),
        ({"mm_features": [image("a", 32)]}, {"mm_features": [image("b", 32)]}, 32),
        ({"mm_features": [image("a", 32)]}, {"mm_features": [image("a", 33)]}, 32),
        (
            {"mm_features": [image("a", 32), image("b", 32)]},
            {"mm_features": [image("c", 32), image("b", 32)]},
            32,
        ),
    ],
)
def test_equal_tokens_that_mean_something_else_are_not_a_hit(one, other, shared, eagle):
    engine = roomy(eagle=eagle)
    assert engine.hit(PROMPT, **one) == 0
    assert engine.hit(PROMPT, **other) == max(shared - eagle, 0)
    assert engine.hit(PROMPT, **one) == engine.hit(PROMPT, **other) == 99 - eagle
    assert_right_and_empty(engine)


@pytest.mark.parametrize("parting", [1, 31, 32, 33])
def test_a_drafters_row_is_reused_only_before_the_same_next_token(parting):
    engine = roomy(eagle=True, drafts=2, lookahead=2)
    branch = PROMPT[:parting] + [200] * 50
    assert [engine.hit(each) for each in (PROMPT, branch, branch, PROMPT, [0], [0])] == [
        *(0, parting - 1, len(branch) - 2, 98, 0, 0)
    ]
    assert engine.hit([7, *PROMPT[1:]]) == 0
    assert_right_and_empty(engine)


def test_prompts_that_branch_everywhere_get_their_own_drafters_rows():
    engine, chance = (
        roomy(layers=(FULL, WINDOW), eagle=True, drafts=2, lookahead=2),
        random.Random(0),
    )
    for _ in range(150):
        engine.submit(chance.choices([0, 1], [30, 1], k=chance.randint(1, 70)), 3)
        engine.step()
    engine.finish()
    assert engine.counts["reused"] > 2000
    assert_right_and_empty(engine)


def test_tokens_whose_logprobs_are_wanted_are_computed():
    engine = roomy()
    engine.hit(PROMPT)
    assert engine.hit(PROMPT, sampling={"prompt_logprobs": 1}) == 0
    assert engine.hit(PROMPT, sampling={"skip_reading_prefix_cache": True}) == 0
    scored = {"prompt_logprob_token_ids": [5], "prompt_logprob_start": 37}
    assert engine.hit(PROMPT, sampling=scored | {"skip_reading_prefix_cache": False}) == 37
    assert_right_and_empty(engine)


@pytest.mark.parametrize("off_in", ["vLLM", "the cache"])
def test_without_prefix_caching_nothing_is_reused_and_nobody_waits(off_in):
    settings = Settings(budget=1024)
    config = {"cache_config.enable_prefix_caching": off_in != "vLLM"}
    engine = Engine(settings, settings.cache(prefix_caching=off_in != "the cache"), config)
    engine.submit(PROMPT, 4)
    engine.submit(PROMPT, 4)
    engine.step()
    assert engine.hits == {"0": 0, "1": 0}
    assert engine.hit(PROMPT) == 0
    assert_right_and_empty(engine)


@pytest.mark.parametrize("model", MODELS)
def test_after_a_reset_no_row_of_the_old_weights_is_read(model):
    engine = roomy(layers=MODELS[model], drafts=3, lookahead=3)
    engine.hit(PROMPT)
    engine.submit([*PROMPT, 1], 40)
    for _ in range(4):
        engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.change_weights()
    engine.finish()
    assert engine.scheduler.reset_prefix_cache()
    engine.change_weights()
    assert engine.hit(PROMPT) == 0
    assert_right_and_empty(engine)


def test_both_sides_count_only_the_hits_that_were_served():
    engine = crowded((FULL,), 0)
    counts = CROWDED.serve(engine)
    assert engine.cache.stats().reused_tokens == counts["reused"]
    engine = roomy(capacity=10 * PAGE)
    engine.hit(PROMPT)
    engine.submit(PROMPT, 4)
    engine.scheduler.schedule()
    stats = engine.scheduler.make_stats()
    assert (stats.prefix_cache_stats.hits, stats.kv_cache_usage) == (99, 0.7)


@pytest.mark.parametrize(("prompt", "answer"), [(200, 1), (100, 100)])
def test_a_request_that_can_never_fit_is_an_error_and_not_a_hang(prompt, answer):
    engine = roomy(capacity=10 * PAGE)
    engine.submit(range(prompt), answer)
    with pytest.raises(kv.CacheFullError, match=r"request 0 .* raise its capacity"):
        engine.finish()


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("num_hash_lookahead_tokens", 2, "more than one token ahead"),
        ("num_prefill_lookahead_tokens", 3, "more than one token ahead"),
        ("model_config.is_diffusion", True, "diffusion"),
        ("scheduler_config.watermark", 0.1, "watermark"),
        ("parallel_config.enable_fault_tolerance", True, "fault tolerance"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        (
            "kv_events_config",
            KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
            "events",
        ),
    ],
)
def test_a_feature_that_is_not_served_is_refused_by_name(setting, value, named):
    with pytest.raises(kv.UnsupportedError, match=named):
        Engine(Settings(), Settings().cache(), {setting: value})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"resumable": True}, "streaming"),
        ({"prompt_embeds": torch.zeros(100, 8)}, "embeddings"),
        ({"lora_request": LoRARequest("a", 1, "/a", load_inplace=True)}, "reloaded"),
    ],
)
def test_a_request_that_is_not_served_is_refused_and_changes_nothing(options, named):
    engine = roomy()
    with pytest.raises(kv.UnsupportedError, match=named):
        engine.submit(PROMPT, 4, **options)
    assert not engine.scheduler.has_requests()


@pytest.mark.parametrize(
    ("layers", "changes", "message"),
    [
        ((FULL,), {}, "each of vLLM's KV cache groups"),
        ((WINDOW, FULL), {}, "each of vLLM's KV cache groups"),
        ((FULL, kv.Attention(1, 8, window=39)), {}, "each of vLLM's KV cache groups"),
        ((FULL, kv.Recurrent({"state": (4,)})), {}, "each of vLLM's KV cache groups"),
        ((FULL, WINDOW), {"page_size": 8}, "page_size is not 16"),
        ((FULL, WINDOW), {"page_size": 32}, "page_size is not 16"),
        ((FULL, WINDOW), {"page_size": 1, "tensors": True}, "page_size is not 16"),
        ((FULL, WINDOW), {}, "but the worker only 100"),
    ],
)
def test_a_cache_that_is_unlike_the_workers_is_refused(layers, changes, message):
    layout = kv_cache_config((FULL, WINDOW), 100, PAGE)
    layout.kv_cache_tensors = ["as in a real engine"]
    adapted = vllm_glue.adapt(Scheduler, Settings(layers).cache(**changes), PAGE)
    with pytest.raises(kv.KVCacheError, match=message):
        adapted(roomy().vllm_config(), layout, None, PAGE)


def test_the_scheduler_of_a_prefix_lm_is_refused():
    settings = Settings()
    adapted = vllm_glue.adapt(PrefixLMScheduler, settings.cache(), PAGE)
    with pytest.raises(kv.UnsupportedError, match="prefix LM"):
        adapted(roomy().vllm_config(), kv_cache_config((FULL,), 100, PAGE), None, PAGE)
