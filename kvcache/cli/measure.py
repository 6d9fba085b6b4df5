"""Measure what each cache setting costs on your model and your text."""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import kvcache as kv
from kvcache import engine
from kvcache._util import files
from kvcache.cli import options, output, plots
from kvcache.engine import quality
from kvcache.engine.quality import Setting

DEFAULT_SETTINGS = (
    "f16,q8_0,rq5_0,rq4_0,tq4,rq5_0:calibrated,tq4:calibrated,tq3:calibrated,tq4+32:calibrated"
)
DEFAULT_TOKENS = 2048

_FEWEST_TOKENS = 64
_LARGEST_TEXT = 1 << 40  # bytes; only its start is read
_CALIBRATION_CHARACTERS = 16 << 20
_PASSAGE = 32  # tokens, which two texts seldom share by chance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder, as for generate")
    parser.add_argument(
        "--text",
        metavar="FILE",
        help="to measure on, or - for standard input (default: Python's language reference)",
    )
    parser.add_argument(
        "--tokens",
        type=options.count,
        metavar="N",
        help=f"how much of it to run; the second half is scored (default: {DEFAULT_TOKENS})",
    )
    parser.add_argument(
        "--settings",
        default=DEFAULT_SETTINGS,
        metavar="LIST",
        help="each is KEYS[/VALUES][+EXACT_RECENT][:calibrated] (default: %(default)s)",
    )
    parser.add_argument(
        "--context",
        type=options.count,
        metavar="N",
        help="the capacity at which bits are counted (default: the tokens measured)",
    )
    parser.add_argument(
        "--max-kl", type=_divergence, metavar="KL", help="name the smallest setting within this"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--calibration-text",
        metavar="FILE",
        help="other text, to calibrate on (default: the source of Python's argparse)",
    )
    source.add_argument("--calibration", metavar="FILE", help="use this saved calibration instead")
    parser.add_argument(
        "--save-calibration", metavar="FILE", help="for generate, attach or a Cache"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw KL against bits, as .png, .svg or .pdf"
    )


def run(arguments: argparse.Namespace) -> int:
    # All that can be refused comes before the long work.
    settings = list(dict.fromkeys(map(Setting.parse, arguments.settings.split(","))))
    _check_outputs(arguments)
    wanted, calibration = arguments.tokens or DEFAULT_TOKENS, None
    if wanted < _FEWEST_TOKENS:
        raise kv.InvalidInputError(f"--tokens must be at least {_FEWEST_TOKENS}")
    if arguments.calibration is not None:
        calibration = kv.Calibration.load(arguments.calibration)
    text = _read(arguments.text, wanted * quality.CHARACTERS_A_TOKEN) or quality.default_text()
    other_text = _read(arguments.calibration_text, _CALIBRATION_CHARACTERS)
    model, tokenizer = engine.load(arguments.model)
    tokens = _tokens(
        arguments, model, tokenizer.encode(text[: wanted * quality.CHARACTERS_A_TOKEN])
    )
    settings = _measurable(settings, len(tokens), arguments.settings == DEFAULT_SETTINGS)
    context = arguments.context or len(tokens)
    bits = {setting: setting.bits(model, context) for setting in settings}

    if calibration:
        with kv.Cache(model.layers, 1, calibration=calibration) as cache:
            model.forward(cache, {cache.begin(): tokens[:1]})  # which refuses another model's
    elif arguments.save_calibration is not None or any(each.calibrated for each in settings):
        calibration = _calibrate(model, tokenizer, other_text, tokens)
    if calibration and arguments.save_calibration is not None:
        calibration.save(arguments.save_calibration)
        output.note(f"Saved the calibration to {arguments.save_calibration}.")

    rows = []
    with output.progress("Measuring", len(tokens) * (len(settings) + 1)) as advance:
        exact = (trial := quality.Trial(model, tokens)).exact(advance)
        for number, setting in enumerate(settings, 1):
            progress = functools.partial(_advance, advance, number * len(tokens))
            result = trial.measure(setting, exact, calibration, progress)
            named = {"setting": str(setting), **setting._asdict(), "bits": bits[setting]}
            rows.append(named | dataclasses.asdict(result))
    return _report(arguments, sorted(rows, key=_by_size), len(tokens), context)


def _advance(advance: Callable[[int], None], before: int, done: int) -> None:
    advance(before + done)


