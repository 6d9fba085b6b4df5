"""What each format costs in accuracy, on real weights through the real cache."""

import functools
import sys
from pydoc_data.topics import topics

import numpy as np

import kvcache as kv
from benchmarks.harness import Table, peer
from kvcache import engine
from kvcache.cli.generate import DEFAULT_MODEL
from kvcache.tensors.formats.table import FORMATS

TOKENS, LONG = 4096, 32_768
BASELINE = "rq4_0"
SETTINGS = [
    ("q8_0", "q4_0", 0),
    ("q8_0", "tq4", 0),
    ("q5_1", "tq3", 64),
    ("q5_1", "tq3", 0),
    ("q5_0", "tq3", 128),
    ("tq4", "tq4", 176),
    ("tq4", "tq4", 32),
    *((name, name, 128) for name in ("q4_0", BASELINE, "tq4", "tq3")),
    *((name, name, 0) for name in FORMATS if name not in ("f32", BASELINE)),
]


def _log_probabilities(model, cache, tokens):
    with cache.begin(tokens) as seq:
        for chunk in seq.chunks():
            logits = model.forward(cache, {seq: chunk}, every_token=True)
            logits -= logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _measure(model, tokens, truth, k, v, recent):
    cache = kv.Cache(
        model.layers, TOKENS, k=k, v=v, exact_recent=recent, sequences=1, checkpoints=2
    )
    divergence = surprise = agreed = at = 0
    for ours, exact in zip(
        truth if k == "f32" else _log_probabilities(model, cache, tokens[:-1]), truth, strict=True
    ):
        divergence += float(np.einsum("ij,ij->i", np.exp(exact), exact - ours).sum())
        surprise -= float(ours[np.arange(len(ours)), tokens[at + 1 : at + 1 + len(ours)]].sum())
        agreed += int((ours.argmax(axis=1) == exact.argmax(axis=1)).sum())
        at += len(ours)
    return divergence / TOKENS, np.exp(surprise / TOKENS), agreed / TOKENS, *_sizes(cache)


def _sizes(cache):
    """Allocated bits a value, those of the full pool alone, and the window's fixed bits."""
    values = sum(2 * layer.kv_heads * layer.head_dim for layer in cache.layers)
    full, *window = (pool.nbytes * 8 / values for pool in cache.stats().pools)
    return (full + sum(window)) / TOKENS, full / TOKENS, sum(window)


def quality() -> Table:
    peer("tokenizers")
    model, tokenizer = engine.load(DEFAULT_MODEL)
    tokens = tokenizer.encode("\n".join(topics[name] for name in sorted(topics)))[: TOKENS + 1]
    truth = list(
        _log_probabilities(model, kv.Cache(model.layers, TOKENS, k="f32", v="f32"), tokens[:-1])
    )
    measure, results = functools.partial(_measure, model, tokens, truth), {}
    for setting in [("f32", "f32", 0), (BASELINE, BASELINE, 0), *SETTINGS]:
        results[setting] = measure(*setting)
        print(*setting, f"KL {results[setting][0]:.5f}", file=sys.stderr)

    table = Table(
        "Quality",
        f"SmolLM2-135M-Instruct (heads of 64) on the first {TOKENS:,} tokens of Python's "
        "`pydoc_data` topics. KL is the mean divergence from an f32 cache, and top-1 the share of "
        "tokens at which the likeliest next one agrees. The baseline is rq4_0, which is "
        "llama.cpp's 4-bit cache. Bits are all that the cache allocates, for each value, with "
        "`sequences=1, checkpoints=2`. The exact rows take a fixed amount, so their share falls as "
        "the context grows.",
        [
            "keys",
            "values",
            "`exact_recent`",
            f"bits at {TOKENS:,} tokens",
            f"at {LONG:,}",
            "smaller than q8_0 from",
            "KL",
            "of the baseline's",
            "perplexity",
            "top-1",
        ],
    )
    baseline, q8_bits = results[BASELINE, BASELINE, 0][0], results["q8_0", "q8_0", 0][3]
    for setting, (kl, perplexity, top, bits, each, fixed) in sorted(
        results.items(), key=lambda item: item[1][0]
    ):
        sizes = f"{bits:.2f}", f"{each + fixed / LONG:.2f}"
        pays = f"{fixed / (q8_bits - each):,.0f} tokens" if fixed else ""
        losses = f"{kl:.2g}", f"{kl / baseline:.3f}", f"{perplexity:.3f}", f"{top:.1%}"
        table.add(*setting, *sizes, pays, *losses)

    table.draw = functools.partial(_draw, results)
    return table


def _draw(results, axes) -> None:
    shown = sorted(
        (kl, bits, setting) for setting, (kl, _, _, bits, *_) in results.items() if bits < 12
    )
    for kl, bits, (k, v, recent) in shown:
        name = (k if k == v else f"{k}/{v}") + (f" +{recent}" if recent else "")
        axes.barh(f"{name}: {bits:.2f} bits", kl, color="C1" if recent else "C0", log=True)
    axes.tick_params(axis="y", labelsize=8)
    axes.margins(y=0.01)
    axes.set(
        xlabel="KL divergence from f32", title=f"Keys/values, +exact tokens: bits at {TOKENS:,}"
    )
