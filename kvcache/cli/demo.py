"""See what the cache does, on a built-in model. Needs no download."""

import argparse
import dataclasses
import time
import timeit
from typing import Any, NamedTuple

import numpy as np

import kvcache as kv
from kvcache._util.arrays import Floats, Ints
from kvcache._util.memory import describe
from kvcache.cli import output
from kvcache.engine import Model, tiny_model
from kvcache.tensors.formats.table import FORMATS

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> int:
    with output.progress("Compiling the kernels (the first run only)"):
        warm = tiny_model(["full"])
        _send(warm, kv.Cache(warm.layers, 64), _prompt(32), 1)
    results = {}
    for number, (name, title, compute, show) in enumerate(_PARTS, 1):
        with output.progress(title):
            results[name] = compute()
        if not arguments.json:
            output.say(f"{number}. {title}")
            output.say()
            show(results[name])
            output.say()
    if arguments.json:
        output.as_json(results)
    same = [results["window_resend"], *results["hybrid_repeats"]["requests"]]
    return 0 if all(each["identical"] for each in same) else 1


class _Answer(NamedTuple):
    reuse: kv.Reuse
    first_token_seconds: float
    logits: Floats


def _prompt(length: int, seed: int = 0) -> Ints:
    return np.random.default_rng(seed).integers(256, size=length)


def _send(model: Model, cache: kv.Cache, prompt: Ints, answer: int) -> _Answer:
    started = time.perf_counter()
    with cache.begin(prompt) as seq:
        logits = [model.prefill(cache, seq)]
        seconds = time.perf_counter() - started
        for _ in range(answer):
            logits.append(model.forward(cache, {seq: [logits[-1].argmax()]})[0])
    return _Answer(seq.reuse, seconds, np.array(logits))


def _identical(answers: list[_Answer]) -> bool:
    return len({answer.logits.tobytes() for answer in answers}) == 1


def _window_resend() -> Result:
    window, capacity, prompt, answer = 1024, 32_768, _prompt(10_429), 200
    model = tiny_model(["window"] * 5 + ["full"], window=window)
    cache = kv.Cache(model.layers, capacity, sequences=1, checkpoints=2)
    answers = [_send(model, cache, prompt, answer) for _ in range(2)]
    full_size = kv.Cache(tiny_model(["full"] * 6).layers, capacity, tensors=False)
    return {
        "window": window,
        "capacity": capacity,
        "prompt_tokens": len(prompt),
        "answer_tokens": answer,
        "reused_tokens": [each.reuse.length for each in answers],
        "first_token_seconds": [each.first_token_seconds for each in answers],
        "identical": _identical(answers),
        "nbytes": cache.stats().nbytes,
        "full_size_nbytes": full_size.stats().nbytes,
    }


def _show_window_resend(result: Result) -> None:
    output.say(
        f"Five of six layers see only the last {result['window']:,} tokens, so an answer of "
        f"{result['answer_tokens']} pushes part of the prompt out of their window. A checkpoint "
        "at the end of the prompt keeps what a resend needs.",
        "  ",
    )
    output.say()
    runs = zip(
        ("first", "resent"), result["reused_tokens"], result["first_token_seconds"], strict=True
    )
    output.table(
        ["request", "prompt", "reused", "first token"],
        ([name, result["prompt_tokens"], n, f"{s * 1e3:,.1f} ms"] for name, n, s in runs),
    )
    output.say()
    output.say(
        f"The logits are {'bit-identical' if result['identical'] else 'DIFFERENT'}. For "
        f"{result['capacity']:,} tokens the cache takes {describe(result['nbytes'])}; with "
        f"full-size window layers it would take {describe(result['full_size_nbytes'])}.",
        "  ",
    )


def _hybrid() -> tuple[Model, kv.Cache]:
    model = tiny_model(["recurrent", "full"])
    return model, kv.Cache(model.layers, 4096, block_size=16, checkpoint_interval=128)