def _divergence(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a KL divergence above 0, such as 0.01")


def _check_outputs(arguments: argparse.Namespace) -> None:
    if arguments.plot is not None:
        plots.check(arguments.plot)
    if arguments.text == arguments.calibration_text == "-":
        raise kv.InvalidInputError("only one of the texts can come from standard input")
    given = arguments.text, arguments.calibration_text, arguments.calibration
    taken = {_real(path) for path in given if path is not None}
    for path in (arguments.save_calibration, arguments.plot):
        if path is None:
            continue
        if _real(path) in taken:
            raise kv.InvalidInputError(f"{path} is named twice, and would be overwritten")
        if os.path.isdir(_real(path)) or not os.path.isdir(os.path.dirname(_real(path))):
            raise kv.InvalidInputError(f"cannot write {path}: name a file in a folder that exists")
        taken.add(_real(path))
    if (path := arguments.save_calibration) and os.path.isfile(_real(path)):
        try:
            if os.path.getsize(_real(path)):
                kv.Calibration.load(path)
        except kv.KVCacheError:
            raise kv.InvalidInputError(
                f"{path} exists and is no calibration, so it is not overwritten; name another"
            ) from None


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _read(path: str | None, characters: int) -> str | None:
    """The start of a text, with the same line ends whichever system saved it."""
    if path is None:
        return None
    with files.open_text(path, _LARGEST_TEXT, newline=None) as file:
        text = file.read(min(characters, _LARGEST_TEXT)).strip()
    if not text or "\0" in text:
        raise kv.InvalidInputError(f"{files.shown(path)} {'is not text' if text else 'is empty'}")
    return text


def _tokens(arguments: argparse.Namespace, model: engine.Model, text: list[int]) -> list[int]:
    longest = model.max_positions or len(text)
    if arguments.tokens and model.max_positions and arguments.tokens > longest:
        raise kv.InvalidInputError(
            f"--tokens is {arguments.tokens:,}, but the model takes at most {longest:,}"
        )
    if len(text) < (least := arguments.tokens or _FEWEST_TOKENS):
        raise kv.InvalidInputError(
            f"the text has {len(text):,} tokens, and this needs {least:,}; give a longer --text"
        )
    return text[: arguments.tokens or min(DEFAULT_TOKENS, longest)]


def _measurable(settings: list[Setting], tokens: int, are_defaults: bool) -> list[Setting]:
    """A short text would be mostly exact rows, and would say nothing of the quantised ones."""
    too_exact = [each for each in settings if 4 * each.exact_recent > tokens]
    if too_exact and not are_defaults:
        raise kv.InvalidInputError(
            f"{too_exact[0]} keeps too much of {tokens:,} tokens exact to be judged on them; "
            f"give --tokens {4 * too_exact[0].exact_recent} or more"
        )
    return [each for each in settings if each not in too_exact]


def _calibrate(
    model: engine.Model, tokenizer: engine.Tokenizer, text: str | None, measured: list[int]
) -> "kv.Calibration":
    text = text or quality.default_calibration_text()
    pieces = quality.calibration_pieces(tokenizer, text, model.max_positions)
    if (total := sum(map(len, pieces))) < _FEWEST_TOKENS:
        raise kv.InvalidInputError(
            f"the calibration text gives {total} tokens, and needs {_FEWEST_TOKENS}; "
            f"{quality.PIECES * quality.PIECE_TOKENS:,} are best"
        )
    seen, learnt = _passages(measured), set().union(*map(_passages, pieces))
    if len(seen & learnt) > min(len(seen), len(learnt)) / 10:
        raise kv.InvalidInputError(
            "the text to calibrate on has passages of the text to measure, which would flatter "
            "the calibration; give another with --calibration-text"
        )
    with output.progress("Calibrating", total) as advance:
        return model.calibrate(pieces, advance)


def _passages(tokens: list[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[at : at + _PASSAGE]) for at in range(len(tokens) - _PASSAGE + 1)}


def _by_size(row: dict[str, Any]) -> tuple[float, float]:
    return row["bits"], row["kl"]


def _report(
    arguments: argparse.Namespace, rows: list[dict[str, Any]], tokens: int, context: int
) -> int:
    """The status is 1 if no setting is within `--max-kl`."""
    limit = arguments.max_kl
    best = next((row for row in rows if limit and row["kl"] <= limit), None)
    text = "Python's language reference" if arguments.text is None else files.shown(arguments.text)
    if arguments.json:
        what = {"model": arguments.model, "text": text, "tokens": tokens, "context": context}
        verdict = {"max_kl": limit, "smallest": best and best["setting"]}
        output.as_json(what | {"settings": rows} | verdict)
    else:
        output.say(
            f"{arguments.model} on {tokens:,} tokens of {text}. KL and top-1 compare the second "
            f"half with an f32 cache. Bits are all that a cache of {context:,} tokens allocates, "
            "for each value. Speeds are tokens a second in kvcache's own engine."
        )
        output.say()
        output.table(["setting", "bits", "KL", "top-1", "prefill", "decode"], map(_cells, rows))
        if limit:
            output.say()
            output.say(_advice(best, limit, arguments.save_calibration or arguments.calibration))
    if arguments.plot is not None:
        with plots.axes_saved_to(arguments.plot) as axes:
            draw(axes, rows, limit)
    return int(bool(limit and not best))


def _cells(row: dict[str, Any]) -> list[str]:
    speeds = f"{row['prefill_tokens_per_second']:,.0f}", f"{row['decode_tokens_per_second']:,.1f}"
    return [row["setting"], f"{row['bits']:.2f}", f"{row['kl']:.5f}", f"{row['top1']:.1%}", *speeds]


def _advice(best: dict[str, Any] | None, limit: float, calibration: str | None) -> str:
    if not best:
        return f"None of these is within a KL of {limit:g}."
    flags = f"-k {best['k']} -v {best['v']}"
    flags += f" --exact-recent {best['exact_recent']}" if best["exact_recent"] else ""
    if best["calibrated"]:
        flags += f" --calibration {calibration or 'FILE, which --save-calibration writes'}"
    return f"The smallest within a KL of {limit:g} is {best['setting']}. For generate: {flags}"


def draw(axes: Any, rows: list[dict[str, Any]], limit: float | None = None) -> None:
    """Each row needs its setting, bits and KL, and whether it is calibrated."""
    for calibrated, label in ((False, "plain"), (True, "calibrated")):
        points = [row for row in rows if row["calibrated"] == calibrated]
        places = [(row["bits"], max(row["kl"], 1e-7)) for row in points]  # 0 has no logarithm
        if places:
            axes.scatter(*zip(*places, strict=True), label=label, color=f"C{calibrated:d}")
        for row, place in zip(points, places, strict=True):
            name = row["setting"].removesuffix(":calibrated")
            axes.annotate(name, place, (0, 5), textcoords="offset points", ha="center", fontsize=8)
    if limit:
        axes.axhline(limit, color="grey", linestyle="--", label="--max-kl")
    axes.set(xlabel="bits a value, as allocated", ylabel="KL divergence from f32", yscale="log")
    axes.margins(x=0.1)
    axes.legend()
