"""Two processes of the worked engine in docs/ share their prefixes through a Redis Cluster."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from kvcache.cli.generate import DEFAULT_MODEL
from tests.integration.servers import cluster
from tests.integration.test_torch_engine import (
    TINY_MODELS,
    engine_for,
    on_the_best_device,
    stock,
    tiny,
)

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
LENGTH, ANSWER = 2000, 12


def models():
    """Each with its name and a prompt."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    text = " ".join(f"Room {n} of the museum has {n * 7 % 31} fossils." for n in range(200))
    yield "SmolLM2", on_the_best_device(model), tokenizer(text)["input_ids"][:LENGTH]
    yield from tiny_models()


def tiny_models():
    for name, options in TINY_MODELS[1:]:
        prompt = random.Random(0).choices(range(99), k=LENGTH)
        yield name, tiny(name, **options, eos_token_id=None), prompt


def serve_each(url, page_size):
    """What one process does. A slow machine must not turn a hit into a miss."""
    for name, model, prompt in models():
        store = {"model_id": name, "store": url, "store_timeout": 60}
        engine = engine_for(model, capacity=4096, page_size=page_size, max_running=2, **store)
        with engine.cache as cache:
            (request,) = engine.generate([prompt], ANSWER)
        yield {
            "name": name,
            "pools": [pool.kind for pool in cache.stats().pools],
            "answer": request.answer,
            "from_store": request.seq.reuse.from_store,
            "computed": engine.computed_tokens,
            "errors": cache.stats().store_errors,
        }


def in_a_new_process(node, page_size):
    command = [sys.executable, "-m", __name__, node.url, str(page_size)]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_a_second_process_takes_the_prompt_from_the_cluster_and_gives_the_same_tokens():
    with cluster() as nodes:
        first, second = in_a_new_process(nodes[0], 16), in_a_new_process(nodes[1], 5)
        assert all(node.client.dbsize() for node in nodes)
    kinds = [["full"], ["window"], ["full", "window"], ["full", "recurrent"]]
    assert [each["pools"] for each in second] == kinds
    for cold, warm in zip(first, second, strict=True):
        assert warm["answer"] == cold["answer"], cold["name"]
        assert len(set(warm["answer"])) > 3
        assert (cold["from_store"], warm["from_store"]) == (0, LENGTH - 1)
        assert cold["computed"] - warm["computed"] == LENGTH - 1
        assert cold["errors"] == warm["errors"] == 0
    assert [each["answer"] for each in second[1:]] == [
        stock(*rest, ANSWER) for _, *rest in tiny_models()
    ]


if __name__ == "__main__":
    print(json.dumps(list(serve_each(sys.argv[1], int(sys.argv[2])))))
