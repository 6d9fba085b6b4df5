"""The part of `replay` for requests that are text: its model, its breaks and its notes."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import kvcache as kv
from kvcache._util import files
from kvcache.cli import output
from kvcache.replay.chats import vocabulary
from kvcache.replay.chats.breaks import Traffic
from kvcache.replay.chats.logs import Log
from kvcache.replay.chats.prompts import Tokens

_LISTED = 5


def traffic(log: Log, arguments: argparse.Namespace) -> Traffic:
    if arguments.block_size is not None:
        raise kv.InvalidInputError("--block-size is for a trace of hash_ids, and this one is text")
    tokens = None
    if arguments.model is not None:
        path = arguments.chat_template
        template = None if path is None else files.read_text(path)
        tokens = Tokens(vocabulary.load(arguments.model), template)
    with output.counter("Rendering requests", len(log.chats)) as tick:
        return Traffic(log, tokens, tick)


def notes(log: Log, found: Traffic) -> list[str]:
    """What was left out or assumed, and what cannot be told."""

    def requests(indexes: Sequence[int]) -> str:
        return _some("request", sorted({log.chats[each].number for each in indexes}))

    said, has_model = [], found.tokens is not None
    if not has_model:
        said.append(
            "With no --model the requests themselves are compared, in characters. What a chat "
            "template does to them is not seen."
        )
    if log.is_lines:
        said.append("The file is not JSON, so each line is read as one prompt.")
    if len({each.scope for each in log.chats}) > 1:
        alike = " All are rendered as for --model." * has_model
        said.append(f"Requests with different models or salts share no prefix.{alike}")
    if found.tokens and not found.tokens.shows_tools and any(each.tools for each in log.chats):
        said.append("The model's chat template leaves out tools, so they are not counted.")
    if log.with_media:
        said.append(
            f"Images and other media are compared, but their size is not counted. Requests that "
            f"have some: {log.with_media:,}."
        )
    if lines := log.other_lines:
        said.append(f"Left out, as no request to generate: {_some('line', lines)}.")
    if lines := log.unknown_history_lines:
        said.append(
            f"Left out, as going on from a response that the file lacks: {_some('line', lines)}."
        )
    if indexes := found.lineage.without_parent:
        said.append(
            f"Could not tell whether a prefix broke in {requests(indexes)}: the earlier turns "
            "continue no request in the file."
        )
    if indexes := found.lineage.unexplained_values:
        said.append(
            f"Could not tell whether a prefix broke in {requests(indexes)}: a number sets the "
            "system prompt apart from another conversation's, and may belong to the user."
        )
    if indexes := found.lineage.part_early:
        said.append(
            f"In {requests(indexes)}, the system prompt differs from another conversation's near "
            "its start, as with a user's name, and is the same after that. This is no break, but "
            "with that part at the end they would share the rest."
        )
    return said


def show(result: dict[str, Any]) -> None:
    largest = max(result["runs"], key=lambda each: each["capacity"] or math.inf)
    now = largest["hit_rate"]
    breaks, unit = result["breaks"], result["unit"]
    output.say()
    run = f", for {largest['eviction']} at the largest capacity" * (len(result["runs"]) > 1)
    output.say(f"Breaks, the costliest first{run}:" if breaks else "No broken prefix was found.")
    for number, each in enumerate(breaks, 1):
        output.say()
        output.say(
            f"{number}. {each['where']}, {each['cause']}: {each['lost']:,} {unit} lost in "
            f"{_some('request', each['requests'])}."
        )
        width = len(str(max(each["example"])))
        for request, side in zip(each["example"], ("before", "after"), strict=True):
            print(f"     request {request:>{width}}: {each[side]!r}")  # repr escapes every control
        output.say(each["advice"], "   ")
        alone = " alone" * (len(breaks) > 1)
        hidden = ", since another break hides it" * (len(breaks) > 1 and each["hit_rate"] <= now)
        output.say(
            f"Mending this{alone} gives a hit rate of {each['hit_rate']:.1%}{hidden}.", "   "
        )
    if len(breaks) > 1:
        output.say()
        output.say(f"Mending them all gives {result['mended_hit_rate']:.1%}.")
    for note in result["notes"]:
        output.say()
        output.say(note)


def _some(noun: str, numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:_LISTED]))
    if len(numbers) == 1:
        return f"{noun} {listed}"
    more = len(numbers) - _LISTED
    return f"{noun}s {listed}" + f" and {more:,} more" * (more > 0)
