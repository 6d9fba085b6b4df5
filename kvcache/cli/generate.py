"""Generate text with a real model, through the cache."""

import argparse
import dataclasses
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import kvcache as kv
from kvcache import engine
from kvcache._util import files
from kvcache.cli import options, output
from kvcache.engine.pretrained import load_with_id
from kvcache.tensors.formats.table import named

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT = 4096

_LONGEST_PROMPT = 16 << 20  # bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)"
    )
    options.add_cache_types(parser)
    parser.add_argument(
        "--calibration", metavar="FILE", help="for a quantised cache; `kvcache measure` saves one"
    )
    for flag, default, meaning in (
        (
            "--context",
            None,
            f"the capacity in tokens (default: {DEFAULT_CONTEXT}, or what it takes)",
        ),
        ("--max-tokens", 128, "the most tokens to generate (default: %(default)s)"),
        ("--repeat", 1, "send the prompt this many times, to see it reused"),
    ):
        parser.add_argument(flag, type=options.count, default=default, metavar="N", help=meaning)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument(
        "--store",
        metavar="PLACE",
        help="a folder or a redis:// URL that keeps prompts between runs",
    )
    parser.add_argument(
        "--store-limit", type=options.size, metavar="SIZE", help="for a folder (default: 10GiB)"
    )


def run(arguments: argparse.Namespace) -> int:
    settings = options.cache_types(arguments)
    if arguments.calibration is not None:
        if all(named(settings.get(half, "f16")).exact for half in "kv"):
            raise kv.InvalidInputError(
                "--calibration is for a quantised cache; add --cache-type tq4"
            )
        settings["calibration"] = kv.Calibration.load(arguments.calibration)
    text = arguments.prompt
    if text == "-":
        text = files.read_text("-", _LONGEST_PROMPT)
    if not text:
        raise kv.InvalidInputError("the prompt is empty")
    if arguments.store is None:
        model, tokenizer = engine.load(arguments.model)
    else:
        model, tokenizer, settings["model_id"] = load_with_id(arguments.model)
    as_chat = tokenizer.has_chat_template and not arguments.raw
    prompt = tokenizer.chat(text) if as_chat else tokenizer.encode(text)
    context, max_tokens = _sizes(arguments, len(prompt), model.max_positions)

    settings |= {"store": arguments.store, "store_limit": arguments.store_limit}
    with kv.Cache(model.layers, context, **settings) as cache:
        if not arguments.json:
            if not (as_chat or arguments.raw):
                output.note("The model has no chat template, so the prompt goes in as it stands.")
            for pool in cache.stats().pools:
                output.note(output.pool_line(pool))
        runs = [
            _answer(model, tokenizer, cache, prompt, max_tokens, arguments)
            for _ in range(arguments.repeat)
        ]
        cache.flush()
        stats = dataclasses.asdict(cache.stats())
    if arguments.json:
        output.as_json({"model": arguments.model, "runs": runs, "cache": stats})
    return 0


def _sizes(arguments: argparse.Namespace, prompt: int, trained: int | None) -> tuple[int, int]:
    """The capacity, and how many tokens there is room to generate."""
    trained = trained or sys.maxsize
    if prompt > trained:
        raise kv.InvalidInputError(
            f"the prompt has {prompt:,} tokens, but the model takes at most {trained:,}"
        )
    context = arguments.context or min(max(DEFAULT_CONTEXT, prompt + arguments.max_tokens), trained)
    if prompt > context:
        raise kv.InvalidInputError(
            f"the prompt has {prompt:,} tokens, but --context is {context:,}; raise it"
        )
    return context, min(arguments.max_tokens, min(context, trained) - prompt + 1)


def _answer(
    model: engine.Model,
    tokenizer: engine.Tokenizer,
    cache: kv.Cache,
    prompt: list[int],
    max_tokens: int,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    tokens: list[int] = []
    times = [time.perf_counter()]

    def timed(stream: Iterator[int]) -> Iterator[int]:
        for token in stream:
            tokens.append(token)
            times.append(time.perf_counter())
            yield token

    with cache.begin(prompt) as seq:
        with output.progress("Reading the prompt", len(prompt)) as advance:
            stream = timed(model.generate(cache, seq, max_tokens, advance))
            first = next(stream)
        for piece in tokenizer.stream(itertools.chain([first], stream)):
            if not arguments.json:
                print(output.plain(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    stopped = "max_tokens" if len(tokens) == arguments.max_tokens else "context"
    result = {
        "tokens": tokens,
        "text": tokenizer.decode(tokens),
        "prompt_tokens": len(prompt),
        "reused_tokens": seq.reuse.length,
        "store_tokens": seq.reuse.from_store,
        "stopped_by": "end" if tokens[-1] in model.stop_tokens else stopped,
        "first_token_seconds": times[1] - times[0],
        "tokens_per_second": (len(tokens) - 1) / (times[-1] - times[1]) if tokens[1:] else None,
    }
    if not arguments.json:
        print(flush=True)
        output.note(_summary(result))
    return result


def _summary(result: dict[str, Any]) -> str:
    rate = result["tokens_per_second"]
    speed = f", {rate:.1f} tokens a second" if rate else ""
    stopped = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}
    stored = f" ({result['store_tokens']:,} from the store)" if result["store_tokens"] else ""
    return (
        f"prompt: {result['prompt_tokens']:,} tokens, {result['reused_tokens']:,} reused{stored}, "
        f"first token after {result['first_token_seconds']:.2f} s\n"
        f"answer: {len(result['tokens']):,} tokens{speed}{stopped.get(result['stopped_by'], '')}"
    )
