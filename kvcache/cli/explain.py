"""Step through a small real cache, with pictures, to learn how one works."""

import argparse
import contextlib
import sys
import textwrap

import kvcache as kv
from kvcache import lessons
from kvcache.cli import output

_ALSO = {"index": "cells", "recurrent": "state", "blocks": "hashes", "block-hashes": "hashes"}
_ALSO |= {"quantization": "quantisation", "tables": "pages"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("topic", nargs="?", metavar="TOPIC", help=", ".join(lessons.TOPICS))


def run(arguments: argparse.Namespace) -> int:
    if arguments.topic is None:
        _list(arguments.json)
        return 0
    topic = _topic(arguments.topic)
    title, passages = lessons.title(topic), lessons.passages(topic)
    if arguments.json:
        steps = [{"text": p.text, "code": p.code, "output": _shown(p)} for p in passages]
        output.as_json({"topic": topic, "title": title, "steps": steps})
        return 0
    print(f"{title}\n{'=' * len(title)}\n")
    for number, passage in enumerate(passages):
        if number and sys.stdin.isatty() and sys.stdout.isatty():
            with contextlib.suppress(EOFError):
                input("[Enter to go on]\n")
        for paragraph in passage.text.split("\n\n"):
            output.say(" ".join(paragraph.split()))
            output.say()
        print(textwrap.indent(passage.code, "> ", lambda line: True), end="\n\n")
        print(_shown(passage), end="\n\n")
    if later := lessons.TOPICS[lessons.TOPICS.index(topic) + 1 :]:
        output.say(f"Next: kvcache explain {later[0]}")
    return 0


def _list(as_json: bool) -> None:
    titles = {topic: lessons.title(topic) for topic in lessons.TOPICS}
    if as_json:
        output.as_json({"topics": titles})
    else:
        output.table(["topic", "what it explains"], titles.items(), left=2)


def _topic(given: str) -> str:
    """A topic's name, or enough of its beginning."""
    names = {topic: topic for topic in lessons.TOPICS} | _ALSO
    found = {topic for name, topic in names.items() if name.startswith(given.lower())}
    if len(found) != 1:
        raise kv.InvalidInputError(f"unknown topic {given!r}; give {', '.join(lessons.TOPICS)}")
    return found.pop()


def _shown(passage: lessons.Passage) -> str:
    return "\n\n".join(filter(None, [passage.printed, str(passage.picture or "")]))