def _hybrid_repeats() -> Result:
    model, cache = _hybrid()
    requests = []
    for seed, (prompt, answer) in enumerate([(40, 150), (40, 80), (168, 150), (230, 128)]):
        answers = [_send(model, cache, _prompt(prompt, seed), answer) for _ in range(4)]
        requests.append(
            {
                "prompt_tokens": prompt,
                "answer_tokens": answer,
                "reused_tokens": [each.reuse.length for each in answers],
                "identical": _identical(answers),
            }
        )
    return {"requests": requests}


def _show_hybrid_repeats(result: Result) -> None:
    output.say(
        "Attention and recurrent state, with blocks of 16 tokens and a checkpoint every 128. "
        "A state restored at the wrong length would change the answer.",
        "  ",
    )
    output.say()
    output.table(
        ["prompt", "answer", "reused in runs 1 to 4", "all logits"],
        (
            [
                each["prompt_tokens"],
                each["answer_tokens"],
                " ".join(f"{n:4}" for n in each["reused_tokens"]),
                "bit-identical" if each["identical"] else "DIFFERENT",
            ]
            for each in result["requests"]
        ),
        left=0,
    )


def _miss() -> Result:
    model, cache = _hybrid()
    prompts = [np.append(_prompt(200), np.full(100, ending)) for ending in range(3)]
    reuses = [_send(model, cache, prompt, 0).reuse for prompt in prompts]
    return {"requests": [dataclasses.asdict(each) | {"message": str(each)} for each in reuses]}


def _show_miss(result: Result) -> None:
    output.say("Three prompts to the hybrid model share their first 200 tokens.", "  ")
    for number, each in enumerate(result["requests"], 1):
        output.say()
        output.say(f"Prompt {number}, reason '{each['reason']}':", "  ")
        output.say(each["message"], "    ")


def _formats() -> Result:
    rows = np.random.default_rng(0).standard_normal((1024, 128), np.float32)
    results = {}
    for name in FORMATS:
        packed = kv.quantize(rows, name)
        error = np.linalg.norm(kv.dequantize(packed, name) - rows) / np.linalg.norm(rows)
        results[name] = {"row_bytes": packed.shape[1], "relative_error": float(error)}
    return results


def _show_formats(result: Result) -> None:
    output.table(
        ["format", "bytes for 128 values", "bits a value", "error on normal values"],
        (
            [
                name,
                each["row_bytes"],
                f"{each['row_bytes'] / 16:.2f}",
                f"{each['relative_error']:.3%}",
            ]
            for name, each in result.items()
        ),
    )


def _lookup() -> Result:
    return {"contexts": [_time_lookup(n) for n in (1_000, 10_000, 100_000, 1_000_000)]}


def _time_lookup(length: int) -> Result:
    cache = kv.Cache([kv.Attention(1, 32)], length, tensors=False)
    seq = cache.begin()
    cache.step({seq: _prompt(length)}).commit()
    tokens, positions, middle = seq.tokens, seq.positions, length // 2
    index = timeit.repeat(lambda: seq.token_at(middle), number=200)
    scan = timeit.repeat(
        lambda: tokens[np.where(positions <= middle, positions, -1).argmax()], number=1
    )
    return {"tokens": length, "index_seconds": min(index) / 200, "scan_seconds": min(scan)}


def _show_lookup(result: Result) -> None:
    output.table(
        ["context", "ordered index", "scan of the cells"],
        (
            [
                each["tokens"],
                *(f"{each[key] * 1e6:,.1f} us" for key in ("index_seconds", "scan_seconds")),
            ]
            for each in result["contexts"]
        ),
        left=0,
    )


_PARTS = [
    (
        "window_resend",
        "A long prompt, resent to a window model",
        _window_resend,
        _show_window_resend,
    ),
    (
        "hybrid_repeats",
        "The same request four times, to a hybrid model",
        _hybrid_repeats,
        _show_hybrid_repeats,
    ),
    ("miss", "A miss says why", _miss, _show_miss),
    ("formats", "What each format costs", _formats, _show_formats),
    ("lookup", "Finding the token at a position", _lookup, _show_lookup),
]
